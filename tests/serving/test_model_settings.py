"""generation_config.json and the arguments of `generate`, against transformers."""

import json
import math
import random
import sys
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import shardload
from shardload import CheckpointError
from shardload.parallel.models.generation_config import FIELDS, SPECIAL_TOKENS
from shardload.parallel.models.text import TextLimits
from shardload.serving.model_settings import ModelSettings
from shardload.serving.sampling import Choices
from stepped_models import reference_tokens, stepped_model
from support import TOKENS, cli, edit_json, tiny_model

COUNT = 10
STOPS = {"eos_token_id": list(range(0, 37, 2))}
HOT = {"do_sample": True, "temperature": 1.5}
BANNED = list(range(4, 30))
# Each setting, and the others without which it does nothing.
CASES = {
    "do_sample": (True, {}),
    "temperature": (9.0, HOT),
    "top_k": (2, HOT),
    "top_p": (0.3, HOT),
    "min_p": (0.7, HOT),
    "top_h": (0.2, HOT),
    "typical_p": (0.2, HOT),
    "epsilon_cutoff": (0.2, HOT),
    "eta_cutoff": (0.9, HOT),
    "repetition_penalty": (3.0, {}),
    "encoder_repetition_penalty": (9.0, {}),
    "no_repeat_ngram_size": (1, {}),
    "encoder_no_repeat_ngram_size": (1, {}),
    "min_length": (len(TOKENS) + 8, STOPS),
    "min_new_tokens": (8, STOPS),
    "exponential_decay_length_penalty": ([1, 4.0], {"eos_token_id": 36}),
    "bad_words_ids": ([[token] for token in BANNED], {}),
    "suppress_tokens": (BANNED, {}),
    "begin_suppress_tokens": (list(range(1, 37)), {}),
    "sequence_bias": ([[[3], 50.0]], {}),
    "forced_eos_token_id": (36, {}),
    "max_new_tokens": (5, {}),
    "max_length": (len(TOKENS) + 5, {"max_new_tokens": None}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, reference = tmp_path_factory.mktemp("settings"), tiny_model("llama")
    reference.save_pretrained(folder)
    edit_json(folder / "config.json", max_position_embeddings=len(TOKENS) + COUNT)
    return folder, reference


@pytest.fixture(scope="module")
def saved_greedy(saved):
    return reference_tokens(saved[1], TOKENS, COUNT)


def loaded_with(folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return shardload.from_pretrained(folder, device="cpu")


def of_transformers(reference, settings, prompt=TOKENS):
    ids, config = torch.tensor([prompt]), GenerationConfig(**settings, pad_token_id=0)
    torch.manual_seed(7)
    output = reference.generate(ids, config, attention_mask=torch.ones_like(ids))
    return output[0, len(prompt) :].tolist()


def test_every_setting_of_transformers_is_accounted_for():
    assert FIELDS.unlisted(GenerationConfig().to_dict()) == []
    elsewhere = {*SPECIAL_TOKENS, "forced_bos_token_id"}  # It is tested with T5.
    same_tokens = {"renormalize_logits", "remove_invalid_values"}
    assert set(FIELDS.honoured) - set(CASES) == elsewhere | same_tokens


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
@pytest.mark.parametrize("key", CASES)
def test_a_setting_gives_the_tokens_of_transformers_unless_it_is_turned_off(
    saved, saved_greedy, key
):
    (folder, reference), (value, needed) = saved, CASES[key]
    others = {"max_new_tokens": COUNT, **needed}
    settings = {**others, key: value}
    expected = of_transformers(reference, settings)
    assert expected != of_transformers(reference, others)
    model = loaded_with(folder, settings)
    with warnings.catch_warnings(action="error"):
        for options in ({}, {"generation_config": True}):
            assert shardload.generate(model, TOKENS, seed=7, **options).token_ids == expected
        plain = shardload.generate(model, TOKENS, generation_config=False).token_ids
    assert plain == saved_greedy[: len(plain)]
    assert len(plain) == COUNT or plain[-1] in model.text_limits.stop_tokens


def test_what_the_caller_gives_wins_and_needs_no_warning(saved):
    folder, reference = saved
    model = loaded_with(folder, {**HOT, "top_p": 0.5, "repetition_penalty": 3, "max_length": 99})
    expected = of_transformers(reference, {"repetition_penalty": 3.0, "max_new_tokens": 9})
    given = {"temperature": 1e-300, "max_tokens": 9}
    with warnings.catch_warnings(action="error"):
        for options in ({"generation_config": True}, {"repetition_penalty": 3, "temperature": 0}):
            assert shardload.generate(model, TOKENS, **given | options).token_ids == expected

    command = ("generate", folder, "--token-ids", str(TOKENS), "--device=cpu", "--max-tokens=9")
    followed = cli(*command, "--temperature=0", "--json")
    assert json.loads(followed.stdout)["token_ids"] == expected
    plain = json.loads(cli(*command, "--no-generation-config", "--json").stdout)["token_ids"]
    assert plain == reference_tokens(reference, TOKENS, 9) != expected


@pytest.mark.parametrize(
    ("settings", "follow", "count"),
    [
        ({}, None, 99),
        ({"repetition_penalty": 1.1}, None, 99),
        ({"do_sample": False}, None, 1),
        ({"do_sample": True}, None, 50),
        ({"do_sample": True}, False, 99),
        ({}, True, 1),
    ],
)
def test_how_many_tokens_a_server_draws_from_if_the_request_does_not_say(settings, follow, count):
    own = ModelSettings(TextLimits(99, None, frozenset(), settings), follow)
    sampler = own.sampler(Choices(), 0, [0], 1, samples=True)
    assert len({sampler.choose(torch.arange(99) / 1e3) for _ in range(900)}) == count


def test_settings_that_do_nothing_in_a_call_need_no_transformers(saved, saved_greedy, monkeypatch):
    model = loaded_with(saved[0], {**HOT, "repetition_penalty": 1.0, "max_new_tokens": 3})
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert shardload.generate(model, TOKENS, temperature=0).token_ids == saved_greedy[:3]


def test_top_k_keeps_the_tokens_that_transformers_keeps(saved):
    model = loaded_with(saved[0], {})
    options = {"max_tokens": 1, "temperature": 50, "top_k": 3}
    drawn = {shardload.generate(model, TOKENS, seed=n, **options).token_ids[0] for n in range(30)}
    assert drawn == set(saved[1](torch.tensor([TOKENS])).logits[0, -1].topk(3).indices.tolist())


def test_without_the_file_the_settings_are_those_of_config_json(llama):
    (llama / "generation_config.json").unlink()
    edit_json(llama / "config.json", no_repeat_ngram_size=1)
    expected = reference_tokens(AutoModelForCausalLM.from_pretrained(llama), TOKENS, 20)
    model = shardload.from_pretrained(llama, device="cpu")
    assert len(set(expected)) == len(expected)
    assert (
        shardload.generate(model, TOKENS, max_tokens=20, generation_config=True).token_ids
        == expected
    )


def test_the_settings_of_an_encoder_decoder_count_its_own_tokens_and_follow_a_reload(tmp_path):
    reference = stepped_model("t5")
    reference.save_pretrained(tmp_path)
    model = shardload.from_pretrained(tmp_path, device="cpu")
    settings = {"forced_bos_token_id": 9, "repetition_penalty": 9.0, "max_length": 12}
    edit_json(tmp_path / "generation_config.json", **settings)
    shardload.reload(model, tmp_path)
    expected = reference.generate(torch.tensor([TOKENS]), **settings)[0, 1:].tolist()
    assert expected[0] == 9
    assert shardload.generate(model, TOKENS, generation_config=True).token_ids == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("guidance_scale", 0),
        ("repetition_penalty", "1.1"),
        ("suppress_tokens", [37]),
        ("sequence_bias", [[1, 2]]),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_unless_turned_off(
    saved, saved_greedy, key, value
):
    model = loaded_with(saved[0], {key: value})
    with pytest.raises(CheckpointError, match="generation config cannot be used"):
        shardload.generate(model, TOKENS)
    assert shardload.generate(model, TOKENS, generation_config=False).token_ids == saved_greedy


def test_a_setting_that_is_never_applied_is_warned_about(saved):
    model = loaded_with(saved[0], {"stop_strings": ["\n"], "num_beams": 1, "use_cache": False})
    with pytest.warns(UserWarning, match="'stop_strings' is .* not applied"):
        shardload.generate(model, TOKENS, max_tokens=1, generation_config=True)


@pytest.mark.filterwarnings("ignore")
def test_mutated_settings_generate_or_are_refused(saved):
    model, draw = loaded_with(saved[0], {}), random.Random(0)
    junk = [0, -1, 1, 2.5, 1e308, 10**30, math.nan, True, "x", [], [[]], [1, 1e200], {"a": 1}]
    keys, refused = sorted({*FIELDS.honoured, *FIELDS.warned} - {*SPECIAL_TOKENS}), 0
    for _ in range(100):
        model.text_limits.settings.clear()
        model.text_limits.settings.update({**HOT, draw.choice(keys): draw.choice(junk)})
        try:
            shardload.generate(model, TOKENS, max_tokens=1, generation_config=True)
        except CheckpointError:
            refused += 1
    assert 0 < refused < 100


@pytest.mark.parametrize(
    "argument",
    [
        *({"max_tokens": value} for value in (0, 2.5, "8", None, math.nan)),
        *({"temperature": value} for value in (-1, "1", math.nan, math.inf)),
        *({"top_p": 2}, {"top_k": 1.5}, {"repetition_penalty": 0}, {"seed": 0.5}),
        {"generation_config": "auto"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(saved, argument):
    with pytest.raises(CheckpointError, match=f"{next(iter(argument))} is"):
        shardload.generate(loaded_with(saved[0], {}), TOKENS, **argument)


def test_a_huge_max_tokens_takes_only_the_memory_that_is_used(llama, monkeypatch):
    monkeypatch.setattr("shardload.parallel.kv_cache.PAGE_TOKENS", 2)  # So that the cache grows.
    edit_json(llama / "config.json", max_position_embeddings=2**30)
    tokens = reference_tokens(AutoModelForCausalLM.from_pretrained(llama), TOKENS, 20)
    end = max(map(tokens.index, tokens))
    assert end > 8
    model = loaded_with(llama, {"eos_token_id": tokens[end]})
    for most in (10**9, 1e9, math.inf):
        assert shardload.generate(model, TOKENS, max_tokens=most).token_ids == tokens[: end + 1]
