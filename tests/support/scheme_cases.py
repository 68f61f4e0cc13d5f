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


def kernels_of(value, device="cpu"):
    recipe, place = value.recipe, (value.start, value.shape)
    held = recipe.held(*place, [part.read().to(device) for part in recipe.inputs(*place)])
    return arithmetic.kernels_for(recipe.decoder, *place, held)


def assert_products(kernels, values, dtype, tokens, generator, device="cpu", tolerance=1e-5):
    """Both ways round, added to outputs that lie amid others. Random scales may not be finite."""
    values = values.reshape(values.shape[-2:]).double()
    for turned, matrix in ((False, values.T), (True, values)):
        inputs = torch.randn(tokens, len(matrix), generator=generator).to(dtype)
        outputs = torch.ones(tokens, matrix.shape[1] + 2, device=device)
        assert kernels.multiply(inputs.to(device), outputs[:, 1:-1], turned)
        found, sizes = outputs.cpu().double() - 1, inputs.double().abs() @ matrix.abs()
        is_near = (found[:, 1:-1] - inputs.double() @ matrix).abs() <= tolerance * (sizes + 1)
        assert is_near[sizes < 1e30].all() and not found[:, [0, -1]].any()
