"""The ring and the kernels on a real GPU."""

import contextlib

import pytest
import torch
from gpu_support import GPU, real_gpu

from formula_cases import CODES, Matrix, in_memory, quantized_matrices
from scheme_cases import SCHEMES, assert_equal, computed, some_block, weight_in
from shardload import CheckpointError
from shardload.loader.core import trace
from shardload.loader.core.copies import Copy
from shardload.loader.core.devices import require_free_memory
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.core.files import READ_PATH_VARIABLE
from shardload.loader.core.nvml import find_gpu
from shardload.loader.quant.recipe import affine
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.cuda.launcher import launcher_for
from shardload.loader.transfer.cuda.runtime import CudaRuntime
from shardload.loader.transfer.moving import move, open_transfer
from support import cli
from transfer_cases import FLOAT_PAIRS, FLOATS, SAME_PAIRS, UNTOUCHED, Cases, Filled, bits, copy

pytestmark = pytest.mark.gpu
RING = 1 << 20


@contextlib.contextmanager
def transfer_to_gpu(ring=None, advance=lambda _: None):
    with open_transfer(GPU, ReadContext(), advance, nbytes=ring and ring // 2) as transfer:
        yield transfer


@pytest.fixture(params=["Triton", "torch"])
def unpacker(request, monkeypatch):
    if GPU.type == "cuda":
        launcher_for(GPU).compile_now()
        assert launcher_for(GPU).failure is None
    if request.param == "torch":
        monkeypatch.setattr(launcher_for(GPU), "failure", "the test asks for torch")


def many_slots(path, device=GPU):
    cases = Cases(path, device)
    for _ in range(30):
        cases.add(cases.values((300, 512), torch.bfloat16), after=8)
    return cases.add(cases.values((2000, 1024), torch.bfloat16))


@pytest.mark.parametrize("ring", [RING, None])
@pytest.mark.parametrize("seed", range(3))
def test_random_pieces_arrive_bit_for_bit(tmp_path, unpacker, seed, ring):
    cases = Cases(tmp_path / "data", GPU, seed).add_random(300, FLOAT_PAIRS + SAME_PAIRS)
    cases.add(cases.values((3, 50_000), torch.float32), torch.bfloat16, 1, 1)
    cases.add(cases.values((500, 1000), torch.float16))
    pieces = cases.pieces()
    with transfer_to_gpu(ring) as transfer:
        copy(transfer, pieces)
    assert not cases.wrong(piece.tensor for piece in pieces)


@pytest.mark.parametrize(("source", "target"), [p for p in FLOAT_PAIRS if p[0] != p[1]], ids=str)
def test_casts_round_as_torch_does_on_the_cpu(tmp_path, unpacker, source, target):
    """Every 16-bit value, and the ties between neighbours, with subnormals and infinities."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)
    exact = torch.cat([patterns.view(dtype).double() for dtype in FLOATS[:2]])
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties * (1 + 2**-23), ties * (1 - 2**-23)]).to(source)
    values = values[~values.isnan() & (values.to(target).isinf() == values.isinf())]
    aligned = values[: len(values) // 8 * 8]
    cases = Cases(tmp_path / "data", GPU).add(aligned, target).add(values, target, before=1)
    cases.add(torch.tensor([torch.nan], dtype=source), target)
    pieces = cases.pieces()
    move(pieces)
    assert set(cases.wrong(piece.tensor for piece in pieces)) <= {2}  # A NaN's bits may differ.
    assert pieces[2].tensor.isnan().all()


@pytest.mark.parametrize(
    ("source", "target", "large"),
    [
        (torch.bfloat16, torch.float16, 1e5),
        (torch.float32, torch.float16, -65520),
        (torch.float32, torch.bfloat16, 3.4e38),
        (torch.float64, torch.float32, 1e39),
    ],
    ids=str,
)
def test_an_overflow_is_named(tmp_path, unpacker, source, target, large):
    cases = Cases(tmp_path / "data", GPU)
    for last in (torch.inf, large, 60000):
        cases.add(torch.tensor([1.0] * 15 + [last], dtype=source), target)
    with pytest.raises(CheckpointError) as raised:
        move(cases.pieces())
    assert [problem.split()[0] for problem in raised.value.problems] == ["'t1'"]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("kind", CODES)
def test_dequantizing_equals_torch_on_the_cpu_bit_for_bit(unpacker, kind, dtype):
    pieces, expected = zip(*(m.piece(dtype, GPU) for m in quantized_matrices(kind)), strict=True)
    move(pieces)
    assert all(torch.equal(bits(p.tensor), bits(e)) for p, e in zip(pieces, expected, strict=True))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_in_a_load_and_from_packed_tensors(unpacker, scheme):
    whole = weight_in(scheme, 64, 352)
    for value, expected in (whole, some_block(*whole)):
        target = torch.empty(value.shape, device=GPU)
        move([Copy.whole(scheme, value, target)], reading=ReadContext())
        assert_equal(target, expected)
        assert_equal(computed(value, GPU, torch.bfloat16), expected.bfloat16())


def test_compute_steps_of_many_batches(unpacker, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_RING_MIB", "4")
    matrices = [Matrix("float8_e4m3fn", (1500, 2000), (128, 128), seed) for seed in range(8)]
    matrices[::3] = [matrix.with_lora(16) for matrix in matrices[::3]]
    pieces = [Copy.whole("w", m.value, torch.empty(1500, 2000, device=GPU)) for m in matrices]
    move(pieces)
    for piece, matrix in zip(pieces, matrices, strict=True):
        torch.testing.assert_close(piece.tensor.cpu(), matrix.expected, atol=1e-6, rtol=1e-6)


def test_results_are_looked_at(unpacker):
    codes, reading = torch.full((3, 16), 127, dtype=torch.int8), ReadContext()
    for name, scale in (("fine", 500.0), ("large", 520.0), ("nan", torch.nan)):
        value = affine(in_memory(codes), in_memory(torch.tensor([1, scale, 1])), (1, 16), FLOAT32)
        target = torch.empty(3, 16, dtype=torch.float16, device=GPU)
        move([Copy.whole(name, value, target)], reading=reading)
    results = [(e.name, e.overflowed, e.has_nan) for e in reading.stats.out_of_range if not e.file]
    assert results == [("large", True, False), ("nan", False, True)]


@pytest.mark.parametrize("path", ["direct", "fill"])
def test_reads_straight_into_pinned_memory(tmp_path, unpacker, monkeypatch, path):
    cases = Cases(tmp_path / "data", GPU)
    for rows, dtype in [(9000, None), (1, None), (300, torch.float32), (301, None)] * 2:
        cases.add(cases.values((rows, 333), torch.bfloat16), dtype)
    monkeypatch.setenv(READ_PATH_VARIABLE, "direct")
    pieces = cases.pieces(Filled) if path == "fill" else cases.pieces()
    move(pieces, reading=(reading := ReadContext()))
    assert not cases.wrong(piece.tensor for piece in pieces)
    assert reading.bytes_in_place or GPU.type == "cpu"


@real_gpu
def test_offsets_past_32_bits(tmp_path, unpacker):
    if torch.cuda.mem_get_info(GPU)[0] < 7 << 30:
        pytest.skip("needs 7 GiB of free memory")
    cases = Cases(tmp_path / "data")
    values = cases.values((5, 33), torch.uint8)
    target = torch.zeros(6, 1 << 30, dtype=torch.uint8, device=GPU)
    move([Copy("wide", cases.add(values).pieces()[0].source, target, (1, 3))])
    assert torch.equal(target[1:, 3:36].cpu(), values)


@real_gpu
def test_the_callers_stream_comes_before_and_after(tmp_path, unpacker):
    cases = many_slots(tmp_path / "data")
    pieces = cases.pieces()
    torch.cuda.synchronize(GPU)
    with torch.cuda.stream(torch.cuda.Stream(GPU)), transfer_to_gpu() as transfer:
        copy(transfer, pieces)  # Compiles and pins, which would outlast the delay.
        torch.cuda._sleep(500_000_000)
        for piece in pieces:
            piece.tensor.view(torch.uint8).fill_(UNTOUCHED)
        copy(transfer, pieces)
        assert not cases.wrong([bits(piece.tensor) for piece in pieces])


def test_a_gpu_that_is_not_the_current_one(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cases = many_slots(tmp_path / "data", torch.device("cuda", 1))
    pieces = cases.pieces()
    launcher_for(torch.device("cuda", 1)).compile_now()
    assert move(pieces)["unpack"] == "Triton"
    assert torch.cuda.current_device() == 0
    assert not cases.wrong(piece.tensor for piece in pieces)


@real_gpu
def test_memory_is_pinned_only_within_the_block():
    memory = torch.empty(64 << 20, dtype=torch.uint8)
    with CudaRuntime(GPU).pinned(memory) as allowed:
        assert allowed and memory.is_pinned()
    assert not memory.is_pinned()


@real_gpu
@pytest.mark.parametrize("interrupted", [False, True])
def test_scratch_is_bounded_and_released(tmp_path, interrupted):
    pieces, counts = many_slots(tmp_path / "data").pieces(), []

    def advance(count):
        counts.append(count)
        if interrupted and sum(counts) > 2 * RING:
            raise KeyboardInterrupt

    before, stopped = torch.cuda.memory_allocated(GPU), False
    torch.cuda.reset_peak_memory_stats(GPU)
    try:
        with transfer_to_gpu(RING, advance) as transfer:
            copy(transfer, pieces)
    except KeyboardInterrupt:
        stopped = True
    assert stopped == interrupted
    assert torch.cuda.max_memory_allocated(GPU) - before <= RING
    assert torch.cuda.memory_allocated(GPU) <= before


@real_gpu
def test_the_trace_has_copies_and_kernels(tmp_path):
    pieces = many_slots(tmp_path / "data").pieces()
    with trace.recording() as events, transfer_to_gpu(RING) as transfer:
        copy(transfer, pieces)
    assert {"copies", "kernels"} <= {track for _, track, _, _ in events}
    assert all(start <= end for _, _, start, end in events)


@real_gpu
def test_nvml_agrees_with_cuda():
    if (gpu := find_gpu(GPU)) is None:
        pytest.skip("NVML does not know this GPU")
    free, total = torch.cuda.mem_get_info(GPU)
    assert abs(gpu.free_bytes() - free) < total / 20
    with pytest.raises(CheckpointError, match="--tp 8"):
        require_free_memory(GPU, 2 * total, lambda free: 8)


@real_gpu
def test_doctor():
    result = cli("doctor")
    assert result.returncode == 0, result.stderr
    assert "unpack: Triton\n" in result.stdout and "passed on cuda:0" in result.stdout
