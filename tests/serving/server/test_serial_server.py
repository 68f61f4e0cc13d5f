"""Models that keep their own cache, and so run one request at a time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from server_support import ADMIN_KEY, Server, TextModel, assert_logprobs_of, wait_until
from stepped_models import stepped_model
from support import edit_json

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on its completions route.

CONTEXT = 32768
KIND = "qwen3_next"  # Linear attention, full attention and experts.


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return TextModel(tmp_path_factory.mktemp("first"), 0, model=stepped_model(KIND))


def started(folder, *flags):
    arguments = ["-m", "shardload", "serve", folder, "--port=0", "--json", "--device=cpu", *flags]
    return Server(arguments, folder.with_suffix(".log"), SHARDLOAD_ADMIN_KEY=ADMIN_KEY)


@pytest.fixture(scope="module")
def server(first):
    with started(first.folder, "--tp=2", "--generation-config") as server:
        yield server


def test_concurrent_requests_on_two_ranks_equal_transformers(server, first):
    prompts = ["Hello", "a", "Some more words"]
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(lambda prompt: server.text(prompt, 10), prompts))
    assert texts == [first.greedy(prompt, 10) for prompt in prompts]


def test_a_stream_ends_at_its_stop_string(server, first):
    whole = first.greedy("<user>Hi<assistant>", 12)
    stop, messages = whole[6:9], [{"role": "user", "content": "Hi"}]
    chunks = server.client.chat.completions.create(
        model=server.name, messages=messages, stop=stop, stream=True
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.split(stop)[0]


def test_the_logprobs_of_a_prompt_equal_transformers(server, first):
    tokens = first.tokenizer.encode("Some words") + first.tokens("Some words", 3)
    for choice in server.complete("Some words", 3, echo=True, logprobs=2, n=2).choices:
        assert_logprobs_of(first, tokens, choice.logprobs, top=2)


def test_a_client_that_leaves_lets_the_next_one_run(server, first):
    with ThreadPoolExecutor(1) as pool, server.complete("a", CONTEXT - 1, stream=True) as stream:
        next(stream)
        waiting = pool.submit(server.text, "Hello", 6)
        wait_until(lambda: server.metric("open_requests") == 2)
    assert waiting.result() == first.greedy("Hello", 6)
    assert server.metric("requests_total", outcome="cancelled") == 1
    assert server.metric("free_cache_tokens") == CONTEXT


def test_a_reload_brings_its_weights_and_settings_to_later_requests(server, first, tmp_path):
    second = TextModel(tmp_path / "second", 1, model=stepped_model(KIND, seed=1))
    settings = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 2.0}
    edit_json(second.folder / "generation_config.json", max_new_tokens=9, **settings)
    stream = server.complete("Hello", 20, stream=True)
    assert server.reload(source=second.folder)[0] == 200
    assert "".join(chunk.choices[0].text for chunk in stream) == first.greedy("Hello", 20)
    torch.manual_seed(3)
    expected = second.greedy("Hello", 9, **settings)
    assert server.text("Hello", None, temperature=None, seed=3) == expected

    beams = shutil.copytree(first.folder, tmp_path / "beams")
    edit_json(beams / "generation_config.json", num_beams=4)
    status, answer = server.reload(source=beams)
    assert status == 422 and "'num_beams' is 4" in answer["error"]["message"]
    assert server.text("Hello", None, temperature=None, seed=3) == expected
    assert server.reload(source=first.folder)[0] == 200


def test_an_encoder_decoder_answers_but_does_not_score_its_prompt(tmp_path):
    reference = TextModel(tmp_path / "t5", 0, model=stepped_model("t5"))
    with started(reference.folder) as server:
        assert server.text("Hello", 8) == reference.greedy("Hello", 8)
        with pytest.raises(openai.BadRequestError, match="does not predict its prompt"):
            server.complete("Hello", 1, echo=True, logprobs=1)
        with pytest.raises(openai.BadRequestError) as refusal:
            server.complete("word " * 200_000, 1)
        assert refusal.value.code == "context_length_exceeded"
        assert "more than 32768 tokens" in refusal.value.message
