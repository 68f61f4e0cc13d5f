"""The ring and the kernel on a real GPU."""

import pytest
import torch

from shardload import CheckpointError
from shardload.loader import trace
from shardload.loader.devices import require_room
from shardload.loader.nvml import find_gpu
from shardload.loader.transfer import Piece, move, open_transfer
from shardload.loader.transfer.cuda.runtime import CudaRuntime
from shardload.loader.transfer.cuda.unpacking import unpacker_for
from support import cli
from transfer_cases import FLOAT_PAIRS, FLOATS, SAME_PAIRS, UNTOUCHED, Cases, bits

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
RING = 1 << 20


def ignore(count):
    pass


@pytest.fixture(params=["Triton", "torch"])
def unpacker(request, monkeypatch):
    failure = None if request.param == "Triton" else "the test asks for torch"
    monkeypatch.setattr(unpacker_for(GPU), "triton_failure", failure)
    yield
    assert unpacker_for(GPU).triton_failure == failure


def many_slots(path, device=GPU):
    cases = Cases(path, device)
    for _ in range(30):
        cases.add(cases.values((300, 512), torch.bfloat16), after=8)
    return cases.add(cases.values((2000, 1024), torch.bfloat16))


@pytest.mark.parametrize("ring", [64 << 10, None])
@pytest.mark.parametrize("seed", range(3))
def test_random_pieces_arrive_bit_for_bit(tmp_path, unpacker, seed, ring):
    cases = Cases(tmp_path / "data", GPU, seed).add_random(300, FLOAT_PAIRS + SAME_PAIRS)
    cases.add(cases.values((3, 50_000), torch.float32), torch.bfloat16, 1, 1)
    cases.add(cases.values((500, 1000), torch.float16))
    pieces = cases.pieces()
    with open_transfer(GPU, ring) as transfer:
        transfer.copy(pieces, ignore)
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


def test_offsets_past_32_bits(tmp_path, unpacker):
    if torch.cuda.mem_get_info(GPU)[0] < 7 << 30:
        pytest.skip("needs 7 GiB of free memory")
    cases = Cases(tmp_path / "data")
    values = cases.values((5, 33), torch.uint8)
    target = torch.zeros(6, 1 << 30, dtype=torch.uint8, device=GPU)
    move([Piece("wide", cases.add(values).pieces()[0].source, target, (1, 3))])
    assert torch.equal(target[1:, 3:36].cpu(), values)


def test_the_callers_stream_comes_before_and_after(tmp_path, unpacker):
    cases = many_slots(tmp_path / "data")
    pieces = cases.pieces()
    torch.cuda.synchronize(GPU)
    with torch.cuda.stream(torch.cuda.Stream(GPU)), open_transfer(GPU) as transfer:
        transfer.copy(pieces, ignore)  # Compiles and pins, which would outlast the delay.
        torch.cuda._sleep(500_000_000)
        for piece in pieces:
            piece.tensor.view(torch.uint8).fill_(UNTOUCHED)
        transfer.copy(pieces, ignore)
        assert not cases.wrong([bits(piece.tensor) for piece in pieces])


def test_a_gpu_that_is_not_the_current_one(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cases = many_slots(tmp_path / "data", torch.device("cuda", 1))
    pieces = cases.pieces()
    assert move(pieces)["unpack"] == "Triton"
    assert torch.cuda.current_device() == 0
    assert not cases.wrong(piece.tensor for piece in pieces)


def test_memory_is_pinned_only_within_the_block():
    memory = torch.empty(64 << 20, dtype=torch.uint8)
    with CudaRuntime(GPU).pinned(memory) as allowed:
        assert allowed and memory.is_pinned()
    assert not memory.is_pinned()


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
        with open_transfer(GPU, RING) as transfer:
            transfer.copy(pieces, advance)
    except KeyboardInterrupt:
        stopped = True
    assert stopped == interrupted
    assert torch.cuda.max_memory_allocated(GPU) - before <= RING
    assert torch.cuda.memory_allocated(GPU) <= before


def test_the_trace_has_copies_and_kernels(tmp_path):
    pieces = many_slots(tmp_path / "data").pieces()
    with trace.recording() as events, open_transfer(GPU, RING) as transfer:
        transfer.copy(pieces, ignore)
    assert {"copies", "kernels"} <= {track for _, track, _, _ in events}
    assert all(start <= end for _, _, start, end in events)


def test_nvml_agrees_with_cuda():
    if (gpu := find_gpu(GPU)) is None:
        pytest.skip("NVML does not know this GPU")
    free, total = torch.cuda.mem_get_info(GPU)
    assert abs(gpu.free_bytes() - free) < total / 20
    with pytest.raises(CheckpointError, match="--tp 8"):
        require_room(GPU, 2 * total, lambda free: 8)


def test_doctor():
    result = cli("doctor")
    assert result.returncode == 0, result.stderr
    assert "unpack: Triton\n" in result.stdout and "passed on cuda:0" in result.stdout
