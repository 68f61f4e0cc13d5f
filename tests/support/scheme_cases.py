"""One lazy weight of each scheme, with the values that it must have. For any device."""

import random
from types import SimpleNamespace
from unittest import mock

import torch

from formula_cases import in_memory
from packed_models import FORMATS, random_weight
from shardload import Checkpoint
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.quant import arithmetic
from shardload.loader.quant.gguf_blocks import BLOCK_TYPES
from shardload.loader.quant.methods import dequantized
from shardload.loader.quant.recipe import decoded

SCHEMES = (*FORMATS, *BLOCK_TYPES)


def one_weight(stated, stored):
    tensors = {f"layer.{part}": in_memory(tensor.contiguous()) for part, tensor in stored.items()}
    config = {"quantization_config": stated}
    return dequantized(Checkpoint(tensors, "memory", SimpleNamespace(), (), config))["layer.weight"]


def by_torch():
    """Within it, no kernel computes a recipe."""
    return mock.patch.dict(arithmetic._KERNELS, clear=True)


def weight_in(scheme, rows=32, columns=96):
    """GGUF's types get the values of torch's arithmetic, which other tests hold to the library."""
    if scheme in FORMATS:
        stored, values = random_weight(scheme, rows, columns)
        return one_weight(FORMATS[scheme][0], stored), values
    kind, generator = BLOCK_TYPES[scheme], torch.Generator().manual_seed(0)
    count = -(-columns // kind.values) + 1
    raw = torch.randint(256, (rows, count * kind.nbytes), generator=generator, dtype=torch.uint8)
    value = decoded(kind.decoder, [in_memory(raw)], (rows, count * kind.values), FLOAT32)
    with by_torch():
        return value, computed(value)


def computed(value, device="cpu", dtype=None):
    """As a packed layer does it, from inputs that are in memory."""
    inputs = [part.read().to(device) for part in value.recipe.inputs(value.start, value.shape)]
    return value.recipe.compute(value.start, value.shape, inputs, torch.device(device), dtype)


def some_block(value, expected, seed=0):
    """Part of one matrix, which begins and ends anywhere."""
    draw = random.Random(seed)
    for dim, size in enumerate(value.shape):
        start = draw.randrange(size // 2 + 1)
        length = draw.randint(1, size - start) if dim >= len(value.shape) - 2 else 1
        value, expected = value.narrow(dim, start, length), expected.narrow(dim, start, length)
    return value, expected


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=0, rtol=0, equal_nan=True)
