"""Other names for the schemes, their packings and their scales. Plain torch gives the values."""

import copy
import json

import pytest
import torch

import shardload
from packed_models import (
    E2M1,
    FORMATS,
    assert_holds_slices_of,
    nibbles,
    packable_model,
    random_weight,
    save_tensors,
    save_with,
)
from quantized_models import to_fp8
from shardload import CheckpointError
from shardload.loader.quant.methods import dequantized
from support import assert_close, cli, tiny_model

E8M0 = torch.float8_e8m0fnu
BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


def fp8(scale_name, block=(32, 32), stored_as=lambda scale: scale, scale_dtype=torch.float32):
    def quantize(rows, columns):
        codes, scale, values = to_fp8(torch.randn(rows, columns), block, scale_dtype)
        return {"weight": codes, scale_name: stored_as(scale)}, values

    return quantize


def exponents(scale_name, block=(1, 32)):
    return fp8(scale_name, block, lambda scale: scale.view(torch.uint8), E8M0)


def fp4(scale_name, codes_as=torch.uint8, scale_as=torch.uint8):
    def quantize(rows, columns):
        codes, powers = (
            torch.randint(16, (rows, columns)),
            torch.randint(-8, 0, (rows, columns // 32)),
        )
        stored = {"weight": nibbles(codes[:, ::2], codes[:, 1::2]).view(codes_as)}
        values = E2M1[codes] * 2.0 ** powers.repeat_interleave(32, 1)
        return stored | {scale_name: (powers + 127).byte().view(scale_as)}, values

    return quantize


def respelled(name, spell=str):
    def quantize(rows, columns):
        stored, values = random_weight(name, rows, columns)
        return {spell(part): tensor for part, tensor in stored.items()}, values

    return quantize


def as_gptqmodel(part):
    return part.partition(".bitsandbytes__")[0].replace(".", "_").replace("SCB", "weight_scb")


NVFP4_EXPERTS = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"e": {"quant_algo": "NVFP4"}},
}
BITSANDBYTES = {"method": "bitsandbytes", "format": "nf4", "bits": 4, "block_size": 64}
EARLY = {"quant_method": "intel/auto-round", "bits": 4, "group_size": 32}
SPELLINGS = {
    "DeepSeek's scale": (BLOCKS, fp8("scale", scale_dtype=E8M0)),
    "Mistral's scale": ({"quant_method": "fp8"}, fp8("qscale_weight", (99, 99), torch.squeeze)),
    "blocks with bytes for scales": (BLOCKS, exponents("weight_scale_inv", (32, 32))),
    "FP4 as int8": (BLOCKS, fp4("scale", torch.int8, E8M0)),
    "FP4 as uint8": (BLOCKS | {"store_dtype": "mxfp4"}, fp4("weight_scale")),
    "FP4 as itself": (BLOCKS, fp4("scale", torch.float4_e2m1fn_x2, E8M0)),
    "NVFP4 among FP8": (BLOCKS | NVFP4_EXPERTS, respelled("nvfp4")),
    "NVFP4 among MXFP8": (modelopt("MXFP8", moe_quant_algo="NVFP4"), respelled("nvfp4")),
    "mxfp8": ({"quant_method": "mxfp8"}, exponents("weight_scale_inv")),
    "ModelOpt's MXFP8": (modelopt("MXFP8"), exponents("weight_scale")),
    "ModelOpt's MXFP4": (modelopt("W4A8_MXFP4_FP8"), fp4("weight_scale")),
    "ModelOpt's blocks": (
        modelopt("FP8_PB_WO", group_size=32),
        fp8("weight_scale", stored_as=lambda scale: scale[:, None, :, None]),
    ),
    "modelopt_fp8": (
        modelopt("FP8") | {"quant_method": "modelopt_fp8"},
        fp8("weight_scale", (99, 99), torch.squeeze),
    ),
    "gptq_marlin": (FORMATS["gptq"][0] | {"quant_method": "gptq_marlin"}, respelled("gptq")),
    "early auto-round": (EARLY | {"backend": "auto_round:gptq:exllamav2"}, respelled("gptq")),
    "auto-round's awq": (EARLY | {"packing_format": "auto_round:awq"}, respelled("awq")),
    "GPTQModel's NF4": (BITSANDBYTES, respelled("nf4-nested", as_gptqmodel)),
    "GPTQModel's int8": (BITSANDBYTES, respelled("bitsandbytes-int8", as_gptqmodel)),
}


def in_floats(folder, stated, tensors):
    save_tensors(folder, tensors, {"quantization_config": stated})
    return dequantized(shardload.open_checkpoint(folder))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gives_the_values_of_its_scheme(tmp_path, name):
    torch.manual_seed(0)
    stated, quantize = SPELLINGS[name]
    stored, values = quantize(64, 96)
    floats = in_floats(tmp_path, stated, {f"layer.{part}": t for part, t in stored.items()})
    assert list(floats) == ["layer.weight"]
    assert_close(floats["layer.weight"].read(), values)
    assert_close(floats["layer.weight"].crop((5, 33), (40, 50)).read(), values[5:45, 33:83])
    assert cli("verify", tmp_path).returncode == 0


def turned_stack(quantize, scale_as=lambda scale: scale.mT, columns=64):
    """Three experts as [inputs, outputs], under the names that ModelOpt gives a stack's parts."""
    stored, values = zip(*(quantize(96, columns) for _ in range(3)), strict=True)
    parts = {part: torch.stack([each[part] for each in stored]) for part in stored[0]}
    parts |= {"weight": parts["weight"].mT, "weight_scale": scale_as(parts["weight_scale"])}
    names = {part: "up_proj" if part == "weight" else f"up_proj_{part}" for part in parts}
    return {f"experts.{names[part]}": t for part, t in parts.items()}, torch.stack(values).mT


PER_CHANNEL = modelopt("FP8_PER_CHANNEL_PER_TOKEN"), fp8("weight_scale", (1, 99))


@pytest.mark.parametrize(
    ("stated", "quantize", "scale_as"),
    [
        (FORMATS["nvfp4"][0], FORMATS["nvfp4"][1], lambda scale: scale.mT),
        (modelopt("FP8"), fp8("weight_scale", (99, 99)), torch.squeeze),
        (*PER_CHANNEL, torch.squeeze),
        *(
            ({"quant_method": "fbgemm_fp8"}, PER_CHANNEL[1], f)
            for f in (torch.clone, lambda s: s.mT)
        ),
    ],
)
def test_a_stack_whose_rows_are_the_inputs(tmp_path, stated, quantize, scale_as):
    stored, values = turned_stack(quantize, scale_as)
    floats = in_floats(tmp_path, stated, stored)
    assert list(floats) == ["experts.up_proj"]
    assert_close(floats["experts.up_proj"].read(), values)
    assert_close(
        floats["experts.up_proj"].crop((1, 7, 9), (2, 30, 41)).read(), values[1:, 7:37, 9:50]
    )


def test_a_square_stack_whose_channels_could_be_either_is_refused(tmp_path):
    stored, _ = turned_stack(PER_CHANNEL[1], torch.squeeze, columns=96)
    with pytest.raises(CheckpointError, match="to its rows or to its columns"):
        in_floats(tmp_path, PER_CHANNEL[0], stored)


def test_a_scale_beside_floats_is_no_quantization(tmp_path):
    stored = {"norm.weight": torch.ones(4, 4), "norm.scale": torch.ones(1, 1)}
    assert in_floats(tmp_path, BLOCKS, stored).keys() == stored.keys()


class Divided(torch.nn.Module):
    def __init__(self, act, scales):
        super().__init__()
        self.act, self.scales = act, scales

    def forward(self, hidden):
        return self.act(hidden) / self.scales


@pytest.mark.parametrize(
    ("kind", "act", "layer", "sizes"),
    [
        ("starcoder2", "act", "c_proj", {"intermediate_size": 128}),
        ("bloom", "gelu_impl", "dense_4h_to_h", {}),
    ],
)
def test_awq_divides_an_activation_s_output(tmp_path, kind, act, layer, sizes):
    import peft

    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
    model = tiny_model(kind, hidden_size=32, num_hidden_layers=1, **heads, **sizes)
    path, mlp = next(each for each in model.named_modules() if each[0].endswith(".mlp"))
    stored, getattr(mlp, layer).weight.data = random_weight("awq", 32, 128)
    tensors = {n: t for n, t in model.state_dict().items() if n != f"{path}.{layer}.weight"}
    tensors |= {f"{path}.{layer}.{part}": tensor for part, tensor in stored.items()}
    tensors[f"{path}.{act}.scales"] = scales = torch.linspace(0.5, 2, 128).half()
    config = json.loads(model.config.to_json_string()) | {"quantization_config": FORMATS["awq"][0]}
    folder, tokens = save_tensors(tmp_path / "q", tensors, config), torch.tensor([[3, 1, 4, 1]])
    setattr(mlp, act, Divided(getattr(mlp, act), scales))
    lora = peft.LoraConfig(r=2, target_modules=[layer], init_lora_weights=False)
    (trained := peft.get_peft_model(copy.deepcopy(model), lora)).save_pretrained(tmp_path / "lora")
    for reference, adapters in ((model, []), (trained, [tmp_path / "lora"])):
        for mode in ("dequantize", "packed"):
            ours = shardload.from_pretrained(
                folder, device="cpu", adapters=adapters, quantized=mode
            )
            with torch.no_grad():
                assert_close(ours(tokens).logits, reference(tokens).logits)

    ours = shardload.from_pretrained(folder, device="cpu")
    update = {name: tensor for name, tensor in tensors.items() if f"{path}.{layer}." in name}
    with pytest.raises(CheckpointError, match="give those scales too"):
        shardload.reload(ours, update, partial=True)
    shardload.reload(ours, update | {f"{path}.{act}.scales": 2 * scales}, partial=True)
    weight = f"{path}.{layer}.weight"
    assert_close(ours.get_parameter(weight), model.get_parameter(weight) / (2 * scales))

    save_tensors(folder, tensors | {f"{path}.{act}.scales": scales[:32]})
    with pytest.raises(CheckpointError, match="scales' has no place"):
        shardload.from_pretrained(folder, device="cpu")


def test_modelopt_multiplies_a_layer_s_inputs(tmp_path):
    def quantize(layer):
        stored, values = random_weight("nvfp4", *layer.weight.shape)
        scales = torch.linspace(0.5, 2, layer.in_features)
        return stored | {"pre_quant_scale": scales}, values * scales

    stated = modelopt("NVFP4_AWQ", pre_quant_scale=True, has_zero_point=False)
    reference = save_with(packable_model(), tmp_path / "q", stated, quantize)
    assert_holds_slices_of(reference, tmp_path / "q", sizes=(3,))
