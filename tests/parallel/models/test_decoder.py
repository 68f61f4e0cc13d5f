"""The decoder against transformers."""

from unittest import mock

import pytest
import torch

import shardload
from shardload import CheckpointError, ParallelGroup
from shardload.parallel.kv_cache import CachedSequence
from support import (
    DEMO_MODEL,
    TOKENS,
    assert_close,
    edit_json,
    our_logits,
    reference_logits,
    tiny_model,
)

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "vocab_size": 33},
    "mistral": {"sliding_window": 5, "num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True, "num_attention_heads": 5, "num_key_value_heads": 1},
}
LENGTH = {"original_max_position_embeddings": 64}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | LENGTH,
    {"rope_type": "yarn", "factor": 16.0} | LENGTH,
    {"rope_type": "yarn", "factor": 16.0, "mscale": 0.7, "mscale_all_dim": 1.3} | LENGTH,
    {"rope_type": "yarn", "factor": 16.0, "attention_factor": 1.5, "truncate": False} | LENGTH,
    {"rope_type": "yarn", "factor": 16.0, "beta_fast": 4.0, "beta_slow": 2.0} | LENGTH,
    {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
    {"rope_type": "longrope", "short_factor": [1, 2, 3, 5], "long_factor": [1, 2, 3, 5]} | LENGTH,
]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    reference = tiny_model(request.param, **FAMILIES[request.param])
    folder = tmp_path_factory.mktemp(request.param)
    reference.save_pretrained(folder, max_shard_size="20kB")
    return reference, folder


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_logits_equal_transformers(ranks, family, size):
    reference, folder = family
    for logits in ranks.run(size, our_logits, folder):
        assert_close(logits, reference_logits(reference))


def test_cached_batches_of_different_lengths_equal_whole_sequences(family):
    reference, folder = family
    model = shardload.from_pretrained(folder, device="cpu")
    long, short = (TOKENS * 25)[:290], TOKENS[::-1]
    cache, sequences = model.new_cache(pages=3), [CachedSequence(), CachedSequence()]
    cache.storage.fill_(torch.nan)
    expected = [reference_logits(reference, tokens) for tokens in (long, short)]
    done = (0, 0)
    for ends in [(250, 1), (251, 7), (289, 8), (290, 12)]:  # The long one crosses a page.
        new = [tokens[a:b] for tokens, a, b in zip((long, short), done, ends, strict=True)]
        wanted = torch.stack([logits[end - 1] for logits, end in zip(expected, ends, strict=True)])
        assert_close(model.step(new, cache, sequences), wanted)
        done = ends


def test_forward_takes_a_batch(llama, llama_reference):
    batch = torch.tensor([TOKENS, TOKENS[::-1]])
    model = shardload.from_pretrained(llama, device="cpu")
    assert_close(model(batch), llama_reference(batch).logits)


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: "-".join(map(str, rope.values())))
def test_rope_in_both_config_generations(tmp_path, rope):
    reference = tiny_model(rope_parameters={**rope, "rope_theta": 500.0})
    reference.save_pretrained(tmp_path)
    tokens = TOKENS * 8
    expected = reference_logits(reference, tokens)
    assert_close(our_logits(None, tmp_path, tokens), expected)

    old = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=500.0, rope_scaling=old)
    assert_close(our_logits(None, tmp_path, tokens), expected)


def test_yarn_extends_the_stated_context(llama):
    edit_json(llama / "config.json", max_position_embeddings=4, rope_scaling=ROPES[3])
    assert len(generated(None, llama, TOKENS, max_tokens=2).token_ids) == 2
    assert shardload.from_pretrained(llama).text_limits.max_length == 64 * 16


def test_a_window_that_an_older_qwen_config_does_not_use_is_ignored(tmp_path):
    reference = tiny_model("qwen2")
    reference.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", layer_types=None, sliding_window=2, max_window_layers=0)
    assert_close(our_logits(None, tmp_path), reference_logits(reference))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"rope_type": "axial"}}, "axial"),
        ({"rope_parameters": {"rope_type": "linear"}}, "'factor' is missing"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}, "list 4 positive"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        (
            {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": ROPES[3]},
            "hides rope_parameters",
        ),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu9"}, "gelu9"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"num_key_value_heads": 2}, "must divide"),
        ({"head_dim": 2**30, "num_attention_heads": 3 * 2**28}, "no weight can hold"),
        ({"num_hidden_layers": 10**8}, "num_hidden_layers"),
        ({"hidden_size": "wide", "vocab_size": -1}, "(?s)hidden_size.*vocab_size"),
        ({"model_type": "new_llama"}, "new_llama"),
    ],
)
def test_settings_that_we_lack_are_refused(llama, changes, named):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(CheckpointError, match=named):
        shardload.from_pretrained(llama)


def test_more_ranks_than_heads_are_refused(llama):
    with pytest.raises(CheckpointError, match="use 9 or fewer"):
        shardload.from_pretrained(llama, group=ParallelGroup(0, 10))


def generated(group, source, prompt, **options):
    model = shardload.from_pretrained(source, group=group, device="cpu", dtype="float32")
    return shardload.generate(model, prompt, **options)


@pytest.mark.hub
def test_greedy_tokens_of_the_real_model_equal_transformers(ranks):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(DEMO_MODEL).encode("The three primary colours are")
    reference = AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    for size in (1, 2, 4):
        for result in ranks.run(size, generated, DEMO_MODEL, prompt, max_tokens=12):
            assert result.token_ids == expected[0, len(prompt) :].tolist()


def test_ranks_sample_the_same_tokens_without_a_seed(ranks, llama, llama_reference):
    first, *others = ranks.run(3, generated, llama, TOKENS, max_tokens=20, temperature=2.0)
    assert [other.token_ids for other in others] == [first.token_ids] * 2
    logprobs = reference_logits(llama_reference, TOKENS + first.token_ids).log_softmax(-1)
    expected = logprobs[len(TOKENS) - 1 : -1].gather(1, torch.tensor(first.token_ids)[:, None])
    assert_close(torch.tensor(first.logprobs), expected[:, 0])


def test_seed_and_top_p(llama):
    def sample(**options):
        return generated(None, llama, TOKENS, max_tokens=20, **options).token_ids

    assert sample(temperature=2, seed=1) == sample(temperature=2, seed=1)
    assert sample(temperature=2, seed=1) != sample(temperature=2, seed=2)
    assert sample(temperature=2, top_p=1e-6) == sample()


def test_generation_ends_at_a_stop_token_or_a_full_context(llama):
    free = generated(None, llama, TOKENS, max_tokens=5)
    assert (len(free.token_ids), free.finish_reason) == (5, "length")
    edit_json(llama / "config.json", max_position_embeddings=len(TOKENS) + 2)
    assert generated(None, llama, TOKENS).token_ids == free.token_ids[:2]
    edit_json(llama / "generation_config.json", eos_token_id=[free.token_ids[0]])
    stopped = generated(None, llama, TOKENS)
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[:1], "stop")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "empty"),
        ([37], "vocabulary"),
        ([-1], "vocabulary"),
        ([1] * 1024, "context"),
        ("a", "ids"),
    ],
)
def test_bad_prompts_are_refused(llama, prompt, cause):
    with pytest.raises(CheckpointError, match=cause):
        generated(None, llama, prompt)


@pytest.mark.parametrize(
    ("backends", "expected"), [("cuda:nccl", "meta"), ("cpu:gloo,cuda:nccl", "cpu")]
)
def test_the_ranks_compare_their_calls_on_the_models_device(llama_original, backends, expected):
    """The meta device stands for a GPU that is not the current one."""
    group = shardload.ParallelGroup(1, 2)
    model = shardload.from_pretrained(llama_original, group=group, device="cpu").to("meta")
    with (
        mock.patch.object(shardload.ParallelGroup, "_connected"),
        mock.patch("torch.distributed.get_backend_config", return_value=backends),
        mock.patch("torch.distributed.all_gather", side_effect=ConnectionError) as gather,
        pytest.raises(ConnectionError),
    ):
        shardload.generate(model, [1, 2])
    assert gather.call_args.args[1].device == torch.device(expected)
