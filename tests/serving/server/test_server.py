"""One server of two ranks, as its clients and its operator meet it. The last test stops it."""

import copy
import http.client
import json
import re
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
from urllib.parse import urlsplit

import openai
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from adapter_support import train
from mock_hub import MockHub
from mock_store import SECRET, Fault, MockStore, use_environment
from server_support import (
    ADMIN_KEY,
    API_KEY,
    CONTEXT,
    TEMPLATE,
    Server,
    TextModel,
    assert_logprobs_of,
    byte_tokenizer,
    has_ended,
    ranks_of,
    refuses_connections,
    wait_until,
)
from shardload.serving.server.app import build_app
from shardload.serving.server.settings import ServerSettings
from support import REPORT_KEYS, assert_has_keys, below, cli, edit_json

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on its completions route.

PLACES, BODY_BYTES = 12, 20_000


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return TextModel(tmp_path_factory.mktemp("first"), seed=0)


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return TextModel(tmp_path_factory.mktemp("second"), seed=1, template="new" + TEMPLATE)


@pytest.fixture(scope="module")
def hub():
    hub = MockHub()
    yield hub
    hub.close()


@pytest.fixture(scope="module")
def bucket():
    store = MockStore()
    with pytest.MonkeyPatch.context() as patch:
        use_environment(store.environment(), patch)
        yield store
    store.close()


@pytest.fixture(scope="module")
def server(first, hub, bucket, tmp_path_factory):
    arguments = [
        *("-m", "shardload", "serve", first.folder, "--tp", 2, "--port", 0, "--json"),
        *("--device", "cpu", "--cache-tokens", 2 * CONTEXT, "--max-context", CONTEXT),
        *("--max-batch", 4, "--max-queue", PLACES - 4, "--max-body-bytes", BODY_BYTES),
        *("--drain-seconds", 1000, "--allow-host", "Proxy.example"),
    ]
    scratch = tmp_path_factory.mktemp("server")
    environment = {
        "SHARDLOAD_API_KEY": API_KEY,
        "SHARDLOAD_ADMIN_KEY": ADMIN_KEY,
        "HF_ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": "0",
        "no_proxy": "127.0.0.1",
        "HF_HOME": str(scratch),
        "HF_HUB_CACHE": str(scratch / "hub"),
        "HF_TOKEN": "",
    }
    with Server(arguments, scratch / "log", **environment) as server:
        yield server


@pytest.fixture
def restored(server, first):
    yield
    assert server.reload(source=first.folder, adapters=[])[0] == 200


def chat(server, content, **options):
    messages = [{"role": "user", "content": content}]
    return server.client.chat.completions.create(
        model=server.name, messages=messages, temperature=0, **options
    )


def joined(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def test_the_warm_up_leaves_no_trace_in_the_metrics(server):
    """It comes first, before any request."""
    for name in ("requests_total", "prompt_tokens_total", "generated_tokens_total"):
        assert server.metric(name) == 0
    assert server.metric("free_cache_tokens") == 2 * CONTEXT


def test_the_model_has_its_source_as_its_name(server, first):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in server.client.models.list()] == [str(first.folder)]
    assert server.client.models.retrieve(server.name).max_model_len == CONTEXT
    with pytest.raises(openai.NotFoundError, match="there is no model 'other'"):
        server.complete("a", 1, model="other")


def test_completions_equal_transformers(server, first):
    answer = server.complete("Hello", 24)
    assert answer.choices[0].text == first.greedy("Hello", 24)
    assert answer.choices[0].finish_reason == "length"
    assert answer.usage.to_dict() == {
        "prompt_tokens": 5,
        "completion_tokens": 24,
        "total_tokens": 29,
    }
    several = server.complete(["ab", first.tokenizer.encode("cd")], 8).choices
    assert [choice.text for choice in several] == [first.greedy(p, 8) for p in ("ab", "cd")]


def test_chat_goes_through_the_template(server, first):
    expected = first.greedy("<user>Hi<assistant>", 30)
    assert chat(server, "Hi", max_tokens=30).choices[0].message.content == expected
    parts = [{"type": "text", "text": "Hi"}]
    usage = {"include_usage": True}
    *chunks, last = chat(server, parts, max_completion_tokens=30, stream=True, stream_options=usage)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert last.usage.completion_tokens == 30


def test_a_stop_string_ends_the_text_before_it(server, first):
    whole = first.greedy("Hello", 24)
    stop = whole[8:11]
    answer = server.complete("Hello", 24, stop=["never", stop]).choices[0]
    assert (answer.text, answer.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert joined(server.complete("Hello", 24, stop=stop, stream=True)) == answer.text


def test_sampling_follows_the_seed_and_top_p(server):
    texts = [server.text("a", 20, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert server.text("a", 20, temperature=1.0, top_p=1e-9) == server.text("a", 20)


def test_each_of_n_choices_has_its_own_seed(server):
    sampling = {"temperature": 1.0, "max_tokens": 8}
    answer = server.complete(["ab", "c"], n=2, seed=5, **sampling)
    alone = [server.text(prompt, seed=s, **sampling) for prompt in ("ab", "c") for s in (5, 6)]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(alone))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 32)
    deltas = [chunk.choices[0] for chunk in chat(server, "Hi", n=2, max_tokens=2, stream=True)]
    assert [delta.index for delta in deltas if delta.delta.role] == [0, 1]


def test_top_k_and_the_repetition_penalty_are_those_of_transformers(server, first):
    assert server.text("a", 20, temperature=2, extra_body={"top_k": 1}) == first.greedy("a", 20)
    penalised = server.text("Hello", 40, extra_body={"repetition_penalty": 5})
    assert penalised == first.greedy("Hello", 40, repetition_penalty=5.0)
    assert penalised != first.greedy("Hello", 40)


def test_echo_gives_the_logprobs_that_an_evaluation_needs(server, first):
    prompt = "Some words. " * 45  # More than one step.
    tokens = first.tokenizer.encode(prompt) + first.tokens(prompt, 2)
    choice = server.complete(prompt, 2, echo=True, logprobs=3).choices[0]
    assert choice.text == prompt + first.greedy(prompt, 2)
    assert_logprobs_of(first, tokens, choice.logprobs, top=3)
    assert choice.logprobs.tokens[: len(prompt)] == list(prompt)
    assert choice.logprobs.text_offset[: len(prompt) + 1] == list(range(len(prompt) + 1))

    only = server.complete(tokens[:9], 0, echo=True, logprobs=0)
    assert (only.choices[0].text, only.usage.completion_tokens) == (prompt[:9], 0)
    assert_logprobs_of(first, tokens[:9], only.choices[0].logprobs, top=0)
    assert server.text("Hi", 4, echo=True) == "Hi" + first.greedy("Hi", 4)


def test_chat_logprobs_have_the_bytes_of_each_token(server, first):
    prompt = "<user>Hi<assistant>"
    tokens = first.tokens(prompt, 20)
    expected = first.logprobs(first.tokenizer.encode(prompt) + tokens)[-20:].topk(2).values
    options = {"max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    choice = chat(server, "Hi", **options).choices[0]
    content = choice.logprobs.content
    assert [entry.logprob for entry in content] == pytest.approx(expected[:, 0].tolist(), abs=1e-3)
    second = [entry.top_logprobs[1].logprob for entry in content]
    assert second == pytest.approx(expected[:, 1].tolist(), abs=1e-3)
    data = bytes(byte for entry in content for byte in entry.bytes)
    assert len(data) == 20 and data.decode(errors="replace") == choice.message.content
    _, *chunks = chat(server, "Hi", stream=True, **options)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == content
    with pytest.raises(openai.BadRequestError, match="needs logprobs"):
        chat(server, "Hi", top_logprobs=2)


def test_a_request_sets_the_variables_of_the_template_but_not_the_template(server, first):
    def reply(**variables):
        answer = chat(server, "Hi", max_tokens=9, extra_body={"chat_template_kwargs": variables})
        return answer.choices[0].message.content

    assert reply(thinking=True) == first.greedy("<user>Hi<assistant><think>", 9)
    for name in ("chat_template", "tokenize", "messages"):
        with pytest.raises(openai.BadRequestError, match=f"drop '{name}'"):
            reply(**{name: "x"})


def test_fields_that_change_nothing_are_accepted(server):
    harmless = {
        "safety_identifier": "u",
        "prompt_cache_key": "k",
        "metadata": {"run": "1"},
        "service_tier": "auto",
        "modalities": ["text"],
        "parallel_tool_calls": False,
        "tool_choice": "auto",
        "prompt_cache_retention": "24h",
        "stream_options": {"include_obfuscation": False},
    }
    plain = chat(server, "Hi", max_tokens=4).choices
    assert chat(server, "Hi", max_tokens=4.0, **harmless).choices == plain


def test_concurrent_requests_equal_lone_ones(server, first):
    """They cross pages of the cache, and one prompt takes more than a step."""
    prompts = [chr(ord("a") + n) * length for n, length in enumerate([245, 250, 240, 600, 3, 1])]
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(lambda prompt: server.text(prompt, 30), prompts))
    assert texts == [first.greedy(prompt, 30) for prompt in prompts]
    assert server.metric("free_cache_tokens") == 2 * CONTEXT


@pytest.mark.parametrize(
    ("options", "code", "param"),
    [
        ({"n": PLACES + 1}, "invalid_value", "n"),
        ({"logprobs": 21}, "invalid_value", "logprobs"),
        ({"max_tokens": 1.5}, "invalid_value", "max_tokens"),
        ({"max_tokens": 10**9}, "context_length_exceeded", "prompt"),
        ({"extra_body": {"tool_choice": "required"}}, "unsupported_parameter", "tool_choice"),
        ({"presence_penalty": 0.5}, "unsupported_parameter", "presence_penalty"),
        ({"extra_body": {"top_k": -2}}, "invalid_value", "top_k"),
        ({"temperature": -1}, "invalid_value", "temperature"),
        ({"max_tokens": 0}, "invalid_value", "max_tokens"),
        ({"stop": [""]}, "invalid_value", "stop"),
        ({"prompt": ""}, "invalid_value", "prompt"),
        ({"prompt": [256]}, "invalid_value", "prompt"),
        ({"prompt": ["a"] * (PLACES + 1)}, "invalid_value", "prompt"),
        ({"prompt": "aa", "max_tokens": CONTEXT - 1}, "context_length_exceeded", "prompt"),
        ({"max_tokens": CONTEXT}, "context_length_exceeded", "prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, options, code, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.complete(**{"prompt": "a", "max_tokens": 1, **options})
    assert (refusal.value.code, refusal.value.param) == (code, param)


def test_options_that_are_turned_off_are_accepted(server):
    off = {"n": 1, "presence_penalty": 0.0, "echo": False, "logprobs": None, "user": "me"}
    assert server.text("a", 3, **off) == server.text("a", 3)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"\xff", 400),
        ("/v1/completions", b"[" * 5000, 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("/v1/completions", b'{"prompt": "a", "\\ud800": 1}', 400),
        ("/v1/completions", b'{"prompt": "a", "stream_options": {"\\ud800": 1}}', 400),
        ("/v1/completions", b'{"prompt": "a", "model": "\\ud800"}', 404),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/v1/chat/completions", b'{"messages": []}', 400),
        ("/v1/completions", b" " * (BODY_BYTES + 1), 413),
        ("/v1/completions", [b" " * (BODY_BYTES + 1)], 413),  # Chunked: no length is stated.
        ("/v1/completions", None, 405),
        ("/v1/embeddings", b"{}", 404),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_have_the_shape_of_openai(server, path, body, status):
    found, answer = server.http(path, body, API_KEY)
    assert found == status
    assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_each_key_opens_its_own_routes(server):
    for key in (None, "wrong", ADMIN_KEY):
        assert server.http("/v1/models", key=key)[0] == 401
        assert server.http("/v1/completions", {"prompt": "a"}, key)[0] == 401
    for key in (None, "wrong", API_KEY):
        assert server.http("/admin/reload", {}, key)[0] == 401
    wait_until(lambda: server.http("/health") == (200, {"status": "ok"}))


def test_routes_take_and_give_the_fields_that_clients_know(server):
    sampling = {"model": server.name, "max_tokens": 2, "temperature": 1, "top_p": 1, "seed": 0}
    sampling |= {"stop": ["never"], "stream": False, "stream_options": {"include_usage": True}}
    sampling |= {"user": "someone", "n": 1}
    roles = ("system", "developer", "assistant", "user")
    messages = [{"role": role, "content": "a"} for role in roles]
    common = "id object created model choices.index choices.finish_reason "
    common += below("usage", "prompt_tokens completion_tokens total_tokens")
    routes = {
        "/v1/models": (None, "object data.id"),
        "/v1/completions": ({**sampling, "prompt": "a"}, f"{common} choices.text"),
        "/v1/chat/completions": (
            {**sampling, "messages": messages, "max_completion_tokens": 2},
            f"{common} choices.message.role choices.message.content",
        ),
        "/admin/reload": (
            {"source": None, "adapters": [], "revision": None},
            f"source adapters {below('report', REPORT_KEYS)}",
        ),
    }
    for route, (body, paths) in routes.items():
        status, answer = server.http(route, body, ADMIN_KEY if "admin" in route else API_KEY)
        assert status == 200, answer
        assert_has_keys(answer, paths)
        assert server.http(route, body)[0] == 401
    for method in ("GET", "DELETE"):
        assert server.http("/admin/reload", None, API_KEY, method)[0] == 401


def test_metrics_have_the_names_and_labels_that_dashboards_know(server):
    expected = {
        "load_seconds": ["phase"],
        "load_bytes": [],
        "requests_total": ["outcome"],
        "http_errors_total": ["status"],
        "prompt_tokens_total": [],
        "generated_tokens_total": [],
        "reloads_total": ["outcome"],
        "open_requests": [],
        "free_cache_tokens": [],
    }
    assert server.http("/v1/models")[0] == 401  # An error has no sample before it has happened.
    families = text_string_to_metric_families(server.http("/metrics")[1])
    labels = {sample.name: list(sample.labels) for family in families for sample in family.samples}
    assert {name: labels.get(f"shardload_{name}") for name in expected} == expected


def test_a_full_queue_refuses_and_leaving_frees_a_place(server):
    before = server.metric("requests_total", outcome="cancelled")
    streams = [server.endless() for _ in range(PLACES - 1)]
    plain = http.client.HTTPConnection(urlsplit(server.url).netloc)
    body = json.dumps({"prompt": "a", "max_tokens": CONTEXT - 1})
    plain.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {API_KEY}"})
    wait_until(lambda: server.metric("open_requests") == PLACES)
    with pytest.raises(openai.RateLimitError, match="the queue is full"):
        server.complete("a", 1)
    for connection in (plain, *streams):
        connection.close()
    wait_until(lambda: server.metric("open_requests") == 0)
    assert server.metric("requests_total", outcome="cancelled") == before + PLACES
    assert server.metric("free_cache_tokens") == 2 * CONTEXT


def test_metrics_count_tokens_and_time_the_load(server):
    names = ("prompt_tokens_total", "generated_tokens_total", "requests_total")
    before = [server.metric(name) for name in names]
    server.complete("abc", 7)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 7, 1]
    assert all(server.metric("load_seconds", phase=p) > 0 for p in ("open", "plan", "move"))


def test_a_reload_brings_its_weights_and_template_to_later_requests(
    server, first, second, restored
):
    stream = server.complete("Hello", 60, stream=True)
    start = next(stream).choices[0].text
    status, answer = server.reload(source=second.folder)
    assert (status, answer["source"]) == (200, str(second.folder))
    assert start + joined(stream) == first.greedy("Hello", 60)
    reply = chat(server, "Hi", max_tokens=20).choices[0].message.content
    assert reply == second.greedy("new<user>Hi<assistant>", 20)


def test_requests_during_reloads_get_one_model_or_the_other(server, first, second, restored):
    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(lambda _: server.text("Hello", 12), range(24))
        for model in (second, first, second):
            assert server.reload(source=model.folder)[0] == 200
        assert set(texts) <= {model.greedy("Hello", 12) for model in (first, second)}


def test_one_reload_at_a_time(server):
    with ThreadPoolExecutor(2) as pool, server.endless():
        # The open request keeps the first reload from committing.
        reloads = [pool.submit(server.reload) for _ in range(2)]
        wait_until(lambda: any(reload.done() for reload in reloads))
    assert sorted(reload.result()[0] for reload in reloads) == [200, 409]


def fingerprint(server):
    return server.complete("a", 1).system_fingerprint


def reload_status(server, method="GET"):
    status, answer = server.http("/admin/reload", None, ADMIN_KEY, method)
    assert status == 200, answer
    return answer


def test_every_answer_and_the_log_name_the_weights(server, first, second, tmp_path, restored):
    old = fingerprint(server)
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    answers = [*server.complete("a", 3, **usage), *chat(server, "a", max_tokens=3, **usage)]
    answers += [chat(server, "a", max_tokens=1), server.client.models.retrieve(server.name)]
    assert {answer.system_fingerprint for answer in answers} == {old}

    train(first.model, tmp_path / "lora")
    changes = [{"adapters": [f"{tmp_path}/lora:{scale}"]} for scale in (1, 0.5)]
    names = [old]
    for change in (*changes, {"source": second.folder, "adapters": []}):
        names.append(server.reload(**change)[1]["system_fingerprint"])
        assert fingerprint(server) == names[-1]
    assert len(set(names)) == 4
    assert all(f"the fingerprint is {name}" in server.log.read_text() for name in names)
    assert server.reload(source=shutil.copytree(first.folder, tmp_path / "copy"))[0] == 200
    assert fingerprint(server) == old


def test_open_requests_hold_a_reload_up_only_for_the_drain(server, first, second, restored):
    with server.endless() as stream:
        status, answer = server.reload(source=second.folder, drain_seconds=0.1)
        assert (status, answer["error"]["code"]) == (409, "requests_still_open")
        assert server.text("Hello", 12) == first.greedy("Hello", 12)
        assert server.metric("open_requests") == 1

        assert server.reload(source=second.folder, drain_seconds=0, interrupt=True)[0] == 200
        with pytest.raises(openai.APIError, match="so that the weights could change"):
            list(stream)
    assert server.text("Hello", 12) == second.greedy("Hello", 12)


@pytest.mark.parametrize("way", ["timeout", "DELETE", "hanging up"])
def test_a_slow_reload_can_be_seen_and_ended(server, bucket, first, second, way, monkeypatch):
    source, old = bucket.push("slow", second.folder), fingerprint(server)
    fetching = threading.Event()

    def fault(request):
        if request.key.endswith(".safetensors"):
            fetching.set()
            return Fault(bytes_per_second=10)

    monkeypatch.setattr(bucket, "fault", fault)
    if way == "timeout":
        status, answer = server.reload(source=source, timeout=0.3)
        assert (status, answer["error"]["code"]) == (504, "reload_timed_out")
    elif way == "DELETE":
        assert server.reload(source=source, wait=False)[0] == 202
        wait_until(fetching.is_set)
        assert reload_status(server)["state"] == "staging"
        assert reload_status(server, "DELETE")["state"] == "cancelled"
    else:
        client, key = http.client.HTTPConnection(urlsplit(server.url).netloc), f"Bearer {ADMIN_KEY}"
        client.request(
            "POST", "/admin/reload", json.dumps({"source": source}), {"Authorization": key}
        )
        wait_until(fetching.is_set)
        client.close()
        wait_until(lambda: reload_status(server)["state"] != "staging")
    shown = reload_status(server)
    assert shown["state"] == ("timed_out" if way == "timeout" else "cancelled")
    assert (shown["source"], shown["serving"]["source"]) == (source, str(first.folder))
    assert shown["serving"]["system_fingerprint"] == fingerprint(server) == old
    assert server.reload()[0] == 200
    shown = reload_status(server)
    assert shown["state"] == "committed" and shown["bytes_done"] == shown["bytes_total"] > 0


def test_what_a_reload_leaves_out_stays(server, first, second, tmp_path, restored):
    reference = copy.copy(first)
    reference.model = train(first.model, tmp_path).merge_and_unload()

    assert server.reload(adapters=[tmp_path])[1]["source"] == str(first.folder)
    assert server.text("Hello", 20) == reference.greedy("Hello", 20) != first.greedy("Hello", 20)
    assert server.reload(source=second.folder)[1]["adapters"] == [str(tmp_path)]
    assert server.text("Hello", 20) != second.greedy("Hello", 20)
    assert server.reload(adapters=[])[0] == 200
    assert server.text("Hello", 20) == second.greedy("Hello", 20)


def test_an_adapter_brings_its_template_and_its_end_token(server, first, tmp_path, restored):
    reference = copy.copy(first)
    reference.model = train(first.model, tmp_path).merge_and_unload()
    tokenizer = byte_tokenizer("tuned" + TEMPLATE)
    tokenizer.save_pretrained(tmp_path)
    assert server.reload(adapters=[tmp_path])[0] == 200
    reply = chat(server, "Hi", max_tokens=12).choices[0].message.content
    assert reply == reference.greedy("tuned<user>Hi<assistant>", 12)

    tokens = reference.tokens("Hello", 12)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(tokens[5])
    tokenizer.save_pretrained(tmp_path)
    assert server.reload()[0] == 200
    answer = server.complete(first.tokenizer.encode("Hello"), 12)
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.completion_tokens == tokens.index(tokens[5]) + 1

    assert server.reload(adapters=[])[0] == 200
    reply = chat(server, "Hi", max_tokens=12).choices[0].message.content
    assert reply == first.greedy("<user>Hi<assistant>", 12)


def test_a_revision_stays_with_its_repository(server, hub, first, second, restored):
    for name in ("some/model", "other/model"):
        hub.push(name, first.folder)
    hub.push("some/model", second.folder, "v2")
    for body, status, served in [
        ({"revision": "v2"}, 422, first),  # A folder has none.
        ({"source": "some/model", "revision": "v2"}, 200, second),
        ({"revision": "v3"}, 422, second),
        ({}, 200, second),
        ({"source": "other/model"}, 200, first),
    ]:
        assert server.reload(**body)[0] == status, body
        assert server.text("Hello", 8) == served.greedy("Hello", 8), body


def test_a_reload_takes_an_address_and_shows_none_of_its_secrets(
    server, bucket, first, second, restored, monkeypatch
):
    assert server.reload(source=bucket.push("run", second.folder))[0] == 200
    reply = chat(server, "Hi", max_tokens=8).choices[0].message.content
    assert reply == second.greedy("new<user>Hi<assistant>", 8)

    bucket.push("run", first.folder)
    with monkeypatch.context() as patch:  # The headers can be read, and the weights cannot.
        patch.setattr(bucket, "fault", lambda r: r.range and r.range[0] and Fault(403))
        status, refusal = server.reload()
    assert status == 422 and "is denied" in refusal["error"]["message"]
    assert server.text("Hello", 8) == second.greedy("Hello", 8)

    signed = bucket.address("http", "run").replace("//", "//me:PASSWORD@") + "?sig=SIGNATURE"
    status, answer = server.reload(source=signed)
    assert status == 200 and server.text("Hello", 8) == first.greedy("Hello", 8)
    shown = [refusal, answer, server.client.models.retrieve(server.name), server.http("/metrics")]
    for secret in "PASSWORD", "SIGNATURE", SECRET:
        assert secret not in repr(shown) + server.log.read_text()


def test_serving_goes_on_while_a_reload_stages(server, hub, first, second, restored, monkeypatch):
    hub.push("slow/model", second.folder)
    downloading, released = threading.Event(), threading.Event()
    monkeypatch.setattr(hub, "before_download", lambda _: (downloading.set(), released.wait()))
    with ThreadPoolExecutor(1) as pool:
        reload = pool.submit(server.reload, source="slow/model")
        try:
            wait_until(downloading.is_set)
            text = server.text("Hello", 4)
        finally:
            released.set()
    assert (text, reload.result()[0]) == (first.greedy("Hello", 4), 200)


def test_the_log_and_the_model_card_follow_reloads(server, first, tmp_path, restored):
    folder = shutil.copytree(first.folder, tmp_path / "model")
    edit_json(folder / "generation_config.json", max_time=1.7)
    train(first.model, adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", rank_pattern={"absent": 2})
    for _ in range(2):
        assert server.reload(source=folder, adapters=[adapter])[0] == 200
    for source in (tmp_path / "absent", "a\0b", "\ud800", "wrong://me:hunter2@127.0.0.1/m"):
        assert server.reload(source=source)[0] == 422, source
    assert server.http("/v1/completions", {"prompt": ["private", None]}, API_KEY)[0] == 400

    card = server.client.models.retrieve(server.name)
    assert (card.source, card.adapters) == (str(folder), [str(adapter)])
    log = server.log.read_text()
    assert f" loaded '{first.folder}' with no adapter in " in log
    assert log.count(f"reloaded '{folder}' with '{adapter}' in ") == 2
    assert log.count("'max_time' is 1.7; it is not applied") == 2
    assert log.count("nothing matches 'absent' in rank_pattern") == 2
    assert re.search("the reload was refused.*absent", log)
    assert "POST '/v1/completions' got 400 invalid_value" in log
    assert not any(secret in log for secret in ("hunter2", "private", API_KEY, ADMIN_KEY))


def test_the_models_own_settings_apply_by_default(server, first, tmp_path, restored):
    folder = shutil.copytree(first.folder, tmp_path / "model")
    settings = {"repetition_penalty": 1.3, "suppress_tokens": first.tokens("Hello", 1)}
    whole = first.greedy("Hello", 30, **settings)
    stop = next(letter for letter in whole[5:] if letter.isascii() and letter not in whole[:5])
    edit_json(folder / "generation_config.json", stop_strings=[stop], **settings)
    assert server.reload(source=folder)[0] == 200
    assert server.text("Hello", 30) == whole.split(stop)[0]
    assert server.text("Hello", 30, stop="not in it") == whole


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example:80", "Origin": "http://rebound.example:80"}, 403),
        *(({"Host": host}, 403) for host in ("localhost.example", "0.0.0.0", "[::1", "10.0.0.1")),
        *(({"Origin": origin}, 403) for origin in ("https://page.example", "null")),
        *(({"Host": host}, 200) for host in ("LocalHost:1", "127.0.0.1", "[::1]:80")),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "proxy.example:443", "Origin": "https://proxy.example"}, 200),
    ],
    ids=str,
)
def test_a_web_page_cannot_use_the_server(server, headers, status):
    body = {"prompt": "a", "max_tokens": 1}
    assert server.http("/v1/completions", body, API_KEY, **headers)[0] == status
    found, answer = server.http("/metrics", **headers)
    assert found == status and (status == 200 or "--allow-host" in answer["error"]["message"])


@pytest.mark.parametrize(
    ("hosts", "headers", "status"),
    [
        ((), {"Host": "node.example"}, 200),
        ((), {"Host": "node.example", "Origin": "http://node.example"}, 403),
        (["page.example"], {"Origin": "https://page.example"}, 200),
        (["page.example"], {}, 200),
        (["page.example"], {"Host": "node.example"}, 403),
        (["page.example"], {"Origin": "http://192.0.2.1:3000"}, 403),
    ],
    ids=str,
)
def test_hosts_and_origins_on_a_network(hosts, headers, status):
    """The client calls the app in this process, and opens no socket."""
    settings = ServerSettings("m", None, None, None, None, None, hosts=hosts, any_host=not hosts)
    app = build_app(mock.Mock(settings=settings, failure=None), list)
    client = TestClient(app, "http://192.0.2.1:8000")
    assert client.get("/health", headers=headers).status_code == status


def test_a_reload_brings_its_stop_tokens(server, first, tmp_path, restored):
    folder = shutil.copytree(first.folder, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=list(range(256)))
    assert server.reload(source=folder)[0] == 200
    answer = server.complete("Hello", 20)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("", "stop")


@pytest.mark.parametrize("broken", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_bad_checkpoint_changes_nothing(server, first, second, tmp_path, broken):
    folder = shutil.copytree(second.folder, tmp_path / "model")
    (folder / broken).write_bytes((folder / broken).read_bytes()[:-20])
    status, answer = server.reload(source=folder)
    assert status == 422
    assert str(folder) in answer["error"]["message"]
    assert server.text("Hello", 12) == first.greedy("Hello", 12)


def test_damaged_values_change_nothing(server, first, second, tmp_path):
    folder = shutil.copytree(second.folder, tmp_path / "model")
    tensors = load_file(second.folder / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] / 0
    save_file(tensors, folder / "model.safetensors")
    status, answer = server.reload(source=folder)
    assert status == 422 and "'model.norm.weight' gets infinity" in answer["error"]["message"]
    assert server.text("Hello", 12) == first.greedy("Hello", 12)


def test_health_fails_while_a_rank_is_frozen(server):
    rank = ranks_of(server.process)[1]
    rank.suspend()
    try:
        wait_until(lambda: server.http("/health")[0] == 503)
    finally:
        rank.resume()
    wait_until(lambda: server.http("/health")[0] == 200)


def test_a_port_in_use_is_named(first):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", first.folder, "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "choose another --host or --port" in result.stderr


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("cosyvoice2", "is a speech model"),
        ("llama", "with --tokenizer"),
    ],
)
def test_what_cannot_be_served_is_refused_before_the_load(llama, monkeypatch, kind, message):
    monkeypatch.delattr("shardload.parallel.pretrained.from_pretrained")
    edit_json(llama / "config.json", model_type=kind)
    result = cli("serve", llama, "--port", 0, "--device", "cpu")
    assert result.returncode == 1
    assert message in result.stderr


def test_a_missing_extra_is_named(first, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "pip install '.[serving]'" in cli("serve", first.folder).stderr


def test_sigterm_drains_and_leaves_no_process(server, first):
    ranks = ranks_of(server.process)
    with server.endless():
        stream = server.complete("Hello", 60, stream=True)
        assert server.reload(wait=False)[0] == 202
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(server.url))
        wait_until(lambda: "stays: the server is stopping" in server.log.read_text())
        assert joined(stream) == first.greedy("Hello", 60)
        assert not any(map(has_ended, ranks))
    assert server.process.wait(120) == 128 + signal.SIGTERM
    assert all(map(has_ended, ranks))
    assert "Traceback" not in server.log.read_text()
