"""How releases store a weight, and what the stored tensors stand for, in plain torch."""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from packed_models import E2M1, NF4

DTYPES = {"BF16": torch.bfloat16, "F32": torch.float32, "I64": torch.int64, "I32": torch.int32}
DTYPES |= {"I8": torch.int8, "U8": torch.uint8}
DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}


class Part(NamedTuple):
    dtype: str
    shape: tuple
    content: torch.Tensor | None = None
    """Of a small tensor that says how to read the others."""
    size: float | None = None
    """Of a scale, in a small copy."""


class Scheme(NamedTuple):
    parts: Callable
    """From a weight's shape to its parts, by their names. `{}` stands for the module's name."""
    values: Callable
    """From the shape and the stored tensors to floats."""
    name: str = "{}.weight"


def fixed(tensor, dtype):
    return Part(dtype, tuple(tensor.shape), tensor)


def floats_of(scale):
    return 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()


def spread(scale, block, shape):
    rows = floats_of(scale).repeat_interleave(block[0], -2)
    return rows.repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def nibbles_of(words):
    """Lowest bits first."""
    pairs = words.contiguous().view(torch.uint8).long()
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def plain(dtype):
    return Scheme(lambda shape: {"{}": Part(dtype, shape)}, lambda shape, tensor: tensor, "{}")


def fp8(scale, dtype="F32", block=(128, 128)):
    def parts(shape):
        grid = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
        return {"{}.weight": Part("F8_E4M3", shape), f"{{}}.{scale}": Part(dtype, grid, size=0.05)}

    return Scheme(parts, lambda shape, codes, scale: codes.float() * spread(scale, block, shape))


def fp8_channels(dtype):
    def parts(shape):
        scale = Part(dtype, (shape[0], 1), size=0.05)
        return {"{}.weight": Part("F8_E4M3", shape), "{}.weight_scale": scale}

    return Scheme(parts, lambda shape, codes, scale: codes.float() * scale.float())


def modelopt(bits, stack=False):
    """A stack is [experts, inputs, outputs], and keeps the name of its parameter."""
    name, inputs, one = (
        "{}" if stack else "{}.weight",
        -2 if stack else -1,
        Part("F32", (), size=0.05),
    )
    stem = "{}_" if stack else "{}."

    def parts(shape):
        def every(count):
            return (*shape[:inputs], shape[inputs] // count, *shape[inputs:][1:])

        if bits == 8:
            stored = {name: Part("F8_E4M3", shape), f"{stem}weight_scale": one}
        else:
            stored = {name: Part("U8", every(2)), f"{stem}weight_scale_2": one}
            stored[f"{stem}weight_scale"] = Part("F8_E4M3", every(16), size=0.5)
        return stored | {f"{stem}input_scale": one}

    def values(shape, codes, overall, groups, *_):
        if bits == 8:
            return codes.float() * overall
        decoded = E2M1[nibbles_of(codes.transpose(inputs, -1))].transpose(inputs, -1)
        return decoded * (groups.float() * overall).repeat_interleave(16, inputs)

    return Scheme(parts, values, name)


DEEPSEEK_FP4 = Scheme(
    lambda shape: {
        "{}.weight": Part("I8", (shape[0], shape[1] // 2)),
        "{}.scale": Part("F8_E8M0", (shape[0], shape[1] // 32), size=0.03),
    },
    lambda shape, codes, scale: E2M1[nibbles_of(codes)] * spread(scale, (1, 32), shape),
)
MXFP4 = Scheme(
    lambda shape: {
        "{}_blocks": Part("U8", (shape[0], shape[2], shape[1] // 32, 16)),
        "{}_scales": Part("U8", (shape[0], shape[2], shape[1] // 32), size=0.03),
    },
    lambda shape, codes, scale: (
        (E2M1[nibbles_of(codes)] * floats_of(scale)[..., None]).flatten(2).mT
    ),
    "{}",
)
PACKED_INT4 = Scheme(
    lambda shape: {
        "{}.weight_packed": Part("I32", (shape[0], shape[1] // 8)),
        "{}.weight_scale": Part("BF16", (shape[0], shape[1] // 32), size=0.02),
        "{}.weight_shape": fixed(torch.tensor(shape, dtype=torch.int32), "I32"),
    },
    lambda shape, codes, scale, _: (nibbles_of(codes) - 8) * spread(scale, (1, 32), shape),
)


def _awq_values(shape, codes, zeros, scale):
    codes, zeros = (
        nibbles_of(words).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1)
        for words in (codes, zeros)
    )
    return ((codes - zeros.repeat_interleave(128, 0)) * scale.float().repeat_interleave(128, 0)).T


AWQ = Scheme(
    lambda shape: {
        "{}.qweight": Part("I32", (shape[1], shape[0] // 8)),
        "{}.qzeros": Part("I32", (shape[1] // 128, shape[0] // 8)),
        "{}.scales": Part("BF16", (shape[1] // 128, shape[0]), size=0.01),
    },
    _awq_values,
)


def _nf4_parts(shape):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.125}
    blocks = math.prod(shape) // 64
    return {
        "{}.weight": Part("U8", (32 * blocks, 1)),
        "{}.weight.absmax": Part("U8", (blocks,)),
        "{}.weight.nested_absmax": Part("F32", (-(-blocks // 256),), size=0.05),
        "{}.weight.nested_quant_map": fixed(torch.linspace(-1, 1, 256) ** 3, "F32"),
        "{}.weight.quant_map": fixed(NF4, "F32"),
        "{}.weight.quant_state.bitsandbytes__nf4": fixed(
            torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8), "U8"
        ),
    }


def _nf4_values(shape, codes, absmax, outer, outer_table, table, _):
    absmax = outer_table[absmax.long()] * outer.repeat_interleave(256)[: len(absmax)] + 0.125
    return (table[nibbles_of(codes).flip(1)].view(-1, 64) * absmax[:, None]).view(shape)


NESTED_NF4 = Scheme(_nf4_parts, _nf4_values)
BF16, F32, I64 = plain("BF16"), plain("F32"), plain("I64")
LINEAR = Scheme(lambda shape: {"{}.weight": Part("BF16", shape)}, lambda shape, tensor: tensor)
