"""The one decoder: any block of any scheme, by the engine and by torch."""

import math
import random

import pytest
import torch

from formula_cases import in_memory
from packed_models import FORMATS, random_weight
from scheme_cases import (
    SCHEMES,
    assert_equal,
    assert_products,
    by_torch,
    computed,
    kernels_of,
    one_weight,
    some_block,
    weight_in,
)
from shardload.loader.adapters.edits import LowRank
from shardload.loader.adapters.recipes import changed
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.core.formulas import BitField, Coding
from shardload.loader.core.views import transpose
from shardload.loader.quant.decoder import Decoder
from shardload.loader.quant.recipe import Dequantize, decoded
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.moving import move, read_tensor


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_block_equals_that_of_the_whole(scheme, instruction_set):
    whole = weight_in(scheme)
    assert isinstance(whole[0].recipe, Dequantize)
    for value, expected in [whole, *(some_block(*whole, seed) for seed in range(6))]:
        assert_equal(read_tensor(value, reading=ReadContext()), expected)
        assert_equal(computed(value, dtype=torch.bfloat16), expected.bfloat16())
        assert_equal(computed(value, dtype=torch.float16), expected.half())
    with by_torch():
        for value, expected in [whole, *(some_block(*whole, seed) for seed in range(6))]:
            assert_equal(computed(value), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_block_is_computed_from_views_of_a_larger_blocks_inputs(scheme):
    outer, expected = some_block(*weight_in(scheme, 64, 160), seed=5)
    inner, expected = some_block(outer, expected, seed=1)
    recipe = outer.recipe
    held = [part.read() for part in recipe.inputs(outer.start, outer.shape)]
    before, views = [tensor.clone() for tensor in held], []
    regions = (recipe.regions(each.start, each.shape).values() for each in (outer, inner))
    for tensor, (origin, _), (start, shape) in zip(held, *regions, strict=True):
        for dim, size in enumerate(shape):
            tensor = tensor.narrow(dim, start[dim] - origin[dim], size)
        views.append(tensor)
    assert_equal(recipe.compute(inner.start, inner.shape, views, torch.device("cpu")), expected)
    assert all(
        a.view(-1).tolist() == b.view(-1).tolist() for a, b in zip(held, before, strict=True)
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_fused_product_equals_that_of_the_values(scheme, instruction_set):
    whole, generator = weight_in(scheme, 64, 160), torch.Generator().manual_seed(0)
    for seed, dtype in enumerate((torch.float32, torch.bfloat16, torch.float16)):
        value, expected = some_block(*whole, seed)
        assert_products(kernels_of(value), expected, dtype, 1 + 2 * seed, generator)


@pytest.mark.parametrize("scheme", ["gptq-reordered", "awq", "nvfp4", "Q4_0"])
def test_a_product_of_many_tiles_and_threads(scheme):
    value, expected = weight_in(scheme, 1184, 1152)
    kernels, generator = kernels_of(value), torch.Generator().manual_seed(0)
    assert_products(kernels, expected, torch.float32, 2, generator)
    inputs, outputs = torch.randn(3, value.shape[1], generator=generator), torch.zeros(4, 1184)
    kernels.multiply(inputs, outputs[:3], False)
    kernels.multiply(inputs[2:], outputs[3:], False)
    assert_equal(outputs[3], outputs[2])  # No token changes another's result.


@pytest.mark.parametrize("scheme", ["gptq-3", "gptq-reordered", "awq"])
def test_transposed_codes_are_cut_among_the_engine_s_tasks(scheme):
    """Rows that lie far apart in the file make a task of a few of them."""
    stored, expected = random_weight(scheme, 160, 256)
    value = one_weight(FORMATS[scheme][0], stored)
    rows, words = stored["qweight"].shape
    spread = torch.zeros(rows, 80_000 if scheme != "awq" else 10_000, dtype=torch.int32)
    spread[:, :words] = stored["qweight"]
    codes = in_memory(spread).narrow(1, 0, words)
    sources = (codes if scheme == "awq" else transpose(codes), *value.recipe.sources[1:])
    value = decoded(value.recipe.decoder, sources, value.shape, FLOAT32)
    assert_equal(value.crop((9, 13), (150, 240)).read(), expected[9:159, 13:253])


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if "reordered" not in name])
def test_a_slice_reads_about_its_share(scheme):
    value, _ = weight_in(scheme, 256, 2048)
    for dim in (-2, -1):
        part = value.narrow(dim, 0, value.shape[dim] // 1024 * 256 or 64)
        share = part.numel() / value.numel()
        assert part.stored_bytes() < 1.05 * share * value.stored_bytes()


@pytest.mark.parametrize("seed", range(20))
def test_the_engine_reads_fields_that_lie_anywhere(seed, instruction_set):
    draw = random.Random(seed)
    nbytes, count = draw.choice([2, 5, 16, 40]), draw.randint(1, 20)
    widths = draw.choice([[1], [3], [8], [4, 2], [2, 5], [1, 3, 2]])
    fields = [
        BitField(width, tuple(draw.randint(0, 8 * nbytes - width) for _ in range(count)))
        for width in widths
    ]
    table = tuple(float(draw.randrange(999)) for _ in range(1 << sum(widths)))
    coding = Coding(nbytes, tuple(fields), table=table if seed % 2 else None)
    periods = [draw.randbytes(nbytes) for _ in range(7)]

    def code(period, index):
        number, parts = int.from_bytes(period, "little"), []
        for width, positions in fields:
            parts.insert(0, f"{(number >> positions[index]) % (1 << width):0{width}b}")
        return int("".join(parts), 2)

    codes = [code(period, index) for period in periods for index in range(count)]
    expected = torch.tensor([[table[each] if seed % 2 else float(each) for each in codes]])
    raw = in_memory(torch.tensor([list(b"".join(periods))], dtype=torch.uint8))
    value = decoded(Decoder(coding=coding), [raw], expected.shape, FLOAT32)
    assert_equal(computed(value.narrow(1, 3, len(codes) - 3)), expected[:, 3:])
    with by_torch():
        assert_equal(computed(value), expected)


@pytest.mark.parametrize("scheme", ["gptq-reordered", "awq", "mxfp4"])
def test_threads_share_the_rows_of_a_large_block(scheme):
    value, expected = weight_in(scheme, 800, 1056)
    for dtype in (torch.float32, torch.bfloat16):
        target = torch.empty(value.shape, dtype=dtype)
        move([Copy.whole(scheme, value, target)], reading=ReadContext(3))
        assert_equal(target, expected.to(dtype))


@pytest.mark.parametrize("scheme", ["gptq", "gptq-reordered", "awq", "nf4"])
def test_a_lora_is_added_to_the_dequantized_weight(scheme):
    value, expected = weight_in(scheme, 96, 96)
    up, down = torch.arange(192.0).view(96, 2) / 99, torch.arange(192.0).view(2, 96) / 99
    adapted = changed(value, LowRank(in_memory(up), in_memory(down), 0.5), value)
    torch.testing.assert_close(adapted.read(), expected + 0.5 * up @ down)


def test_a_weight_with_rows_of_an_odd_length():
    value, expected = some_block(*weight_in("nf4-nested", 9, 31))
    assert_equal(value.read(), expected)


def test_scales_that_are_not_finite_are_found_without_expanding():
    def bound(value):
        inputs = [part.read() for part in value.recipe.inputs(value.start, value.shape)]
        return value.recipe.bound(value.start, value.shape, inputs)

    stored, _ = random_weight("mxfp4", 4, 64)
    stored["weight_scales"][1, 2, 1] = 255
    value = one_weight(FORMATS["mxfp4"][0], stored)
    assert computed(value)[:, :32].abs().max() <= bound(value.narrow(1, 0, 32)) < math.inf
    assert not math.isfinite(bound(value))
    assert math.isnan(computed(value)[1, 40, 2])
