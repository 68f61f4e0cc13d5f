"""Each block type, against the `gguf` package."""

import gguf
import numpy as np
import pytest
import torch

from gguf_files import SCALE_BYTES, package_values, random_blocks
from scheme_cases import by_torch, computed
from shardload.loader.core.dtypes import BY_CODE, FLOAT32
from shardload.loader.core.files import InMemory
from shardload.loader.core.values import Stored
from shardload.loader.quant.gguf_blocks import BLOCK_TYPES
from shardload.loader.quant.recipe import decoded

SHAPE = (7, 768)


def both_readings(kind, blocks):
    file = InMemory("blocks", memoryview(blocks.tobytes()))
    stored = Stored(file, 0, blocks.shape, (blocks.shape[1], 1), BY_CODE["U8"])
    with np.errstate(over="ignore"):
        expected = torch.from_numpy(package_values(kind, blocks))
    return decoded(BLOCK_TYPES[kind].decoder, [stored], tuple(expected.shape), FLOAT32), expected


def test_the_types_have_the_sizes_that_the_package_gives_them():
    sizes = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] for name in SCALE_BYTES}
    assert {name: (kind.values, kind.nbytes) for name, kind in BLOCK_TYPES.items()} == sizes | {
        "Q2_0": (64, 18)
    }


@pytest.mark.parametrize("kind", SCALE_BYTES)
def test_any_slice_equals_the_package_bit_for_bit(kind):
    value, expected = both_readings(kind, random_blocks(kind, SHAPE))
    for first, count in ((0, 768), (256, 256), (384, 384), (37, 300), (255, 2), (767, 1)):
        part = value.crop((1, first), (5, count))
        assert torch.equal(part.read(), expected[1:6, first : first + count])
        with by_torch():
            assert torch.equal(computed(part), expected[1:6, first : first + count])


def test_q2_0_has_four_codes_in_a_byte():
    block = np.float16(0.5).tobytes() + bytes([0b11100100] * 16)
    stored = Stored(InMemory("blocks", memoryview(block)), 0, (1, 18), (18, 1), BY_CODE["U8"])
    value = decoded(BLOCK_TYPES["Q2_0"].decoder, [stored], (1, 64), FLOAT32)
    assert value.read().tolist() == [[-0.5, 0, 0.5, 1] * 16]


@pytest.mark.parametrize("kind", SCALE_BYTES)
def test_a_slice_reads_only_the_blocks_that_it_touches(kind):
    value, _ = both_readings(kind, random_blocks(kind, SHAPE))
    assert value.crop((1, 255), (3, 2)).stored_bytes() == 3 * 2 * BLOCK_TYPES[kind].nbytes


def test_nvfp4_has_every_scale():
    blocks = random_blocks("NVFP4", (256, 64))
    blocks[:, 1] = range(256)
    value, expected = both_readings("NVFP4", blocks)
    assert torch.equal(value.read(), expected)


def test_mxfp4_has_every_scale_that_keeps_its_codes_finite():
    blocks = random_blocks("MXFP4", (253, 32))
    blocks[:, 0] = range(253)
    value, expected = both_readings("MXFP4", blocks)
    assert torch.equal(value.read(), expected)


@pytest.mark.parametrize("kind", SCALE_BYTES)
def test_the_scales_alone_bound_the_values(kind):
    value, expected = both_readings(kind, random_blocks(kind, SHAPE))
    inputs = [part.read() for part in value.recipe.inputs(value.start, value.shape)]
    largest = expected.abs().max().item()
    assert largest <= value.recipe.bound(value.start, value.shape, inputs) < 16 * largest
