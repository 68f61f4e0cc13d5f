"""Quantized models against compressed-tensors, and against dequantizing whole in plain torch."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import shardload
from packed_models import assert_same_on_every_rank
from quantized_models import (
    ASYMMETRIC,
    CHANNEL,
    FP8,
    INT4,
    INT8,
    groups_of,
    save_quantized,
    save_tensors,
    scheme,
    to_fp8,
)
from shardload import CheckpointError, ParallelGroup
from shardload.loader.core.values import BLOCK_ELEMENTS
from shardload.loader.quant.methods import dequantized
from support import TOKENS, assert_close, cli, our_logits, reference_logits, tiny_model

STATIC = {"input_activations": FP8 | {"strategy": "tensor"}}
SCHEMES = {
    "fp8-tensor": [scheme(FP8 | {"strategy": "tensor"}, "float-quantized", **STATIC)],
    "fp8-channel": [scheme(FP8 | CHANNEL, "float-quantized")],
    "fp8-block": [
        scheme(FP8 | {"strategy": "block", "block_structure": [7, 12]}, "naive-quantized")
    ],
    "int8-channel": [scheme(INT8 | CHANNEL, "int-quantized")],
    "int8-asymmetric": [scheme(INT8 | groups_of(12) | ASYMMETRIC, "int-quantized")],
    "int8-packed": [scheme(INT8 | CHANNEL, "pack-quantized")],
    "int4-group": [scheme(INT4 | groups_of(12), "pack-quantized")],
    "int4-asymmetric": [scheme(INT4 | groups_of(12) | ASYMMETRIC, "pack-quantized")],
    "int4-channel": [scheme(INT4 | CHANNEL | ASYMMETRIC, "pack-quantized")],
    "mixed": [
        scheme(INT4 | groups_of(12), "pack-quantized", ["re:.*(q|gate|down)_proj"]),
        scheme(INT8 | groups_of(6), "pack-quantized", ["re:.*(k|up)_proj"]),
        scheme(FP8 | CHANNEL, "float-quantized", ["re:.*o_proj"]),
    ],
}
BLOCK = (16, 10)
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": list(BLOCK)}


@pytest.fixture(scope="module")
def model():
    # Rows of 36 and 60 values end within a word, and ranks cut them within groups and words.
    return tiny_model("qwen2", hidden_size=36, intermediate_size=60)


@pytest.fixture(scope="module")
def int4(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    return folder, save_quantized(model, folder, *SCHEMES["int4-asymmetric"])


def config_of(model, quantization=None):
    config = json.loads(model.config.to_json_string())
    return config | ({"quantization_config": quantization} if quantization else {})


def in_fp8(tensors, block=None, suffix="_scale_inv", **options):
    """The stored tensors and their values, with the projections in FP8."""
    stored, values = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            stored[name], stored[name + suffix], values[name] = to_fp8(
                weight, block or weight.shape, **options
            )
    return stored, values


def one_weight(folder, quantization, **parts):
    tensors = {f"layer.{name}": tensor for name, tensor in parts.items()}
    save_tensors(folder, tensors, {"quantization_config": quantization})
    return dequantized(shardload.open_checkpoint(folder))["layer.weight"]


def compressed(*weights, **others):
    groups = {f"group_{n}": scheme(stated, None) for n, stated in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **others}


@pytest.mark.parametrize("name", SCHEMES)
def test_every_rank_holds_its_slice_of_what_the_library_decompresses(model, tmp_path, name):
    reference = save_quantized(model, tmp_path / "q", *SCHEMES[name])
    plain = save_tensors(tmp_path / "plain", reference.state_dict(), config_of(model))
    assert not torch.equal(reference_logits(reference), reference_logits(model))
    assert_same_on_every_rank(tmp_path / "q", plain, sizes=(1, 2, 7))


def test_bfloat16_rounds_as_the_library_does(model, tmp_path):
    narrow = copy.deepcopy(model).bfloat16()
    reference = save_quantized(narrow, tmp_path / "q", *SCHEMES["int4-asymmetric"])
    plain = save_tensors(tmp_path / "plain", reference.state_dict(), config_of(model))
    assert_same_on_every_rank(tmp_path / "q", plain, sizes=(2,), dtype="bfloat16")


@pytest.mark.parametrize("size", [2, 3])
def test_real_ranks_give_the_logits_of_the_decompressed_model(ranks, int4, size):
    folder, reference = int4
    for logits in ranks.run(size, our_logits, folder):
        assert_close(logits, reference_logits(reference))


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu])
def test_ranks_may_cut_inside_fp8_blocks(model, tmp_path, scale_dtype):
    stored, values = in_fp8(model.state_dict(), BLOCK, scale_dtype=scale_dtype)
    folder = save_tensors(tmp_path / "q", stored, config_of(model, FP8_BLOCKS))
    assert_same_on_every_rank(folder, save_tensors(tmp_path / "plain", values, config_of(model)))


@pytest.mark.parametrize("layout", ["separate", "one scale", "a scale for each part", "blocks"])
def test_fused_weights_and_their_scales(model, tmp_path, layout):
    fusions = {"q_proj": ("qkv_proj", "k_proj", "v_proj"), "gate_proj": ("gate_up_proj", "up_proj")}

    def fuse(tensors):
        for name in list(tensors):
            for first, (fused, *others) in fusions.items():
                if f".{first}." in name:
                    parts = [tensors.pop(name.replace(first, part)) for part in (first, *others)]
                    tensors[name.replace(first, fused)] = torch.cat(parts)
        return tensors

    tensors = dict(model.state_dict())
    if layout in ("one scale", "blocks"):
        tensors = fuse(tensors)
    stored, values = in_fp8(tensors, BLOCK if layout == "blocks" else None, "_scale")
    if layout == "a scale for each part":
        stored = {name: t.flatten() if "_scale" in name else t for name, t in fuse(stored).items()}
        assert stored["model.layers.0.self_attn.qkv_proj.weight_scale"].shape == (3,)
    elif layout != "blocks":
        stored = {name: t.squeeze() if "_scale" in name else t for name, t in stored.items()}
    stated = FP8_BLOCKS if layout == "blocks" else {"quant_method": "fp8"}
    folder = save_tensors(tmp_path / "q", stored, config_of(model, stated))
    plain = save_tensors(tmp_path / "plain", values, config_of(model))
    assert_same_on_every_rank(folder, plain, sizes=(1, 2, 4))


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_experts(tmp_path, stacked, expert_parallel):
    moe = tiny_model("qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=21)
    moe.save_pretrained(tmp_path / "saved", save_original_format=not stacked)
    stored, values = in_fp8(load_file(tmp_path / "saved/model.safetensors"), BLOCK)
    for name in [name for name, tensor in stored.items() if tensor.dim() == 3]:
        experts = zip(*(to_fp8(expert, BLOCK) for expert in stored[name]), strict=True)
        stored[name], stored[f"{name}_scale_inv"], values[name] = map(torch.stack, experts)
    assert ("model.layers.0.mlp.experts.down_proj_scale_inv" in stored) == stacked
    folder = save_tensors(tmp_path / "q", stored, config_of(moe, FP8_BLOCKS))
    plain = save_tensors(tmp_path / "plain", values, config_of(moe))
    assert_same_on_every_rank(folder, plain, sizes=(1, 2), expert_parallel=expert_parallel)


@settings(max_examples=60)
@given(st.data())
def test_any_crop_of_a_packed_weight_equals_that_of_the_whole(tmp_path_factory, data):
    bits, group = data.draw(st.integers(1, 8)), data.draw(st.integers(1, 40))
    shape = data.draw(st.tuples(*[st.integers(1, 3)] * data.draw(st.integers(0, 1))))
    shape += data.draw(st.tuples(st.integers(1, 40), st.integers(1, 90)))
    generator = torch.Generator().manual_seed(bits)
    grid, half = (*shape[:-1], -(-shape[-1] // group)), 1 << (bits - 1)
    codes, zero = (
        torch.randint(-half, half, size, dtype=torch.int8, generator=generator)
        for size in (shape, grid)
    )
    scale, column_group = torch.rand(grid, generator=generator), torch.arange(shape[-1]) // group
    value = one_weight(
        tmp_path_factory.mktemp("crop"),
        compressed({"num_bits": bits} | groups_of(group) | ASYMMETRIC),
        weight_packed=pack_to_int32(codes, bits),
        weight_zero_point=pack_to_int32(zero, bits, packed_dim=0),
        weight_scale=scale,
        weight_shape=torch.tensor(shape),
    )
    expected = (codes.float() - zero[..., column_group]) * scale[..., column_group]
    for dim, size in enumerate(shape):
        start = data.draw(st.integers(0, size - 1))
        length = data.draw(st.integers(1, size - start))
        value, expected = value.narrow(dim, start, length), expected.narrow(dim, start, length)
    assert torch.equal(value.read(), expected)


def test_torch_makes_a_large_weight_in_bounded_blocks(tmp_path, monkeypatch):
    from shardload.loader.quant.recipe import Dequantize

    monkeypatch.delattr(Dequantize, "formula")
    sizes, compute = [], Dequantize.compute

    def watched(self, start, shape, inputs, device):
        sizes.extend(tensor.numel() for tensor in inputs)
        return compute(self, start, shape, inputs, device)

    monkeypatch.setattr(Dequantize, "compute", watched)
    weight = torch.randn(2100, 1100, generator=torch.Generator().manual_seed(0))
    codes, scales, values = to_fp8(weight, (128, 128))
    stated = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert torch.equal(
        one_weight(tmp_path, stated, weight=codes, weight_scale=scales).read(), values
    )
    assert max(sizes) <= BLOCK_ELEMENTS < weight.numel() / 2


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_every_fp8_code_has_the_value_that_torch_gives_it(tmp_path, dtype):
    codes = torch.arange(256).byte().view(dtype).view(256, 1)
    value = one_weight(tmp_path, {"quant_method": "fp8"}, weight=codes, weight_scale=torch.ones(1))
    singly = torch.cat([value.narrow(0, row, 1).read() for row in range(256)])
    for actual in (value.read(), singly):
        torch.testing.assert_close(actual, codes.float(), atol=0, rtol=0, equal_nan=True)


def test_columns_that_were_grouped_out_of_order(tmp_path):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(-8, 8, (5, 24), dtype=torch.int8, generator=generator)
    scale, in_order = torch.rand(5, 3, generator=generator), torch.arange(24) // 8
    shuffled = in_order[torch.randperm(24, generator=generator)]

    def read(groups):
        parts = {"weight_packed": pack_to_int32(codes, 4), "weight_shape": torch.tensor([5, 24])}
        stated = compressed(INT4 | groups_of(8) | {"actorder": "group"})
        value = one_weight(tmp_path, stated, weight_scale=scale, weight_g_idx=groups.int(), **parts)
        return value.narrow(1, 5, 14).read()

    assert torch.equal(read(shuffled), (codes * scale[:, shuffled])[:, 5:19])
    assert torch.equal(read(torch.full((24,), -1)), (codes * scale[:, in_order])[:, 5:19])
    with pytest.raises(CheckpointError, match="weight_g_idx' names a group that has no scale"):
        read(shuffled + 1)


def test_a_rank_reads_only_its_slice_of_weights_and_scales(tmp_path):
    codes, scales, _ = to_fp8(torch.ones(64, 100), BLOCK)
    value = one_weight(tmp_path, FP8_BLOCKS, weight=codes, weight_scale_inv=scales)
    assert [part.shape for part in value.narrow(1, 25, 30).stored_parts()] == [(64, 30), (4, 4)]
    assert [part.shape for part in value.narrow(0, 15, 2).stored_parts()] == [(2, 100), (2, 10)]


def test_plan_shows_bytes_read_and_held_apart(int4):
    folder, reference = int4
    (whole,) = json.loads(cli("plan", folder, "--json").stdout)["ranks"]
    stored = load_file(folder / "model.safetensors")
    assert whole["bytes_read"] == sum(t.nbytes for n, t in stored.items() if "_shape" not in n)
    assert whole["bytes_held"] == sum(tensor.nbytes for tensor in reference.parameters())
    third = json.loads(cli("plan", folder, "--tp", 3, "--json").stdout)["ranks"][1]
    report = shardload.from_pretrained(folder, group=ParallelGroup(1, 3), device="cpu").load_report
    assert report.bytes_read == third["bytes_read"] < 0.45 * whole["bytes_read"]
    assert "int4 in groups of 12" in report.cast["model.layers.0.mlp.up_proj.weight"]


def test_inspect_shows_what_is_stored(int4):
    summary = json.loads(cli("inspect", int4[0], "--json").stdout)
    assert summary["quantization"] == "compressed-tensors"
    packed = summary["tensors"]["model.layers.0.mlp.up_proj.weight_packed"]
    assert packed == {"dtype": "int32", "shape": [60, 5]}


def test_dequantizing_is_planned_without_torch(int4):
    program = (
        "import sys, shardload; from shardload.loader.quant.methods import dequantized;"
        "c = dequantized(shardload.open_checkpoint(sys.argv[1]));"
        "print(c['model.layers.0.mlp.up_proj.weight'].shape, 'quantization_config' in c.config,"
        "'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, int4[0]], text=True)
    assert printed == "(60, 36) False False\n"


def test_activation_and_kv_scales_are_skipped_and_reported(model, tmp_path):
    cache = FP8 | {"strategy": "tensor"}
    reference = save_quantized(model, tmp_path, *SCHEMES["fp8-tensor"], kv_cache_scheme=cache)
    ours = shardload.from_pretrained(tmp_path, device="cpu")
    skipped = {name.rpartition(".")[2] for name in ours.load_report.skipped}
    assert {"input_scale", "k_scale", "v_scale"} <= skipped
    assert_close(ours(torch.tensor(TOKENS)), reference_logits(reference))


def test_a_lora_merges_after_dequantizing(ranks, int4, tmp_path):
    import peft

    folder, reference = int4
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(reference), config)
    adapted.save_pretrained(tmp_path / "lora")
    expected = reference_logits(adapted.merge_and_unload())
    assert not torch.allclose(expected, reference_logits(reference), atol=1e-2)
    for logits in ranks.run(2, our_logits, folder, adapters=[tmp_path / "lora"]):
        assert_close(logits, expected)


def test_a_plain_transformers_model_gets_floats(model, int4):
    folder, reference = int4
    target = copy.deepcopy(model)
    shardload.load_model(target, folder)
    torch.testing.assert_close(target.state_dict(), reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("config", [None, {"quantization_config": FP8_BLOCKS}])
def test_a_module_that_holds_fp8_itself_gets_it_as_stored(tmp_path, config):
    codes, scales, _ = to_fp8(torch.arange(600.0).view(20, 30), BLOCK)
    stored = {"weight": codes, "weight_scale_inv": scales, "steps": torch.arange(3).char()}
    module = nn.Module()
    for name, tensor in stored.items():
        module.register_buffer(name, torch.zeros_like(tensor))
    shardload.load_model(module, save_tensors(tmp_path, stored, config))
    torch.testing.assert_close(dict(module.state_dict()), stored, atol=0, rtol=0)


def test_foreign_loaders_get_packed_tensors_untouched(tmp_path):
    words = torch.arange(12, dtype=torch.int32).view(3, 4) * 0x1234567
    module = nn.Module()
    module.qweight = nn.Parameter(torch.zeros_like(words), requires_grad=False)
    module.qweight.weight_loader = lambda param, loaded: param.data.copy_(loaded)
    config = {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}
    shardload.load_model(module, save_tensors(tmp_path, {"qweight": words}, config))
    assert torch.equal(module.qweight, words)


def test_fp8_without_a_config_is_not_cast(model, tmp_path):
    stored, _ = in_fp8(model.state_dict(), BLOCK)
    with pytest.raises(CheckpointError, match="a cast without its scale"):
        shardload.from_pretrained(save_tensors(tmp_path, stored, config_of(model)))


def test_a_value_too_large_for_the_dtype_is_refused(tmp_path):
    codes, scales, _ = to_fp8(torch.full((4, 4), 1e6), BLOCK)
    stored = {"weight": codes, "weight_scale_inv": scales}
    save_tensors(tmp_path, stored, {"quantization_config": FP8_BLOCKS})
    with pytest.raises(CheckpointError, match="too large for float16"):
        shardload.load_model(nn.Linear(4, 4, bias=False).half(), tmp_path)


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "gguf"}, "GGUF"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "hqq"}, "'hqq'"),
        (compressed(format="mxfp6-pack-quantized"), "'mxfp6-pack-quantized'"),
        (compressed(format="marlin-24"), "'marlin-24'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "rotations"),
        (compressed(FP8 | {"num_bits": 6}), "'num_bits' is 6"),
        (compressed(INT4 | {"strategy": "tensor_group"}), "'strategy' is 'tensor_group'"),
        (compressed(INT4 | groups_of(0)), "'group_size' is 0"),
        (compressed({"type": "codebook"}), "'type' is 'codebook'"),
        (compressed(config_groups={"LUTB": ["Linear"]}), "the preset 'LUTB'"),
        (FP8_BLOCKS | {"weight_block_size": 128}, "rows and columns of a block"),
        (compressed(*(INT4 | groups_of(n + 1) for n in range(65))), "the limit of 64"),
        ("fp8", "must be an object"),
    ],
)
def test_other_schemes_are_refused_by_name(model, tmp_path, stated, named):
    save_tensors(tmp_path, {"a.weight": torch.ones(2, 2)}, config_of(model, stated))
    with pytest.raises(CheckpointError, match=named):
        shardload.from_pretrained(tmp_path)


def test_packed_tensors_without_a_config_are_refused_by_name(model, tmp_path):
    save_tensors(tmp_path, {"a.qweight": torch.ones(2, 2).int()}, config_of(model))
    with pytest.raises(CheckpointError, match="GPTQ or AWQ"):
        shardload.from_pretrained(tmp_path)
    save_tensors(tmp_path, {"up_proj.weight_offset": torch.ones(2, 1)})
    with pytest.raises(CheckpointError, match="ModelSlim, which is not supported"):
        shardload.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weight_scale", None, "needs exactly one of .*weight_scale'"),
        ("weight_zero_point", None, "weight_zero_point' is missing"),
        ("weight_shape", None, "weight_shape' is missing"),
        ("weight_shape", lambda t: t * 2, "fits none of the config's schemes"),
        ("weight_scale", lambda t: t.T, r"scales \[3, 60\], which fits none"),
        ("weight_scale", lambda t: t[:, :1], "fits none"),
        ("weight_scale", lambda t: t.byte(), "a scale of uint8"),
        ("weight_zero_point", lambda t: t[1:], "does not match the scales"),
        ("weight_packed", lambda t: t.long(), "stored as int64"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(int4, tmp_path, part, change, message):
    tensors, name = load_file(int4[0] / "model.safetensors"), f"model.layers.1.mlp.up_proj.{part}"
    old = tensors.pop(name)
    tensors |= {name: change(old)} if change else {}
    save_tensors(tmp_path, tensors, json.loads((int4[0] / "config.json").read_text()))
    with pytest.raises(CheckpointError, match=message) as caught:
        shardload.from_pretrained(tmp_path)
    assert "model.layers.1.mlp.up_proj" in str(caught.value)


def test_what_could_be_read_in_two_ways_is_refused(tmp_path):
    codes, scale = torch.ones(2, 20, dtype=torch.int8), torch.ones(2, 2)
    two = compressed(INT8 | groups_of(10), INT8 | groups_of(16))
    with pytest.raises(CheckpointError, match="fits several"):
        one_weight(tmp_path, two, weight=codes, weight_scale=scale)
    with pytest.raises(CheckpointError, match="may or may not be applied"):
        one_weight(tmp_path, two, weight=codes.float(), weight_scale=scale)
