"""Files from auto-round, bitsandbytes and ModelOpt, against what each library makes of them."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

import shardload
from packed_models import assert_holds_slices_of, packable_model, save_with
from support import edit_json

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(scope="module")
def model():
    return packable_model()


@pytest.fixture(autouse=True)
def without_compiling():
    """auto-round and bitsandbytes would spend minutes on it."""
    with torch.compiler.set_stance("force_eager"):
        yield


def gptq_layer(version, bits, inputs, outputs, has_groups):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    kind = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear
    layer = kind(bits, 32, inputs, outputs, False, g_idx=has_groups)
    layer.device = "cpu"
    return layer


def gptq_values(stored, version, bits):
    """32 outputs at a time: with `g_idx`, the library computes no more outputs than inputs."""
    inputs, parts = len(stored["qweight"]) * 32 // bits, []
    steps = {"qweight": 32, "qzeros": bits, "scales": 32}
    for index in range(stored["qweight"].shape[1] // 32):
        layer = gptq_layer(version, bits, inputs, 32, "g_idx" in stored)
        own = {name: stored[name].split(step, 1)[index] for name, step in steps.items()}
        layer.load_state_dict(stored | own, strict=False)
        layer.scales = layer.scales.float()  # So that its products are not rounded.
        parts.append(layer(torch.eye(inputs)).T)
    return torch.cat(parts)


def awq_values(stored):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    return dequantize_gemm(stored["qweight"], stored["qzeros"], stored["scales"].float(), 4, 32).T


def modules_of(folder, reference):
    """Each projection of `reference`, with its tensors in the folder."""
    tensors = load_file(folder / "model.safetensors")
    reference.load_state_dict({n: t for n, t in tensors.items() if "_proj.weight" not in n}, False)
    for path, layer in reference.named_modules():
        if path.endswith("_proj"):
            own = (name for name in tensors if name.startswith(f"{path}."))
            yield layer, {name.removeprefix(f"{path}."): tensors[name] for name in own}


@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 8])
def test_gptq(model, tmp_path, bits, version, reordered):
    torch.manual_seed(bits)

    def quantize(layer):
        packed = gptq_layer(version, bits, layer.in_features, layer.out_features, True)
        bare = copy.deepcopy(layer)
        grid, bare.bias = (layer.out_features, layer.in_features // 32), None
        zeros = torch.randint(1, 1 << bits, grid).float()
        packed.pack(bare, (1 + torch.rand(grid)) / 2**bits, zeros, device="cpu")
        if reordered:
            packed.g_idx = packed.g_idx[torch.randperm(layer.in_features)]
        return packed.state_dict(), gptq_values(packed.state_dict(), version, bits)

    stated = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": reordered}
    stated |= {"sym": False, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    assert_holds_slices_of(save_with(model, tmp_path / "q", stated, quantize), tmp_path / "q")


def by_auto_round(model, tmp_path, export, **settings):
    from auto_round import AutoRound
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    model.save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    settings |= {"iters": 0, "disable_opt_rtn": True}
    rounder = AutoRound(str(tmp_path / "source"), device_map="cpu", **settings)
    rounder.quantize_and_save(str(tmp_path / "out"), format=export)
    (folder,) = {path.parent for path in (tmp_path / "out").rglob("config.json")}
    return folder


@pytest.mark.parametrize(
    ("export", "symmetric", "version"),
    [
        ("auto_gptq", True, 1),
        ("auto_awq", False, None),
        ("auto_round", True, 1),
        ("auto_round:gptqmodel", False, 2),
    ],
)
def test_what_auto_round_exports(model, tmp_path, export, symmetric, version):
    folder = by_auto_round(model, tmp_path, export, bits=4, group_size=32, sym=symmetric)
    reference = copy.deepcopy(model)
    for layer, stored in modules_of(folder, reference):
        layer.weight.data = gptq_values(stored, version, 4) if version else awq_values(stored)
    assert_holds_slices_of(reference, folder, dtype="float32")


@pytest.mark.parametrize(
    ("kind", "nested", "storage", "sizes"),
    [
        ("nf4", False, torch.uint8, {}),
        ("nf4", True, torch.uint8, {}),
        ("nf4", True, torch.bfloat16, {"hidden_size": 128, "intermediate_size": 320}),
        ("fp4", False, torch.uint8, {"intermediate_size": 41}),
        ("fp4", True, torch.uint8, {}),
    ],
)
def test_bitsandbytes_4_bits(tmp_path, kind, nested, storage, sizes):
    import bitsandbytes as bnb

    def quantize(layer):
        options = {"compress_statistics": nested, "quant_type": kind, "quant_storage": storage}
        packed = bnb.nn.Linear4bit(layer.in_features, layer.out_features, False, **options)
        packed.load_state_dict({"weight": layer.weight})
        packed = packed.to("cpu")
        values = bnb.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
        return packed.state_dict(), values

    stated = bitsandbytes_config(load_in_4bit=True, bnb_4bit_quant_type=kind)
    reference = save_with(packable_model(**sizes), tmp_path / "q", stated, quantize)
    assert_holds_slices_of(reference, tmp_path / "q")


def test_bitsandbytes_8_bits(model, tmp_path):
    import bitsandbytes as bnb

    def quantize(layer):
        packed = bnb.nn.Linear8bitLt(*layer.weight.shape[::-1], False, has_fp16_weights=False)
        packed.load_state_dict({"weight": layer.weight})
        stored = packed.to("cpu").state_dict()
        return stored, bnb.functional.int8_vectorwise_dequant(stored["weight"], stored["SCB"])

    reference = save_with(model, tmp_path / "q", bitsandbytes_config(load_in_8bit=True), quantize)
    assert_holds_slices_of(reference, tmp_path / "q")


def bitsandbytes_config(**settings):
    from transformers import BitsAndBytesConfig

    return json.loads(BitsAndBytesConfig(**settings).to_json_string(use_diff=False))


@pytest.mark.parametrize("recipe", ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4_DEFAULT"])
def test_what_modelopt_exports(model, tmp_path, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    quantized, reference, folder = copy.deepcopy(model), copy.deepcopy(model), tmp_path / "q"
    quantized.config.architectures = [type(model).__name__]
    mtq.quantize(quantized, getattr(mtq, f"{recipe}_CFG"), lambda m: m(torch.arange(9)[None]))
    export_hf_checkpoint(quantized, torch.float32, folder)
    for layer, stored in modules_of(folder, reference):
        codes, scale = stored["weight"], stored["weight_scale"]
        if recipe == "NVFP4_DEFAULT":
            layer.weight.data = NVFP4QTensor(layer.weight.shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=stored["weight_scale_2"], block_sizes={-1: 16}
            )
        elif recipe == "FP8_DEFAULT":
            layer.weight.data = from_quantized_weight(codes, scale, "fp8", torch.float32)
        else:  # The library cannot read these back, so they are held to the original instead.
            values = codes.float() * scale.view(-1, 1)
            torch.testing.assert_close(values, layer.weight, rtol=1 / 16, atol=1e-4)
            layer.weight.data = values
    assert_holds_slices_of(reference, folder)
    edit_json(folder / "config.json", quantization_config=None)  # hf_quant_config.json is enough.
    assert_holds_slices_of(reference, folder, sizes=(2,))


def assert_rounds(model, folder, error):
    """The loaded matrices are the original's, but for the scheme's own relative error."""
    loaded = copy.deepcopy(model)
    for tensor in loaded.state_dict().values():
        tensor.zero_()
    report = shardload.load_model(loaded, folder)
    assert any("dequantized" in reason for reason in report.cast.values())
    for name, value in model.state_dict().items():
        assert (loaded.state_dict()[name] - value).norm() <= error * value.norm(), name
    return loaded


@pytest.mark.parametrize(
    ("scheme", "export", "error"),
    [
        ("MXFP4", "auto_round", 0.15),
        ("MXFP8", "auto_round", 0.04),
        ("MXFP8", "llm_compressor", 0.04),
        ("FPW8A16", "auto_round", 0.04),
        ("FP8_BLOCK", "fp8", 0.04),
    ],
)
def test_the_floats_that_auto_round_exports(tmp_path, scheme, export, error):
    model = packable_model(hidden_size=128, intermediate_size=256, num_attention_heads=12)
    assert_rounds(model, by_auto_round(model, tmp_path, export, scheme=scheme), error)


def by_modelopt(model, folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    quantized = copy.deepcopy(model)
    quantized.config.architectures = [type(model).__name__]
    mtq.quantize(quantized, getattr(mtq, f"{recipe}_CFG"), lambda m: m(torch.arange(9)[None]))
    export_hf_checkpoint(quantized, torch.float32, folder)
    return folder


@pytest.mark.parametrize(
    ("recipe", "error"),
    [
        ("MXFP8_DEFAULT", 0.04),
        ("MXFP4_DEFAULT", 0.15),
        ("W4A8_MXFP4_FP8", 0.15),
        ("W4A8_NVFP4_FP8", 0.15),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", 0.04),
        ("INT8_WEIGHT_ONLY", 0.01),
        ("INT8_SMOOTHQUANT", 0.08),
    ],
)
def test_modelopt_s_other_algorithms(tmp_path, recipe, error):
    model = packable_model(hidden_size=128, intermediate_size=256, num_attention_heads=12)
    assert_rounds(model, by_modelopt(model, tmp_path, recipe), error)


@pytest.mark.parametrize(
    ("recipe", "error"),
    [("FP8_DEFAULT", 0.04), ("FP8_PER_CHANNEL_PER_TOKEN", 0.04), ("NVFP4_DEFAULT", 0.15)],
)
@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss"])
def test_the_stacks_that_modelopt_exports(tmp_path, kind, recipe, error):
    model = packable_model(kind, num_local_experts=2, num_experts_per_tok=2)
    loaded = assert_rounds(model, folder := by_modelopt(model, tmp_path / "q", recipe), error)
    assert_holds_slices_of(loaded, folder, sizes=(3,))
