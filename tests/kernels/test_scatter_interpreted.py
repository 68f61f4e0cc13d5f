"""The kernel in Triton's interpreter, behind the real pipeline, against torch.

The interpreter rounds wrongly, so these casts need no rounding. test_scatter_compiled.py and the
GPU tests check the rest.
"""

import importlib.util
import mmap
from unittest import mock

import pytest
import torch

from late_streams import LateRuntime
from shardload import CheckpointError
from shardload.loader.transfer import Piece
from shardload.loader.transfer.cuda import unpacking
from shardload.loader.transfer.cuda.descriptors import Column
from shardload.loader.transfer.cuda.packing import pack
from transfer_cases import FLOAT_PAIRS, SAME_PAIRS, Cases

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    """A private copy of the module: `triton.jit` reads the variable when it decorates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        spec = importlib.util.find_spec("shardload.loader.transfer.cuda.kernel")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        patch.setattr(unpacking, "_kernel", lambda: module.scatter)
        yield


def scatter(pieces, ring=1 << 20):
    """Returns how many launches it took."""
    unpacker = unpacking.Unpacker()
    with (
        mock.patch("shardload.loader.transfer.cuda.packing.Cargo.is_direct", False),
        LateRuntime() as runtime,
        runtime.transfer(ring, unpacker) as transfer,
    ):
        try:
            transfer.copy(pieces, lambda _: None)
        finally:
            assert unpacker.name == "Triton"
    return runtime.streams["kernels"].submitted


def alignments(pieces):
    return [row[Column.ALIGNED] for cargo in pack(pieces, 1 << 20) for row in cargo.describe()[0]]


@pytest.mark.parametrize(("source", "target"), dict.fromkeys(FLOAT_PAIRS + SAME_PAIRS), ids=str)
def test_each_pair_of_dtypes_on_both_paths(tmp_path, source, target):
    cases = Cases(tmp_path / "data", exact=True)
    cases.add(cases.values((5, 48), source), target, before=16, after=16, skip=16)
    cases.add(cases.values((7, 13), source), target, before=1, after=2)
    pieces = cases.pieces()
    assert alignments(pieces) == [1, 0]
    assert scatter(pieces) == 1
    assert not cases.wrong(piece.tensor for piece in pieces)


@pytest.mark.parametrize("seed", range(2))
def test_random_mixtures(tmp_path, seed):
    cases = Cases(tmp_path / "data", seed=seed, exact=True)
    pieces = cases.add_random(25, FLOAT_PAIRS + SAME_PAIRS, sizes=(1, 3, 8, 16)).pieces()
    scatter(pieces, ring=16 << 10)
    assert not cases.wrong(piece.tensor for piece in pieces)


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float32], ids=str)
def test_a_tensor_of_many_tiles_and_slots(tmp_path, target):
    cases = Cases(tmp_path / "data", exact=True)
    pieces = cases.add(cases.values((150, 200), torch.bfloat16), target, 8, 8).pieces()
    assert scatter(pieces, ring=80 << 10) == 3
    assert not cases.wrong([pieces[0].tensor])


def test_three_tensors_fuse_in_one_launch(tmp_path):
    cases = Cases(tmp_path / "data", exact=True)
    parts = [cases.values((rows, 24), torch.float32) for rows in (16, 4, 4)]
    for part in parts:
        cases.add(part)
    fused = torch.full((24, 24), torch.nan, dtype=torch.bfloat16)
    places = zip(cases.pieces(), (0, 16, 20), strict=True)
    assert scatter([Piece(p.name, p.source, fused, (row, 0)) for p, row in places]) == 1
    assert torch.equal(fused, torch.cat(parts).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("column", [0, 1], ids=["aligned", "misaligned"])
def test_offsets_past_32_bits(tmp_path, column, dtype):
    cases = Cases(tmp_path / "data", exact=True)
    values = cases.values((4, 16), torch.float16)
    source = cases.add(values).pieces()[0].source
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Only the pages written cost memory.
    pages = mmap.mmap(-1, (5 << 30) * dtype.itemsize, mmap.MAP_PRIVATE | no_reserve)
    target = torch.frombuffer(pages, dtype=dtype).view(5, 1 << 30)
    scatter([Piece("wide", source, target, (1, column))])
    assert torch.equal(target[1:, column : column + 16], values.to(dtype))
    assert not target[0, :32].any()


@pytest.mark.parametrize("length", [16, 15], ids=["aligned", "misaligned"])
@pytest.mark.parametrize(
    ("source", "target", "large"),
    [
        (torch.bfloat16, torch.float16, -1e5),
        (torch.float32, torch.float16, 65520),
        (torch.float64, torch.float32, 1e39),
        (torch.float64, torch.bfloat16, 1e39),
    ],
    ids=str,
)
def test_only_the_piece_that_overflows_is_named(tmp_path, source, target, large, length):
    cases = Cases(tmp_path / "data")
    for last in (torch.inf, 60000, large, torch.nan):
        cases.add(torch.tensor([1.0] * (length - 1) + [last], dtype=source), target)
    with pytest.raises(CheckpointError) as raised:
        scatter(cases.pieces())
    assert [problem.split()[0] for problem in raised.value.problems] == ["'t2'"]
