"""Quantized checkpoints that the compressed-tensors library writes, and reads back for us."""

import copy

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

from packed_models import save_tensors

INT8 = {"type": "int", "num_bits": 8}
INT4 = {"type": "int", "num_bits": 4}
FP8 = {"type": "float", "num_bits": 8}
CHANNEL = {"strategy": "channel"}
ASYMMETRIC = {"symmetric": False}


def groups_of(size):
    return {"strategy": "group", "group_size": size}


def scheme(weights, stored_as, targets=("Linear",), **others):
    return {"targets": list(targets), "weights": weights, "format": stored_as, **others}


def save_quantized(model, folder, *schemes, **settings):
    """Save `model` compressed. Returns a copy with the weights that the library decompresses."""
    quantized, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    groups = {f"group_{number}": stated for number, stated in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, ignore=["lm_head"], **settings)
    apply_quantization_config(quantized, config)
    for name, tensor in quantized.named_parameters():
        stated = getattr(quantized.get_submodule(name.rpartition(".")[0]), "quantization_scheme", 0)
        # Scales all differ, so that one taken from a neighbouring block shows.
        if name.endswith("_global_scale"):
            tensor.data.copy_(0.5 + torch.rand(tensor.shape, generator=generator))
        elif name.endswith("_scale"):
            bits = stated.weights.num_bits if stated.weights else 8
            tensor.data.copy_((1 + torch.rand(tensor.shape, generator=generator)) / 2**bits)
        elif name.endswith("weight_zero_point") and not stated.weights.symmetric:
            tensor.data.copy_(torch.randint(-2, 2, tensor.shape, generator=generator))
    compressor = ModelCompressor.from_pretrained_model(quantized)
    compressor.compress_model(quantized)
    model.config.save_pretrained(folder)
    compressor.update_config(folder)
    save_tensors(folder, quantized.state_dict())
    compressor.decompress_model(quantized)
    reference, values = copy.deepcopy(model), quantized.state_dict()
    reference.load_state_dict({name: values[name] for name in reference.state_dict()})
    return reference


def to_fp8(weight, block, scale_dtype=torch.float32):
    """The codes, the scales, and the values that they stand for, one block at a time."""
    rows, columns = (range(0, size, step) for size, step in zip(weight.shape, block, strict=True))
    codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales, values = torch.empty(len(rows), len(columns)), torch.empty(weight.shape)
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            tile = slice(row, row + block[0]), slice(column, column + block[1])
            scales[i, j] = (weight[tile].detach().abs().max() / 224).to(scale_dtype).float()
            codes[tile] = (weight[tile].detach() / scales[i, j]).to(codes.dtype)
            values[tile] = codes[tile].float() * scales[i, j]
    return codes, scales.to(scale_dtype), values
