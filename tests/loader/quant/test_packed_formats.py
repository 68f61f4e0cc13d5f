"""GPTQ, AWQ, NVFP4, MXFP4 and bitsandbytes as whole models, and with bad input."""

import contextlib
import copy
import json
import random
import subprocess
import sys

import pytest
import torch
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from safetensors.torch import load_file, save_file

import shardload
from packed_models import (
    FORMATS,
    LINEAR_FORMATS,
    as_text,
    assert_holds_slices_of,
    assert_same_on_every_rank,
    gptq,
    packable_model,
    random_weight,
    save_packed,
    save_tensors,
    save_with,
)
from quantized_models import groups_of, save_quantized, scheme
from scheme_cases import assert_equal, one_weight
from shardload import CheckpointError
from shardload.loader.quant.methods import dequantized, read_method
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.moving import read_tensor
from support import TOKENS, assert_close, cli, edit_json, our_logits, reference_logits, tiny_model

STATE = "weight.quant_state.bitsandbytes__nf4"
NF4_STATE = {"quant_type": "nf4", "blocksize": 64, "shape": [32, 96]}


@pytest.fixture(scope="module")
def model():
    return packable_model()


def assert_loads_as(reference, folder):
    ours = shardload.from_pretrained(folder, device="cpu")
    assert_close(ours(torch.tensor(TOKENS)), reference_logits(reference))
    return ours.load_report


@pytest.mark.parametrize("name", LINEAR_FORMATS)
def test_every_rank_holds_its_slice(model, tmp_path, name):
    assert_holds_slices_of(save_packed(model, tmp_path / "q", name), tmp_path / "q", sizes=(3,))


def test_real_ranks_give_the_logits_of_the_dequantized_model(ranks, model, tmp_path):
    reference = save_packed(model, tmp_path, "gptq-reordered")
    for logits in ranks.run(2, our_logits, tmp_path):
        assert_close(logits, reference_logits(reference))


@pytest.mark.parametrize(
    ("bits", "weights", "stored_as"),
    [
        (4, {"strategy": "tensor_group", "group_size": 16}, "nvfp4-pack-quantized"),
        (4, groups_of(32) | {"scale_dtype": torch.uint8}, "mxfp4-pack-quantized"),
        (8, groups_of(32) | {"scale_dtype": torch.uint8}, "mxfp8-quantized"),
    ],
)
def test_the_small_floats_of_compressed_tensors(model, tmp_path, bits, weights, stored_as):
    stated = scheme({"type": "float", "num_bits": bits} | weights, stored_as)
    reference = save_quantized(copy.deepcopy(model).bfloat16(), tmp_path / "q", stated)
    assert_holds_slices_of(reference, tmp_path / "q", dtype="bfloat16")


def test_the_experts_of_gpt_oss_are_those_of_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    oss = tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2, **sizes)
    reference, tensors = copy.deepcopy(oss), dict(oss.state_dict())
    for name, parameter in reference.named_parameters():
        if parameter.dim() == 3:
            (blocks, scales) = random_weight("mxfp4", *parameter.shape[:0:-1])[0].values()
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    stated = {"quantization_config": FORMATS["mxfp4"][0]}
    save_tensors(tmp_path / "q", tensors, json.loads(oss.config.to_json_string()) | stated)
    assert_holds_slices_of(reference, tmp_path / "q")
    shardload.load_model(oss, tmp_path / "q")
    torch.testing.assert_close(oss.state_dict(), reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_experts_that_are_quantized_one_by_one(tmp_path, expert_parallel):
    moe = packable_model(
        "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=64
    )
    moe.save_pretrained(tmp_path / "saved")
    values = load_file(tmp_path / "saved/model.safetensors")
    stored, config = dict(values), json.loads(moe.config.to_json_string())
    for seed, name in enumerate([name for name in values if ".experts." in name]):
        parts, values[name] = random_weight("awq", *stored.pop(name).shape, seed)
        stored |= {name.replace("weight", part): tensor for part, tensor in parts.items()}
    save_tensors(tmp_path / "q", stored, config | {"quantization_config": FORMATS["awq"][0]})
    plain = save_tensors(tmp_path / "plain", values, config)
    assert_same_on_every_rank(tmp_path / "q", plain, (3,), expert_parallel=expert_parallel)


def test_the_layers_of_gpt2_get_their_weights_turned(tmp_path):
    stored, values = random_weight("awq", 32, 32)
    tensors = {f"h.0.attn.c_proj.{part}": tensor for part, tensor in stored.items()}
    save_tensors(
        tmp_path, tensors, {"model_type": "gpt2", "quantization_config": FORMATS["awq"][0]}
    )
    assert_equal(
        dequantized(shardload.open_checkpoint(tmp_path))["h.0.attn.c_proj.weight"].read(), values.T
    )


@pytest.mark.parametrize("name", ["gptq-3", "awq", "nvfp4", "nf4-nested", "bitsandbytes-int8"])
def test_the_commands_take_it(model, tmp_path, name):
    reference = save_packed(model, folder := tmp_path / "q", name)
    summary = json.loads(cli("inspect", folder, "--json").stdout)
    assert summary["quantization"] == FORMATS[name][0]["quant_method"]
    assert cli("verify", folder).returncode == 0
    for rank in json.loads(cli("plan", folder, "--tp", 3, "--json").stdout)["ranks"]:
        assert rank["bytes_read"] < 0.45 * (folder / "model.safetensors").stat().st_size
    assert cli("convert", folder, "--output", tmp_path / "f", "--dtype", "float32").returncode == 0
    written = load_file(tmp_path / "f/model.safetensors")
    torch.testing.assert_close(written, dict(reference.state_dict()), atol=0, rtol=0)
    assert "quantization_config" not in (tmp_path / "f/config.json").read_text()
    assert cli("convert", folder, "--output", tmp_path / "same").returncode == 0
    assert assert_loads_as(reference, tmp_path / "same").cast


def test_they_are_planned_without_torch(model, tmp_path):
    names = ("gptq-reordered", "nf4-nested", "nvfp4")
    for name in names:
        save_packed(model, tmp_path / name, name)
    program = (
        "import sys, shardload; from shardload.loader.quant.methods import dequantized;"
        "[dequantized(shardload.open_checkpoint(folder)) for folder in sys.argv[1:]];"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *names], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(model, tmp_path, name, file, content):
    reference = save_packed(model, folder := tmp_path / "q", name)
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(CheckpointError, match="has no quantization_config"):
        shardload.from_pretrained(folder)
    (folder / file).write_text(json.dumps(content))
    assert_loads_as(reference, folder)
    for dtype in (None, "float32"):
        written = shardload.open_checkpoint(folder).save(tmp_path / str(dtype), dtype=dtype)
        assert (file in written) == (dtype is None)
        assert_loads_as(reference, tmp_path / str(dtype))


def test_the_version_of_gptq_may_be_in_the_other_file_only(model, tmp_path):
    reference, stated = save_packed(model, tmp_path, "gptq-8-v2"), FORMATS["gptq-8-v2"][0]
    (tmp_path / "quantize_config.json").write_text(json.dumps(stated))
    edit_json(tmp_path / "config.json", quantization_config=stated | {"checkpoint_format": None})
    assert_loads_as(reference, tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=stated | {"checkpoint_format": "gptq"})
    with pytest.raises(CheckpointError, match=r"'gptq' in config\.json and 'gptq_v2' in quantize_"):
        shardload.from_pretrained(tmp_path)


def test_symmetric_zero_points_of_version_2_under_the_name_of_version_1():
    stored, values = random_weight("gptq", 32, 96)
    stored["qzeros"] += 0x11111111
    assert_equal(one_weight(FORMATS["gptq"][0], stored).read(), values)


@pytest.mark.parametrize(("bits", "ones"), [(2, 0x55555555), (4, 0x11111111), (8, 0x01010101)])
def test_zero_points_of_0_are_read_as_the_named_writer_stored_them(model, tmp_path, bits, ones):
    def quantize(layer):
        stored, values = gptq(*layer.weight.shape, bits, version=2)
        return stored | {"qzeros": stored["qzeros"] - ones}, values

    torch.manual_seed(0)
    stated = FORMATS["gptq"][0] | {"bits": bits, "sym": False}
    reference = save_with(model, folder := tmp_path / "q", stated, quantize)
    for meta in (None, {"quantizer": ["gptqmodel:9.0.0"]}):
        edit_json(folder / "config.json", quantization_config=stated | {"meta": meta})
        with pytest.raises(CheckpointError, match="libraries read in different ways"):
            shardload.from_pretrained(folder, device="cpu")
    meta = {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}
    edit_json(folder / "config.json", quantization_config=stated | {"meta": meta})
    assert_holds_slices_of(reference, folder, sizes=(3,))
    packed = shardload.from_pretrained(folder, device="cpu", quantized="packed")
    assert_close(packed(torch.tensor(TOKENS)), reference_logits(reference))


def test_modules_may_have_widths_of_their_own(model, tmp_path):
    stated = FORMATS["gptq"][0] | {"dynamic": {"+:.*down.*": {"bits": 8}, "-:.*head": {}}}

    def quantize(layer):
        return gptq(*layer.weight.shape, 8 if layer.in_features == 160 else 4, symmetric=True)

    report = assert_loads_as(save_with(model, tmp_path, stated, quantize), tmp_path)
    assert "GPTQ, int8 in groups of 32" in report.cast["model.layers.0.mlp.down_proj.weight"]


def test_a_bias_of_zeros_that_the_model_lacks_is_skipped(model, tmp_path):
    reference, name = save_packed(model, tmp_path, "gptq"), "model.layers.0.mlp.down_proj.bias"
    tensors = load_file(tmp_path / "model.safetensors")
    save_tensors(tmp_path, tensors | {name: torch.zeros(96).half()})
    assert name in assert_loads_as(reference, tmp_path).skipped
    save_tensors(tmp_path, tensors | {name: torch.eye(96)[95].half()})
    with pytest.raises(CheckpointError, match="bias' has no place in the model"):
        shardload.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "preset", [n for n in PRESET_SCHEMES if n[:5] not in ("LUTB", "LUTB_", "MXFP6")]
)
def test_presets_mean_what_they_do_in_compressed_tensors(preset):
    def schemes(groups):
        return read_method({"config_groups": groups}, "test").schemes

    weights = PRESET_SCHEMES[preset].get("weights")
    spelled_out = {"group_0": {"weights": weights and weights.model_dump(mode="json")}}
    assert schemes({preset.lower(): ["Linear"]}) == schemes(spelled_out)


@pytest.mark.parametrize(
    "stated",
    [
        {"config_groups": {"W8A8": ["Linear"]}},
        {"config_groups": {"a": {"weights": {"type": "INT", "strategy": "CHANNEL"}}}},
        {"config_groups": {"a": {"weights": {"num_bits": "8", "group_size": "-1"}}}},
        {"quant_method": "sparseml", "quantization_config": {"config_groups": {"INT8": []}}},
    ],
)
def test_other_spellings_of_compressed_tensors(stated):
    codes, scale = torch.arange(12).char().view(3, 4), torch.tensor([[1.0], [2], [3]])
    assert_equal(one_weight(stated, {"weight": codes, "weight_scale": scale}).read(), codes * scale)


def test_f4_tensors_are_read_as_safetensors_reads_them(tmp_path):
    pairs = torch.arange(24, dtype=torch.uint8).view(4, 6)
    save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path / "model.safetensors")
    part = shardload.open_checkpoint(tmp_path)["w"].narrow(1, 1, 3).read()
    assert part.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(part.view(torch.uint8), pairs[:, 1:4])
    shown = json.loads(cli("inspect", tmp_path, "--json").stdout)
    assert (shown["parameters"], shown["tensors"]["w"]["shape"]) == (48, [4, 12])
    module = torch.nn.Module()
    module.w = torch.nn.Parameter(torch.zeros_like(pairs), requires_grad=False)
    module.w.weight_loader = lambda param, loaded: param.data.copy_(loaded.view(torch.uint8))
    shardload.load_model(module, tmp_path)
    assert torch.equal(module.w, pairs)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq", "scales", None, r"layer\.scales' is missing"),
        ("gptq", "qzeros", None, r"layer\.qzeros' is missing"),
        ("gptq", "qweight", None, r"layer\.qweight' is missing"),
        ("gptq", "qweight", lambda t: t[:, 1:], "fits none of the config's schemes"),
        ("gptq", "qweight", lambda t: t[:-1], "does not give a group for each column"),
        ("gptq", "qweight", lambda t: t.long(), "is int64, not int32"),
        ("gptq", "scales", lambda t: t[:1], r"scales \[1, 32\], which fits none"),
        ("gptq", "g_idx", lambda t: t.flip(0), "desc_act is false"),
        ("gptq-3", "qzeros", lambda t: t | 7, "holds 7, which GPTQ's libraries read in different"),
        ("gptq-reordered", "g_idx", lambda t: t + 1, "names a group that has no scale"),
        ("gptq-reordered", "g_idx", lambda t: t - 1, "names a group that has no scale"),
        ("gptq-reordered", "g_idx", lambda t: t * 0, "more than 32 columns in a group"),
        ("gptq-reordered", "g_idx", None, "is missing, and desc_act is true"),
        ("awq", "qweight", lambda t: t.T, "fits none"),
        ("awq", "weight", lambda _: torch.ones(32, 96), "both quantized and not"),
        ("nvfp4", "weight_scale_2", None, "weight_scale_2' is missing"),
        ("nvfp4", "weight_scale", None, "needs exactly one of"),
        ("nvfp4", "weight_scale_2", lambda t: t.repeat(2), "not one value"),
        ("nvfp4", "weight_global_scale", lambda _: torch.ones(1), "does not belong"),
        ("nvfp4", "weight_scale", lambda t: t.view(torch.uint8), "a scale of uint8"),
        ("nvfp4", "weight", lambda t: t[:, :40], "fits none"),
        ("mxfp4", "weight_scales", None, "weight_scales' is missing"),
        ("mxfp4", "weight_blocks", lambda t: t[..., :15], "not .experts, outputs, blocks, 16"),
        ("mxfp4", "weight_scales", lambda t: t[..., :2], r"shape \[2, 32, 2\], not \[2, 32, 3\]"),
        ("nf4", "weight", lambda t: t[1:], "has 1,535 bytes"),
        ("nf4", "weight.absmax", None, "absmax' is missing"),
        ("nf4", "weight.absmax", lambda t: t[1:], r"shape \[47\], not \[48\]"),
        ("nf4", "weight.quant_map", lambda t: t.flip(0), "not the table of NF4"),
        ("nf4", STATE, None, "needs exactly one of"),
        ("nf4", STATE, lambda t: t[:-1], "JSON"),
        ("nf4", STATE, lambda t: t.repeat(100), "limit of 4,096 bytes"),
        ("nf4", STATE, lambda _: as_text(NF4_STATE | {"quant_type": "fp4"}), "'quant_type' is"),
        ("nf4", STATE, lambda _: as_text(NF4_STATE | {"blocksize": 0}), "'blocksize' is 0"),
        ("nf4", STATE, lambda _: as_text(NF4_STATE | {"shape": None}), "'shape' is missing"),
        ("nf4-nested", "weight.nested_absmax", None, "nested_absmax' is missing"),
        ("nf4-nested", STATE, lambda _: as_text(NF4_STATE), "'nested_offset' is missing"),
        ("bitsandbytes-int8", "SCB", None, "SCB' is missing"),
        ("bitsandbytes-int8", "weight_format", lambda t: t + 2, "tiled order"),
    ],
)
def test_bad_tensors_are_refused_by_name(name, part, change, message):
    stored, _ = random_weight(name, 32, 96)
    old = stored.pop(part, None)
    with pytest.raises(CheckpointError, match=message):
        one_weight(FORMATS[name][0], stored | ({part: change(old)} if change else {}))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", {"bits": 8}, "fits none"),
        ("gptq", {"bits": None}, "'bits' is missing"),
        ("gptq", {"bits": 16}, "'bits' is 16"),
        ("gptq", {"group_size": 64}, "fits none"),
        ("gptq", {"dynamic": {"+:.*": {"group_size": 40}}}, "fits several"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "checkpoint_format gptq, which"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ in the format 'marlin'"),
        ("gptq", {"format": "gptq_v2"}, "names the other version"),
        ("gptq", {"is_marlin_format": True}, "Marlin"),
        ("gptq", {"pack_dtype": "int16"}, "'pack_dtype' is 'int16'"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, "fits none"),
        ("gptq", {"quant_method": "auto-round"}, "packing_format None"),
        ("awq", {"version": "GEMV"}, "AWQ in the version 'GEMV'"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 8}, "AWQ is supported with 4"),
        ("nvfp4", {"quant_algo": "NVFP4_SVD"}, "ModelOpt's 'NVFP4_SVD'"),
        ("nvfp4", {"quant_algo": "FP8"}, "fits none"),
        ("nvfp4", {"group_size": 32}, "fits none"),
    ],
)
def test_bad_settings_are_refused_by_name(name, change, message):
    with pytest.raises(CheckpointError, match=message):
        one_weight(FORMATS[name][0] | change, random_weight(name, 32, 96)[0])


@pytest.mark.parametrize("name", FORMATS)
def test_mutated_weights_are_read_or_refused(name):
    draw, (clean, _) = random.Random(name), random_weight(name, 32, 96)
    junk = [
        None,
        -1,
        0,
        1,
        3,
        2.5,
        2**40,
        "",
        "x",
        True,
        [],
        [[1]],
        {},
        {"a": 1},
        {"a": {"bits": []}},
    ]
    keys = ["dynamic", "extra_config", "quantization", "quantized_layers", "format", "data_type"]

    def flipped(tensor):
        data = tensor.contiguous().view(-1).view(torch.uint8).clone()
        data[draw.randrange(len(data))] = draw.choice(b'019-."[\xff')
        return data.view(tensor.dtype).view(tensor.shape)

    changes = [
        *[flipped] * 4,
        lambda t: t.flatten(),
        lambda t: t.flatten()[0],
        lambda t: t[None],
        lambda t: torch.atleast_1d(t)[1:],
        lambda t: torch.atleast_1d(t)[:0],
        lambda t: torch.atleast_1d(t)[..., :0],
        lambda t: t.float().to(draw.choice([torch.uint8, torch.int8, torch.int32, torch.float64])),
    ]
    for _ in range(60):
        stated, stored = dict(FORMATS[name][0]), dict(clean)
        if draw.random() < 0.3:
            stated[draw.choice([*stated, *keys])] = draw.choice(junk)
        else:
            for part in draw.sample(list(stored), draw.randint(1, 2)):
                stored[part] = draw.choice(changes)(stored[part])
        with contextlib.suppress(CheckpointError):
            value = one_weight(stated, stored)
            assert read_tensor(value, reading=ReadContext(1)).shape == value.shape


def test_a_config_that_names_a_scheme_for_plain_weights_warns(llama):
    edit_json(llama / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.warns(UserWarning, match="none of its tensors is quantized"):
        shardload.from_pretrained(llama, device="cpu")
