"""GGUF files as models: every family, on several ranks, and through each verb."""

import itertools
import json

import gguf
import numpy as np
import pytest
import torch

import shardload
from gguf_files import (
    SCALE_BYTES,
    package_values,
    quantized_as,
    random_blocks,
    transformers_model,
    write_gguf,
    write_model,
)
from support import TOKENS, assert_close, cli, our_logits, reference_logits, tiny_model

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "mixtral": {**EXPERTS, "intermediate_size": 48, "sliding_window": 7},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
# Whole blocks of 32, which two and three ranks cut through.
SMALL = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "head_dim": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LENGTH = "original_max_position_embeddings"


def parameters(group, source, **options):
    model = shardload.from_pretrained(source, group=group, device="cpu", dtype="float32", **options)
    return {name: value.detach().clone() for name, value in model.named_parameters()}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q4_0.gguf"
    return write_model(path, tiny_model("llama", **SMALL), quantized_as("Q4_0"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_the_model_that_it_was_converted_from(family, tmp_path, ranks):
    from transformers import AutoModelForCausalLM

    original = tiny_model(family, **FAMILIES[family])
    path = write_model(tmp_path / "tiny.gguf", original)
    expected = reference_logits(original)
    for logits in ranks.run(2, our_logits, path):
        assert_close(logits, expected)
    with pytest.warns(UserWarning, match="is a GGUF model, but the output is not"):
        shardload.open_checkpoint(path).save(tmp_path / "out")
    converted, info = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert type(converted) is type(original) and not any(info.values())
    assert_close(reference_logits(converted), expected)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe"])
def test_quantized_logits_equal_those_of_transformers_gguf_loader(family, tmp_path, ranks):
    # That loader reads no biases for Llama, and assumes the head size and the experts' width.
    settings = {**SMALL, **(FAMILIES[family] if family != "llama" else {})}
    path = write_model(tmp_path / "tiny.gguf", tiny_model(family, **settings), quantized_as("Q5_1"))
    expected = reference_logits(transformers_model(path))
    for logits in ranks.run(3, our_logits, path, dtype="float32"):
        assert_close(logits, expected)
    for logits in ranks.run(2, our_logits, path, dtype="float32", quantized="packed"):
        assert_close(logits, expected)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_each_rank_has_its_slice_of_what_the_package_dequantizes(tmp_path, ranks, expert_parallel):
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
    model = tiny_model("mixtral", **shape, **EXPERTS, num_key_value_heads=4, num_hidden_layers=4)
    kinds, stored = itertools.cycle(SCALE_BYTES), {}

    def randomly(name, array):
        kind = next(kinds)
        return stored.setdefault(name, (kind, random_blocks(kind, array.shape, len(stored))))

    def dequantized(name, array):
        return package_values(*stored[name])

    packed = write_model(tmp_path / "packed.gguf", model, randomly)
    floats = write_model(tmp_path / "floats.gguf", model, dequantized)
    assert {kind for kind, _ in stored.values()} == SCALE_BYTES.keys()
    for size in (2,) if expert_parallel else (1, 2, 3):
        ours, theirs = (
            ranks.run(size, parameters, path, expert_parallel=expert_parallel)
            for path in (packed, floats)
        )
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("held", ["dequantize", "packed"])
def test_nvfp4_is_multiplied_by_the_scale_of_its_matrix(tmp_path, ranks, held):
    model = tiny_model("mixtral", hidden_size=64, intermediate_size=64, **EXPERTS)
    stored, floats = {}, {}
    for part, shape in (("attn_q", (72, 64)), ("ffn_up_exps", (4, 64, 64))):
        blocks, name = random_blocks("NVFP4", shape), f"blk.0.{part}"
        scale = np.float32([0.5, 1.5, 2.5, 3.5] if "exps" in part else [3])
        stored |= {f"{name}.weight": ("NVFP4", blocks), f"{name}.scale": scale}
        stored[f"{name}.input_scale"] = scale
        floats[f"{name}.weight"] = (package_values("NVFP4", blocks).T * scale).T.copy()
    expected = our_logits(None, write_model(tmp_path / "floats.gguf", model, tensors=floats))
    path = write_model(tmp_path / "a.gguf", model, tensors=stored)
    for logits in ranks.run(2, our_logits, path, dtype="float32", quantized=held):
        assert_close(logits, expected)
    assert cli("verify", path).returncode == 0


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_a_file_of_floats_loads_in_their_type(kind, tmp_path):
    original = tiny_model("llama")
    path = write_model(tmp_path / "tiny.gguf", original, quantized_as(kind))
    model = shardload.from_pretrained(path, device="cpu")
    dtype = {"F16": torch.float16, "BF16": torch.bfloat16}[kind]
    expected = original.model.layers[1].self_attn.q_proj.weight.to(dtype)
    assert torch.equal(model.model.layers[1].self_attn.qkv_proj.weight[:72], expected)


@pytest.mark.parametrize(
    "scaling",
    [
        {**LLAMA3, "factor": 8.0, LENGTH: 8192},
        {**LLAMA3, "factor": 32.0, LENGTH: 8192},
        {**LLAMA3, "factor": 4.0, LENGTH: 64, "high_freq_factor": 6.0},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, LENGTH: 4096},
    ],
)
def test_rope_scaling_is_recovered(scaling, tmp_path):
    rope = {**scaling, "rope_theta": 500000.0}
    original = tiny_model("llama", head_dim=64, rope_parameters=rope, max_position_embeddings=16384)
    path = write_model(tmp_path / "tiny.gguf", original)
    assert shardload.open_checkpoint(path).config["rope_scaling"] == pytest.approx(scaling)
    assert_close(our_logits(None, path), reference_logits(original))


def test_inspect_plan_and_verify_take_it(quantized):
    summary = json.loads(cli("inspect", quantized, "--json").stdout)
    assert (summary["model_type"], summary["quantization"]) == ("llama", "GGUF Q4_0")
    assert summary["tensors"]["model.layers.1.mlp.down_proj.weight"]["shape"] == [96, 160]
    assert summary["bytes"] == sum(each.n_bytes for each in gguf.GGUFReader(quantized).tensors)
    assert cli("plan", quantized, "--tp", 3).returncode == 0
    verdict = json.loads(cli("verify", quantized, "--json").stdout)
    assert verdict["ok"] and verdict["tensors_scanned"] == len(summary["tensors"])


@pytest.mark.parametrize("verb", [["verify"], ["load"], ["load", "--quantized", "packed"]])
def test_a_scale_that_is_not_a_number_is_refused(quantized, tmp_path, verb):
    tensor = next(t for t in gguf.GGUFReader(quantized).tensors if t.name == "blk.1.ffn_up.weight")
    data, place = bytearray(quantized.read_bytes()), tensor.data_offset + 5 * 18
    data[place : place + 2] = b"\x00\x7e"
    (tmp_path / "damaged.gguf").write_bytes(data)
    result = cli(verb[0], tmp_path / "damaged.gguf", *verb[1:])
    assert result.returncode == 1 and "model.layers.1.mlp.up_proj.weight" in result.stderr


@pytest.mark.parametrize(("kind", "byte"), [(k, b) for k in SCALE_BYTES for b in SCALE_BYTES[k]])
def test_verify_finds_each_scale_of_a_block(kind, byte, tmp_path):
    blocks = random_blocks(kind, (3, 512))
    blocks[2, blocks.shape[1] // 2 + byte + 1] = 0x7C
    sizes = ["block_count", "context_length", "feed_forward_length", "attention.head_count"]
    settings = {"embedding_length": 512, "attention.layer_norm_rms_epsilon": 1e-5}
    tensors = {"token_embd.weight": (kind, blocks)}
    path = write_gguf(tmp_path / "a.gguf", "llama", dict.fromkeys(sizes, 1) | settings, tensors)
    assert "is NaN or infinite in 1 of its values" in cli("verify", path).stderr


def test_a_lora_applies_to_the_rows_in_their_original_order(quantized, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = get_peft_model(transformers_model(quantized), config)
    adapted.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    options = {"dtype": "float32", "adapters": [tmp_path / "lora"]}
    for held in ("dequantize", "packed"):
        logits = our_logits(None, quantized, quantized=held, **options)
        assert_close(logits, reference_logits(adapted))
    merged = cli("merge", quantized, "--output", tmp_path / "out", "--adapter", tmp_path / "lora")
    assert merged.returncode == 0, merged.stderr
    name = "model.layers.0.self_attn.q_proj.weight"
    expected = adapted.merge_and_unload().get_parameter(name).bfloat16()
    torch.testing.assert_close(shardload.open_checkpoint(tmp_path / "out")[name].read(), expected)


@pytest.mark.parametrize("held", ["dequantize", "packed"])
def test_a_reload_takes_another_quantization(quantized, tmp_path, held):
    other = write_model(tmp_path / "b.gguf", tiny_model("llama", 1, **SMALL), quantized_as("Q8_0"))
    model = shardload.from_pretrained(quantized, device="cpu", dtype="float32", quantized=held)
    shardload.reload(model, other)
    assert_close(model(torch.tensor(TOKENS)), our_logits(None, other, dtype="float32"))
