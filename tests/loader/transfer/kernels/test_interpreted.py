"""The kernels in Triton's interpreter, behind the real pipeline, against torch.

The interpreter rounds wrongly, so these casts need no rounding. test_compiled.py and the
GPU tests check the rest.
"""

import importlib.util
import mmap
import struct
from unittest import mock

import pytest
import torch

from fake_cuda import FakeCuda
from formula_cases import CODES, in_memory, quantized_matrices
from scheme_cases import SCHEMES, assert_equal, assert_products, kernels_of, some_block, weight_in
from shardload import CheckpointError, _engine
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.quant import arithmetic
from shardload.loader.quant.recipe import affine
from shardload.loader.storage.job import Job
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.backend import tables_of
from shardload.loader.transfer.cuda import dequantizing, launcher, ring_transfer
from shardload.loader.transfer.moving import move
from transfer_cases import FLOAT_PAIRS, SAME_PAIRS, Cases, bits

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    """A private copy of the module: `triton.jit` reads the variable when it decorates."""
    with pytest.MonkeyPatch.context() as patch:
        import triton
        import triton.language as tl

        patch.setenv("TRITON_INTERPRET", "1")
        for name, function in list(vars(tl).items()):  # Triton's own were decorated on import.
            if isinstance(function, triton.JITFunction):
                patch.setattr(tl, name, triton.jit(function.fn))
        spec = importlib.util.find_spec("shardload.loader.transfer.cuda.kernels")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        patch.setattr(launcher, "load_kernels", lambda: module)
        patch.setattr(launcher, "use_device", lambda _: None)
        yield


def launches(pieces, ring=1 << 20, reading=None):
    """Returns the kernel of each launch."""
    ready, kernels = launcher.Launcher(torch.device("cpu")), []
    ready.compile_now()
    launch = ready.launch

    def counted(kernel, *arguments):
        kernels.append(kernel.name)
        launch(kernel, *arguments)

    ready.launch = counted
    with mock.patch.object(ring_transfer, "DIRECT_SHARE", 1), FakeCuda(ring, ready):
        assert move(pieces, reading=reading)["unpack"] == "Triton"
    return kernels


def scatter(pieces, ring=1 << 20):
    return len(launches(pieces, ring))


def alignments(pieces):
    with Job(ReadContext(), lambda _: None) as job:
        ((table, _),) = tables_of(pieces, job)
    (packed,) = _engine.pack(table.rows(), table.buffers, 1 << 20, 1 << 20, False)
    return [aligned for (aligned,) in struct.iter_unpack("48x q 16x", packed.descriptors)]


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
    scatter(pieces, ring=32 << 10)
    assert not cases.wrong(piece.tensor for piece in pieces)


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float32], ids=str)
def test_a_tensor_of_many_tiles_and_slots(tmp_path, target):
    cases = Cases(tmp_path / "data", exact=True)
    pieces = cases.add(cases.values((150, 200), torch.bfloat16), target, 8, 8).pieces()
    assert scatter(pieces, ring=160 << 10) == 3
    assert not cases.wrong([pieces[0].tensor])


def test_three_tensors_fuse_in_one_launch(tmp_path):
    cases = Cases(tmp_path / "data", exact=True)
    parts = [cases.values((rows, 24), torch.float32) for rows in (16, 4, 4)]
    for part in parts:
        cases.add(part)
    fused = torch.full((24, 24), torch.nan, dtype=torch.bfloat16)
    places = zip(cases.pieces(), (0, 16, 20), strict=True)
    assert scatter([Copy(p.name, p.source, fused, (row, 0)) for p, row in places]) == 1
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
    scatter([Copy("wide", source, target, (1, column))])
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


@pytest.mark.parametrize("kind", CODES)
def test_dequantizing_equals_torch_bit_for_bit(kind):
    for matrix in quantized_matrices(kind, shapes=[(30, 150)]):
        piece, expected = matrix.piece(torch.float32)
        assert launches([piece]).count("dequantize") == 1
        assert torch.equal(bits(piece.tensor), bits(expected))


@pytest.fixture
def on_triton(monkeypatch):
    """Tensors on the CPU get the GPU's kernels."""
    ready = launcher.Launcher(torch.device("cpu"))
    ready.compile_now()
    monkeypatch.setattr(dequantizing, "launcher_for", lambda _: ready)
    monkeypatch.setitem(arithmetic._KERNELS, "cpu", dequantizing.TritonKernels)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_from_tensors_on_the_device(scheme, on_triton):
    value, expected = some_block(*weight_in(scheme), seed=4)
    target = torch.empty(value.shape)
    assert kernels_of(value).expand(target)
    assert_equal(target, expected)


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("gptq-3", torch.float32), ("awq", torch.float16), ("nf4-nested", torch.float32)],
    ids=str,
)
def test_the_fused_product(scheme, dtype, on_triton):
    value, expected = some_block(*weight_in(scheme, 96, 128), seed=4)
    kernels, generator = kernels_of(value), torch.Generator().manual_seed(0)
    assert_products(kernels, expected.to(dtype), dtype, 3, generator)
    many = torch.ones(dequantizing.FUSED_TOKENS + 1, value.shape[1])
    assert not kernels.multiply(many, torch.zeros(len(many), value.shape[0]), False)


@pytest.mark.parametrize("scheme", ["gptq-reordered", "awq", "nvfp4", "Q4_K"])
def test_a_load_dequantizes_straight_into_the_parameter(scheme):
    value, expected = some_block(*weight_in(scheme), seed=4)
    piece = Copy.whole(scheme, value, torch.empty(value.shape))
    assert launches([piece], reading=ReadContext()).count("dequantize") == 1
    assert_equal(piece.tensor, expected)


@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_fp8_code(dtype, target):
    codes, reading = torch.arange(256, dtype=torch.uint8).view(dtype).view(2, 128), ReadContext()
    value = affine(in_memory(codes), in_memory(torch.ones(())), (2, 128), FLOAT32)
    piece = Copy.whole("codes", value, torch.empty(2, 128, dtype=target))
    assert "dequantize" in launches([piece], reading=reading)
    torch.testing.assert_close(piece.tensor.float(), codes.float(), atol=0, rtol=0, equal_nan=True)
    (extreme,) = reading.stats.out_of_range
    assert extreme.has_nan and not extreme.overflowed


def test_a_dequantized_value_that_overflows_is_named():
    codes, scale = torch.full((2, 16), 127, dtype=torch.int8), torch.tensor([[1.0], [520.0]])
    value = affine(in_memory(codes), in_memory(scale), (1, 16), FLOAT32)
    with pytest.raises(CheckpointError, match="'large' has values too large for float16"):
        launches([Copy.whole("large", value, torch.empty(2, 16, dtype=torch.float16))])
