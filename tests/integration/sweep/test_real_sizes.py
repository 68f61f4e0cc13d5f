"""What a rank of TP 8 holds of large models, from sparse files that have only their headers."""

import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from support import cli

_GEMMA_27B = {"vocab_size": 262208, "hidden_size": 5376, "intermediate_size": 21504}
_GEMMA_27B |= {"num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16}
# The other three are transformers' default configs. The billions of parameters confirm that.
MODELS = {
    "Gemma 3 27B": ("gemma3_text", _GEMMA_27B | {"head_dim": 128}, 27),
    "gpt-oss-120b": ("gpt_oss", {}, 117),
    "DeepSeek-V3": ("deepseek_v3", {}, 671),
    "Qwen3-Next": ("qwen3_next", {}, 80),
}


_LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
_LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "U8": 1, "F8_E4M3": 1}


def as_awq(name, shape):
    if name.endswith("_proj.weight"):
        layer, (rows, columns) = name.removesuffix("weight"), shape
        return {
            f"{layer}qweight": ("I32", [columns, rows // 8]),
            f"{layer}qzeros": ("I32", [columns // 128, rows // 8]),
            f"{layer}scales": ("F16", [columns // 128, rows]),
        }


def as_fp8(name, shape):
    if "_proj" in name and len(shape) == 2:
        grid = [-(-size // 128) for size in shape]
        return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", grid)}


def as_mxfp4(name, shape):
    if len(shape) == 3:
        grid = [shape[0], shape[2], shape[1] // 32]
        return {f"{name}_blocks": ("U8", [*grid, 16]), f"{name}_scales": ("U8", grid)}


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_MXFP4 = {"quant_method": "mxfp4"}
QUANTIZED = {
    "Llama 3 70B, AWQ": ("llama", _LLAMA_70B | {"quantization_config": _AWQ}, as_awq),
    "DeepSeek-V3, FP8": ("deepseek_v3", {"quantization_config": _FP8}, as_fp8),
    "gpt-oss-120b, MXFP4": (
        "gpt_oss",
        {"quantization_config": _MXFP4},
        as_mxfp4,
    ),
}


def write_headers(folder, config, stored_as=lambda name, shape: None):
    """With the names that transformers saves, such as one for each expert. Returns the bytes."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    header, end = {}, 0
    for name, tensor in revert_weight_conversion(model, tensors).items():
        whole = list(tensor.shape)
        for part, (dtype, shape) in (stored_as(name, whole) or {name: ("BF16", whole)}).items():
            offsets = [end, end := end + _BYTES[dtype] * math.prod(shape)]
            header[part] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    config.save_pretrained(folder)
    return end


@pytest.mark.parametrize("name", MODELS)
def test_a_rank_of_eight_holds_little_more_than_an_eighth(name, tmp_path):
    model_type, settings, billions = MODELS[name]
    total = write_headers(tmp_path, AutoConfig.for_model(model_type, **settings))
    result = cli("plan", tmp_path, "--tp", 8, "--dtype", "bfloat16", "--json")
    (tmp_path / "model.safetensors").unlink()  # A backup tool would not know that it is empty.
    assert result.returncode == 0, result.stderr
    assert round(total / 2e9) == billions
    fullest = max(json.loads(result.stdout)["ranks"], key=lambda rank: rank["bytes_held"])
    eighths = 8 * fullest["bytes_held"] / total
    print(f"{name}: {eighths:.3f} eighths, {fullest['bytes_by_split']}")
    assert 1 <= eighths <= 1.2


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_packed_rank_holds_little_more_than_its_share_of_the_files(name, tmp_path):
    model_type, settings, stored_as = QUANTIZED[name]
    total = write_headers(tmp_path, AutoConfig.for_model(model_type, **settings), stored_as)
    result = cli("plan", tmp_path, "--tp", 8, "--rank", 1, "--dtype", "bfloat16", "--json")
    (tmp_path / "model.safetensors").unlink()
    assert result.returncode == 0, result.stderr
    eighths = 8 * json.loads(result.stdout)["ranks"][0]["bytes_packed"] / total
    print(f"{name}: {eighths:.3f} eighths of the files")
    assert 1 <= eighths <= 1.15
