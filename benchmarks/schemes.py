"""Quantized checkpoints of random codes. As in published models, only projections are quantized,
except in GGUF."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks import checkpoints
from benchmarks.checkpoints import Config, tensor_shapes

Parts = dict[str, torch.Tensor]
"""By what follows a layer's name."""

_NF4 = (-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0)
_NF4 += (0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1)
_GGUF_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "rope.dimension_count": "head_dim",
    "vocab_size": "vocab_size",
}
_HIGH_BYTES = {"Q4_0": [1], "Q8_0": [1], "Q4_K": [1, 3], "Q5_K": [1, 3], "Q6_K": [209]}
"""Of each float16 scale of a block."""


def _codes(rows: int, columns: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    words = torch.randint(-(2**63), 2**63 - 1, (-(-rows * columns * dtype.itemsize // 8),))
    return words.view(dtype)[: rows * columns].view(rows, columns)


def _scales(*shape: int, around: float = 1 / 400) -> torch.Tensor:
    return (1 + torch.rand(shape)) * around


def _fp8(rows: int, columns: int) -> Parts:
    codes = (_codes(rows, columns, torch.uint8) & 0xF7).view(torch.float8_e4m3fn)  # No NaN.
    scales = _scales(-(-rows // 128), -(-columns // 128), around=1e-4)
    return {"weight": codes, "weight_scale_inv": scales}


def _nvfp4(rows: int, columns: int) -> Parts:
    scales = _scales(rows, columns // 16, around=100).to(torch.float8_e4m3fn)
    codes, overall = _codes(rows, columns // 2, torch.uint8), _scales(around=2e-5)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}


def _mxfp4(rows: int, columns: int) -> Parts:
    exponents = torch.randint(117, 120, (rows, columns // 32), dtype=torch.uint8)
    return {"weight_packed": _codes(rows, columns // 2, torch.uint8), "weight_scale": exponents}


def _awq(rows: int, columns: int) -> Parts:
    codes, zeros = _codes(columns, rows // 8), _codes(columns // 128, rows // 8)
    return {"qweight": codes, "qzeros": zeros, "scales": _scales(columns // 128, rows).half()}


def _gptq(rows: int, columns: int, group: int = 128, reordered: bool = False) -> Parts:
    order = torch.randperm(columns) if reordered else torch.arange(columns)
    return {
        "qweight": _codes(columns // 8, rows),
        "qzeros": torch.full((columns // group, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": _scales(columns // group, rows).half(),
        "g_idx": (order // group).int(),
    }


def _int4(rows: int, columns: int) -> Parts:
    codes, scales = _codes(rows, columns // 8), _scales(rows, -(-columns // 128)).bfloat16()
    shape = torch.tensor([rows, columns])
    return {"weight_packed": codes, "weight_scale": scales, "weight_shape": shape}


def _int8(rows: int, columns: int) -> Parts:
    scales = _scales(rows, 1, around=1e-4).bfloat16()
    return {"weight": _codes(rows, columns, torch.int8), "weight_scale": scales}


def _nf4(rows: int, columns: int) -> Parts:
    """With quantized scales, as QLoRA has it."""
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.03}
    blocks, text = rows * columns // 64, bytearray(json.dumps(state).encode())
    return {
        "weight": _codes(rows * columns // 2, 1, torch.uint8),
        "weight.absmax": _codes(1, blocks, torch.uint8)[0],
        "weight.quant_map": torch.tensor(_NF4),
        "weight.nested_absmax": _scales(-(-blocks // 256)),
        "weight.nested_quant_map": torch.linspace(-1, 1, 256),
        "weight.quant_state.bitsandbytes__nf4": torch.frombuffer(text, dtype=torch.uint8),
    }


def _compressed(layout: str, **weights: object) -> Config:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


class Scheme(NamedTuple):
    stated: Config
    parts: Callable[[int, int], Parts]
    dtype: str = "bfloat16"

    def write(self, folder: Path, config: Config) -> None:
        generator, tensors = torch.Generator().manual_seed(0), {}
        torch.manual_seed(0)
        for name, shape in tensor_shapes(config):
            if checkpoints.is_linear(name):
                layer = name.removesuffix("weight")
                tensors |= {layer + part: values for part, values in self.parts(*shape).items()}
            else:
                values = checkpoints.random_weight(shape, generator)
                tensors[name] = values.to(getattr(torch, self.dtype))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = config | {"quantization_config": self.stated, "dtype": self.dtype}
        (folder / "config.json").write_text(json.dumps(config))


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
SCHEMES = {
    "block FP8": Scheme(checkpoints.FP8["quantization_config"], _fp8),
    "NVFP4": Scheme({"quant_method": "modelopt", "quant_algo": "NVFP4"}, _nvfp4),
    "AWQ": Scheme({"quant_method": "awq", "bits": 4, "group_size": 128}, _awq, "float16"),
    "GPTQ": Scheme(_GPTQ, _gptq, "float16"),
    "GPTQ, reordered in groups of 32": Scheme(
        _GPTQ | {"group_size": 32, "desc_act": True},
        partial(_gptq, group=32, reordered=True),
        "float16",
    ),
    "MXFP4": Scheme(
        _compressed("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32), _mxfp4
    ),
    "int4": Scheme(_compressed("pack-quantized", num_bits=4, group_size=128), _int4),
    "int8": Scheme(_compressed("int-quantized", num_bits=8, strategy="channel"), _int8),
    "NF4": Scheme({"quant_method": "bitsandbytes"}, _nf4),
}


def write_gguf(folder: Path, config: Config, kind: str = "Q4_K") -> None:
    """Some tensors of a K type have 6 bits, as in Q4_K_M. It has no vocabulary, over which
    transformers would spend seconds."""
    import gguf

    writer, random = gguf.GGUFWriter(folder / "model.gguf", "llama"), np.random.default_rng(0)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    for key, name in _GGUF_SIZES.items():
        writer.add_uint32(f"llama.{key}", config[name])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, shape in tensor_shapes(config):
        stored = names.get_name(name, try_suffixes=(".weight",))
        if len(shape) == 1:
            writer.add_tensor(stored, np.ones(shape, np.float32))
            continue
        has_six_bits = name.endswith(("v_proj.weight", "down_proj.weight", "lm_head.weight"))
        own = gguf.GGMLQuantizationType["Q6_K" if has_six_bits and kind.endswith("K") else kind]
        values, nbytes = gguf.GGML_QUANT_SIZES[own]
        blocks = random.integers(0, 256, (shape[0], shape[1] // values, nbytes), dtype=np.uint8)
        blocks[..., _HIGH_BYTES[own.name]] = 1  # Which keeps the scales small.
        writer.add_tensor(stored, blocks.reshape(shape[0], -1), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
