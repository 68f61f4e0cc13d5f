"""The architectures of the general path, against the models that their files were made from."""

import functools
import random

import gguf
import numpy as np
import pytest
import torch

import shardload
from gguf_conversion import FAMILIES, family_model, general_logits, settings_of, tensors_of
from gguf_files import quantized_as, write_model
from shardload import CheckpointError, open_checkpoint
from shardload.loader.core.files import InMemory
from shardload.loader.formats.gguf.header import Header, Numbers, read_header
from shardload.loader.formats.gguf.model import _assemble
from support import assert_close, cli, reference_logits

model_of = functools.cache(family_model)


@pytest.fixture
def write(tmp_path):
    return lambda family, *encode, name="a.gguf", **changes: write_model(
        tmp_path / name, model_of(family), *encode, **changes
    )


def values(path):
    return {name: value.read() for name, value in open_checkpoint(path).items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_is_the_model_that_it_was_converted_from(family, write, ranks):
    path = write(family)
    assert not [note for note in open_checkpoint(path).notes if note.kind == "warning"]
    for logits in ranks.run(2, general_logits, path):
        assert_close(logits, reference_logits(model_of(family)))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
@pytest.mark.parametrize("held", ["dequantize", "packed"])
def test_blocks_are_rearranged_as_floats_are(family, held, write, ranks):
    def encode(name, array):
        kind = (
            "Q5_1" if name == "blk.1.ffn_up_exps.weight" else "MXFP4" if "exps" in name else "Q8_0"
        )
        return quantized_as(kind)(name, array)

    def rounded(name, array):
        kind, blocks = encode(name, array)
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind])

    expected = general_logits(None, write(family, rounded, name="floats.gguf"))
    for logits in ranks.run(3, general_logits, write(family, encode), quantized=held):
        assert_close(logits, expected)


@pytest.mark.parametrize(
    ("family", "fused", "parts"),
    [
        ("glm4", "blk.0.attn_qkv.weight", "attn_q attn_k attn_v"),
        ("glm4", "blk.0.attn_qkv.bias", "attn_q attn_k attn_v"),
        ("deepseek_v3", "blk.1.ffn_gate_up_exps.weight", "ffn_gate_exps ffn_up_exps"),
        ("qwen3_5_text", "blk.1.attn_qkv.weight", "attn_q attn_k attn_v"),
        ("qwen3_5_text", "blk.0.attn_qkv_gate.weight", "attn_qkv attn_gate"),
        ("qwen3_5_text", "blk.0.ssm_beta_alpha.weight", "ssm_beta ssm_alpha"),
    ],
)
def test_matrices_that_a_converter_has_fused_are_taken_apart(family, fused, parts, write):
    stored = tensors_of(model_of(family))
    names = [fused.replace(fused.split(".")[2], part) for part in parts.split()]
    whole = np.concatenate([stored[name] for name in names], int("exps" in fused))
    path = write(family, name="fused.gguf", tensors=dict.fromkeys(names) | {fused: whole})
    torch.testing.assert_close(values(path), values(write(family)), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gpt_oss", "blk.1.ffn_up_exps.weight"),
        ("deepseek_v3", "blk.1.attn_k_b.weight"),
        ("qwen3_5_text", "blk.0.ssm_out.weight"),
    ],
)
def test_verify_finds_the_scales_of_rearranged_blocks(family, name, write):
    encode = quantized_as("Q8_0")
    assert cli("verify", write(family, encode)).returncode == 0
    kind, blocks = encode(name, tensors_of(model_of(family))[name])
    blocks.reshape(-1, 34)[5, :2] = 0x7E
    damaged = write(family, encode, tensors={name: (kind, blocks)})
    assert "is NaN or infinite in 1 of its values" in cli("verify", damaged).stderr


def test_older_files_of_deepseek_have_the_latent_projection_whole(write):
    model = model_of("deepseek_v2")
    settings = {"attention.head_count_kv": 6, "expert_gating_func": None}
    for kind, size in (("key", 40), ("value", 16)):
        settings |= {f"attention.{kind}_length": size, f"attention.{kind}_length_mla": None}
    tensors = {}
    for n, layer in enumerate(model.model.layers):
        tensors |= dict.fromkeys((f"blk.{n}.attn_k_b.weight", f"blk.{n}.attn_v_b.weight"))
        tensors[f"blk.{n}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
    path = write("deepseek_v2", settings=settings, tensors=tensors)
    assert_close(general_logits(None, path), reference_logits(model))


def test_the_language_model_of_glm_4v_has_its_rotary_pairs_apart(write):
    order = [*range(0, 8, 2), *range(1, 8, 2), *range(8, 16)]
    tensors = {
        name: value.reshape(-1, 16, *value.shape[1:])[:, order].reshape(value.shape)
        for name, value in tensors_of(model_of("glm4")).items()
        if "attn_q." in name or "attn_k." in name
    }
    settings = {"rope.dimension_sections": [2, 1, 1, 0]}
    path = write("glm4", name="4v.gguf", settings=settings, tensors=tensors)
    torch.testing.assert_close(values(path), values(write("glm4")), atol=0, rtol=0)


def test_layers_for_multi_token_prediction_are_skipped(write):
    extra = dict.fromkeys(("blk.2.nextn.enorm.weight", "blk.2.attn_norm.weight"), np.ones(96, "f"))
    path = write("glm4_moe", settings={"block_count": 3, "nextn_predict_layers": 1}, tensors=extra)
    assert {note.name for note in open_checkpoint(path).notes if note.kind == "skipped"} == {*extra}
    assert_close(general_logits(None, path), reference_logits(model_of("glm4_moe")))


def test_gemma_4_has_keys_that_its_last_layers_do_not_use(write):
    stored = tensors_of(model_of("gemma4_text"))
    names = [f"attn_{part}.weight" for part in ("k", "v", "k_norm")]
    extra = {f"blk.3.{name}": stored[f"blk.1.{name}"] for name in names}
    path = write("gemma4_text", tensors=extra)
    assert_close(general_logits(None, path), reference_logits(model_of("gemma4_text")))


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("gemma2", {"attn_logit_softcapping": None}, {"attn_logit_softcapping": 50}),
        (
            "gemma3_text",
            {"attention.sliding_window": None},
            {"layer_types": ["full_attention"] * 6},
        ),
        ("phi3", {"attention.sliding_window": 5}, {"sliding_window": 5}),
        ("deepseek_v2", {"expert_group_count": 2, "expert_group_used_count": 1}, {"n_group": 2}),
        ("ministral3", {"attention.temperature_scale": None}, {"model_type": "llama"}),
    ],
)
def test_settings_reach_the_config(family, settings, expected, write):
    assert open_checkpoint(write(family, settings=settings)).config.items() >= expected.items()


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma2", {"rope.freq_base_swa": 5.0}, "it must equal rope.freq_base"),
        ("gemma3_text", {"attention.key_length_swa": 8}, "the size of a head, 16"),
        ("gemma4_text", {"attention.sliding_window_pattern": [True] * 4}, "the last layer must"),
        ("granite", {"rope.scaling.finetuned": False}, "without rotation"),
        ("deepseek_v3", {"expert_gating_func": 4}, "this way to choose experts"),
        ("deepseek_v3", {"attention.temperature_scale": 0.1}, "with latent attention"),
        ("deepseek_v2", {"expert_weights_norm": True}, "'norm_topk_prob' is True"),
        ("qwen2_moe", {"expert_gating_func": 2}, "only softmax"),
        ("qwen3_5_text", {"ssm.state_size": 8}, r"attn_qkv.weight' is \[160, 96\], and not"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(family, settings, message, write):
    with pytest.raises(CheckpointError, match=message):
        shardload.from_pretrained(write(family, settings=settings), device="cpu")


@pytest.mark.parametrize("family", FAMILIES)
def test_any_value_of_a_setting_opens_or_is_refused(family, write):
    path, generator = write(family), random.Random(0)
    checkpoint = open_checkpoint(path)
    header = read_header(InMemory("a.gguf", memoryview(path.read_bytes())))
    keys = [
        key for key in header.values if key.endswith(tuple(settings_of(model_of(family).config)))
    ]
    odd = [None, 0, 1, 3, 2**30, -1, 0.5, float("nan"), "text", Numbers(b"\0\3", "B")]
    refused = 0
    for key in keys:
        for value in generator.sample(odd, 3):
            try:
                _assemble(
                    checkpoint, [Header(header.file, {**header.values, key: value}, header.tensors)]
                )
            except CheckpointError:
                refused += 1
    assert refused > len(keys)


def test_the_largest_gemma_scales_attention_by_its_hidden_size(tmp_path):
    model = family_model("gemma2", head_dim=8)
    for layers, expected in ((2, 8), (46, 16)):
        path = write_model(tmp_path / "a.gguf", model, settings={"block_count": layers})
        assert open_checkpoint(path).config["query_pre_attn_scalar"] == expected
