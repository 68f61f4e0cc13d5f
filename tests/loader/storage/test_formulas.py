"""Dequantizing and merging in the engine. `make test-sanitizers` runs this file too."""

from unittest import mock

import pytest
import torch

from formula_cases import CODES, Matrix, in_memory, quantized_matrices
from shardload import CheckpointError, _engine
from shardload.loader.adapters.edits import LowRank
from shardload.loader.adapters.recipes import changed
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.quant.decoder import Decoder
from shardload.loader.quant.recipe import affine, decoded
from shardload.loader.transfer.cpu import CpuTransfer
from shardload.loader.transfer.moving import move
from transfer_cases import FLOATS, bits


def native_blocks(*pieces):
    """Moves them, and gives the number of blocks that the engine computed."""
    with mock.patch.object(
        CpuTransfer, "apply", autospec=True, side_effect=CpuTransfer.apply
    ) as spy:
        move(pieces)
    return spy.call_count


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("kind", CODES)
def test_dequantizing_equals_torch_bit_for_bit(kind, dtype, instruction_set):
    for matrix in quantized_matrices(kind):
        piece, expected = matrix.piece(dtype)
        assert native_blocks(piece) == 1
        assert torch.equal(bits(piece.tensor), bits(expected))


@pytest.mark.parametrize(("dtype", "blocks"), [(torch.float32, 1), (torch.float64, 0)], ids=str)
def test_any_byte_is_a_code_but_only_torch_makes_float64(dtype, blocks):
    matrix, target = Matrix("float8_e4m3fnuz", (9, 64), (2, 16)), torch.empty(9, 61, dtype=dtype)
    assert native_blocks(Copy.whole("matrix", matrix.value.narrow(1, 3, 61), target)) == blocks
    assert torch.equal(target.float(), matrix.expected[:, 3:])


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_results_are_rounded_as_torch_rounds(dtype, transposed, instruction_set):
    """Every ordinary float16 and bfloat16, and the float32 values at and beside their ties."""
    halves = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    halves = halves[halves.abs() < 65504].view(torch.int32)
    tie = 1 << (15 if dtype == torch.bfloat16 else 12)
    values = torch.stack([halves + step for step in (0, tie - 1, tie, tie + 1)]).view(torch.float32)
    decoder = Decoder(block=tuple(values.shape), scale=Decoder(1), transposed=transposed)
    expected = values.T if transposed else values
    value = decoded(
        decoder, [in_memory(values), in_memory(torch.ones(()))], expected.shape, FLOAT32
    )
    target = torch.empty(expected.shape, dtype=dtype)
    assert native_blocks(Copy.whole("ties", value, target)) == 1
    assert torch.equal(bits(target), bits(expected.to(dtype).contiguous()))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_fp8_code(dtype, instruction_set):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).view(2, 128)
    value = affine(in_memory(codes), in_memory(torch.ones(())), (2, 128), FLOAT32)
    target = torch.empty(2, 128)
    assert native_blocks(Copy.whole("codes", value, target)) == 1
    torch.testing.assert_close(target, codes.float(), atol=0, rtol=0, equal_nan=True)


def test_a_stack_is_computed_matrix_by_matrix():
    matrix = Matrix("float8_e4m3fn", (3, 256, 300), (1, 128, 128))
    target = torch.empty(3, 256, 300)
    assert native_blocks(Copy.whole("stack", matrix.value, target)) == 3
    assert torch.equal(target, matrix.expected)


@pytest.mark.parametrize("ranks", [[1], [16], [5, 33]], ids=str)
@pytest.mark.parametrize(
    ("kind", "block"), [("bfloat16", None), ("float32", None), ("int8", (4, 8))]
)
def test_low_rank_updates(kind, block, ranks):
    for seed, shape in enumerate([(4, 6), (13, 50), (40, 2100)]):
        matrix = Matrix(kind, shape, block, seed)
        for rank in ranks:
            matrix.with_lora(rank)
        piece, expected = matrix.piece(torch.float32, step=1)
        assert native_blocks(piece) == 1
        torch.testing.assert_close(piece.tensor, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "block"), [("bfloat16", None), ("int8", (4, 8)), ("packed 4", (1, 32))]
)
@pytest.mark.parametrize("adapters", ["D", "LD", "DL", "LLDLL", "DD", "DLD"])
def test_dora_scales_any_columns_by_the_length_of_whole_rows(kind, block, adapters):
    for seed, shape in enumerate([(4, 6), (13, 50), (40, 2100)]):
        matrix = Matrix(kind, shape, block, seed)
        for rank, letter in enumerate(adapters, 3):
            matrix.with_lora(rank, dora=letter == "D")
        piece, expected = matrix.piece(torch.float32)
        assert native_blocks(piece) == (adapters.count("D") == 1)
        torch.testing.assert_close(piece.tensor, expected, atol=1e-7, rtol=2e-6)


@pytest.mark.parametrize("dora", [False, True])
def test_a_slice_has_the_bits_of_the_whole(dora):
    """Larger than a task, so that threads begin in the middle of the factors and of the scales."""
    matrix = Matrix("float8_e4m3fn", (2100, 2100), (128, 128)).with_lora(8, dora=dora)
    whole = matrix.value.read()
    torch.testing.assert_close(whole, matrix.expected, atol=1e-6, rtol=1e-6)
    assert torch.equal(matrix.value.crop((7, 13), (2090, 2080)).read(), whole[7:2097, 13:2093])


@pytest.mark.parametrize("rank", [2, 7, 64])
@pytest.mark.parametrize("factors", [torch.bfloat16, torch.float32], ids=str)
def test_every_instruction_set_merges_to_the_same_bits(factors, rank):
    """Some CPUs multiply bfloat16 factors two at a time."""
    generator, results = torch.Generator().manual_seed(rank), []
    base, up, down = (
        torch.randn(shape, generator=generator).to(factors)
        for shape in ((29, 555), (29, rank), (rank, 555))
    )
    base_value = in_memory(base.float())
    value = changed(base_value, LowRank(in_memory(up), in_memory(down), 0.3), base_value)
    names = _engine.instruction_sets()
    try:
        for name in names:
            _engine.use_instruction_set(name)
            results.append(value.read())
    finally:
        _engine.use_instruction_set(names[0])
    expected = base.double() + 0.3 * up.double() @ down.double()
    torch.testing.assert_close(results[0], expected.float(), atol=1e-5, rtol=1e-6)
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_result_that_overflows_is_named():
    codes, scale = torch.full((2, 16), 127, dtype=torch.int8), torch.tensor([[1.0], [520.0]])
    value = affine(in_memory(codes), in_memory(scale), (1, 16), FLOAT32)
    move([Copy.whole("fine", value, torch.empty(2, 16, dtype=torch.bfloat16))])
    with pytest.raises(CheckpointError, match="'large' has values too large for float16"):
        move([Copy.whole("large", value, torch.empty(2, 16, dtype=torch.float16))])


def test_operands_that_do_not_fit_are_refused():
    floats, f32 = torch.zeros(64), int(_engine.Element.F32)
    order = torch.full((16,), 2, dtype=torch.int32)

    def rows(count, length):
        return floats.data_ptr(), 4 * length, count, 4 * length

    def decoder(source=0, step=4, block=(2, 8), scale=None, groups=0):
        grids = [scale, None, None]
        return _engine.Decoder(
            source, f32, None, False, (0, step), block, 0, grids, 1, 0, False, groups, False
        )

    def matrix(codes=(4, 16), scales=(3, 2), area=(1, 0, 4, 16), groups=0, ordered=0):
        scaled, given = decoder(scale=decoder(1), groups=groups), (order.data_ptr(), 4 * ordered)
        return _engine.Matrix(scaled, area, False, [rows(*codes), rows(*scales)], given)

    def run(matrix, target=(4, 16)):
        _engine.Formula(matrix).run(rows(*target), f32, 1, False)

    def set_lengths(count=4, columns=(0, 16), products=(1, 1)):
        formula = _engine.Formula(matrix())
        formula.add_product((floats.data_ptr(), 16), (floats.data_ptr(), 64), 1)
        formula.set_lengths((floats.data_ptr(), 4 * count), *columns, *products)

    set_lengths()
    run(matrix())
    run(matrix(scales=(3, 3), groups=3, ordered=16))
    for wrong in (
        lambda: _engine.Coding(1, [(4, [0, 5])], 0, 0, []),
        lambda: _engine.Coding(2, [(5, [0]), (4, [8])], 0, 0, []),
        lambda: _engine.Coding(2, [(4, [0, 4]), (1, [8])], 0, 0, []),
        lambda: _engine.Coding(1, [(4, [0, 4])], 0, 0, [1.0] * 8),
        lambda: _engine.Codebook(1, [(4, [0, 4])], 4, [1.0] * 63, []),
        lambda: _engine.Codebook(1, [(4, [0, 4])], 4, [1.0] * 64, [0, 1]),
        lambda: _engine.Codebook(1, [(4, [0, 5])], 4, [1.0] * 64, []),
        lambda: decoder(source=8),
        lambda: decoder(step=3),
        lambda: decoder(block=(0, 8)),
        lambda: matrix(area=(1, 0, 0, 16)),
        lambda: matrix(groups=3, ordered=15),
        lambda: matrix(groups=2, ordered=16),
        lambda: run(matrix(scales=(2, 2))),
        lambda: run(matrix(codes=(4, 15))),
        lambda: run(matrix(), target=(4, 15)),
        lambda: matrix().multiply(rows(1, 15), f32, rows(1, 4), False, 1),
        lambda: matrix().multiply(rows(2, 16), f32, rows(1, 4), False, 1),
        lambda: matrix(codes=(3, 16)).multiply(rows(1, 16), f32, rows(1, 4), False, 1),
        lambda: _engine.Formula(matrix()).add_product((floats.data_ptr(), 32), (0, 0), 1),
        lambda: set_lengths(count=3),
        lambda: set_lengths(columns=(1, 16)),
        lambda: set_lengths(columns=(-1, 16)),
        lambda: set_lengths(products=(0, 1)),
        lambda: set_lengths(products=(1, 2)),
        lambda: _engine.use_instruction_set("none"),
    ):
        with pytest.raises(ValueError):
            wrong()
