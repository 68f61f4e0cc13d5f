"""The CUDA pipeline, driven by streams made of threads."""

import contextlib
import inspect
import os
import re
import signal
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardload
from late_streams import STREAMS, TIMEOUT_SECONDS, LateRuntime
from shardload import CheckpointError
from shardload.loader import trace
from shardload.loader import transfer as transfers
from shardload.loader.transfer import Piece, move
from shardload.loader.transfer.cuda import pipeline, slot, unpacking
from shardload.loader.transfer.cuda.packing import pack
from shardload.loader.transfer.selftest import run_self_test
from support import TOKENS, assert_close, reference_logits
from transfer_cases import FLOAT_PAIRS, SAME_PAIRS, UNTOUCHED, Cases

RING = 16 << 10


def ignore(count):
    pass


def tensors_of(pieces):
    return [piece.tensor for piece in pieces]


def many_slots(path, count=40):
    cases = Cases(path)
    for _ in range(count):
        cases.add(cases.values((20, 32), torch.bfloat16), after=8)
    return cases


@contextlib.contextmanager
def through_the_ring(ring=RING):
    """Every load in the block goes through the pipeline, and the caller's stream is this thread."""

    @contextlib.contextmanager
    def open_transfer(*_):
        with LateRuntime() as runtime, runtime.transfer(ring) as transfer:
            queue_copy = transfer.copy

            def copy(pieces, advance):
                queue_copy(pieces, advance)
                runtime.as_the_caller_sees([])

            transfer.copy = copy
            yield transfer

    with (
        mock.patch.object(transfers, "open_transfer", open_transfer),
        mock.patch("shardload.loader.transfer.selftest.open_transfer", open_transfer),
    ):
        yield


@pytest.mark.parametrize("stalled", [None, *STREAMS])
@pytest.mark.parametrize("seed", range(3))
def test_random_pieces_arrive_bit_for_bit(tmp_path, seed, stalled):
    cases = Cases(tmp_path / "data", seed=seed).add_random(40, FLOAT_PAIRS + SAME_PAIRS)
    cases.add(cases.values((3, 5000), torch.float32), torch.bfloat16, 1, 1)  # Rows past a slot.
    cases.add(cases.values((100, 100), torch.float16))
    pieces, counts = cases.pieces(), []
    with LateRuntime(seed, stalled) as runtime, runtime.transfer(RING) as transfer:
        transfer.copy(pieces[:3], counts.append)  # The slots start small, and must grow.
        transfer.copy(pieces[:2:-1], counts.append)
        assert not cases.wrong(runtime.as_the_caller_sees(tensors_of(pieces)))
    assert sum(counts) == sum(piece.source.nbytes for piece in pieces)
    assert runtime.most_pinned == RING
    assert runtime.pinned_bytes == 0


def sees_finished_weights(path, runtime):
    cases = many_slots(path)
    pieces = cases.pieces()
    for piece in pieces:  # As a fresh parameter may have a fill pending.
        runtime.current_stream().submit(lambda p=piece: p.tensor.view(torch.uint8).fill_(UNTOUCHED))
    with runtime.transfer(RING) as transfer:
        transfer.copy(pieces, ignore)
        assert not cases.wrong(runtime.as_the_caller_sees(tensors_of(pieces)))


def outlives_the_ring(path, runtime):
    cases = many_slots(path, 5)
    pieces = cases.pieces()
    with runtime.transfer(RING) as transfer:
        transfer.copy(pieces, ignore)
    assert not cases.wrong(runtime.as_the_caller_sees(tensors_of(pieces)))


def refuses_an_overflow(path, runtime):
    cases = many_slots(path, 5).add(torch.tensor([1.0, 1e5]), torch.float16)
    refusal = ""
    try:
        with runtime.transfer(RING) as transfer:
            transfer.copy(cases.pieces(), ignore)
    except CheckpointError as error:
        refusal = str(error)
    assert "'t5' has values too large for float16" in refusal
    assert refusal.count("too large") == 1


def traces_each_slot(path, runtime):
    with trace.recording() as events, runtime.transfer(RING) as transfer:
        transfer.copy(many_slots(path, 9).pieces(), ignore)
    copies, kernels = ([e for e in events if e[1] == track] for track in ("copies", "kernels"))
    assert len(copies) == len(kernels) == runtime.streams["copies"].submitted > 2
    for copy, kernel in zip(copies, kernels, strict=True):
        assert copy[2] < copy[3] <= kernel[2] < kernel[3]


SCENARIOS = (sees_finished_weights, outlives_the_ring, refuses_an_overflow, traces_each_slot)


def test_every_wait_is_needed(tmp_path):
    runs = [(scenario, stalled) for scenario in SCENARIOS for stalled in STREAMS]
    waits = set()
    for scenario, stalled in runs:
        with LateRuntime(stalled=stalled) as runtime:
            scenario(tmp_path / "data", runtime)
        waits |= runtime.waits
    source = inspect.getsource(pipeline) + inspect.getsource(slot)
    assert len(waits) == len(re.findall(r"\.(wait|synchronize)\(", source))

    def fails_without(wait, scenario, stalled):
        try:
            with LateRuntime(stalled=stalled, without=wait) as runtime:
                scenario(tmp_path / "data", runtime)
        except AssertionError:
            return True
        return False

    assert not [wait for wait in waits if not any(fails_without(wait, *run) for run in runs)]


def test_reading_copying_and_unpacking_overlap(tmp_path):
    """Kernel 1, copy 2 and read 5 meet at a barrier, which a serial pipeline would never pass."""
    meeting, calls = threading.Barrier(3, timeout=TIMEOUT_SECONDS), Counter()
    lock, run_reads = threading.Lock(), slot.CopyTable.run

    def arrive(job):
        with lock:
            calls[job] += 1
            is_due = calls[job] == {"kernels": 1, "copies": 2, "reads": 5}.get(job)
        if is_due:
            meeting.wait()

    def read(table, poll):
        arrive("reads")
        run_reads(table, poll)

    cases = many_slots(tmp_path / "data")
    pieces = cases.pieces()
    with LateRuntime() as runtime, mock.patch.object(slot.CopyTable, "run", read):
        runtime.before_work = arrive
        with runtime.transfer(RING) as transfer:
            transfer.copy(pieces, ignore)
    assert min(calls.values()) >= 5 and not meeting.broken
    assert not cases.wrong(tensors_of(pieces))


def test_small_tensors_share_one_copy_and_one_launch(tmp_path):
    cases = Cases(tmp_path / "data")
    for _ in range(2000):
        cases.add(cases.values((4, 32), torch.bfloat16))
    pieces = cases.pieces()
    with LateRuntime() as runtime, runtime.transfer(1 << 20) as transfer:
        transfer.copy(pieces, ignore)
    assert runtime.streams["copies"].submitted == runtime.streams["kernels"].submitted == 3
    assert not cases.wrong(tensors_of(pieces))


def test_a_large_piece_without_a_cast_needs_no_kernel(tmp_path):
    cases = Cases(tmp_path / "data")
    pieces = cases.add(cases.values((300, 100), torch.bfloat16)).pieces()
    with LateRuntime() as runtime, runtime.transfer(RING) as transfer:
        transfer.copy(pieces, ignore)
    assert runtime.streams["kernels"].submitted == 0
    assert not cases.wrong(tensors_of(pieces))


def test_slots_are_full_and_in_file_order(tmp_path):
    pieces = many_slots(tmp_path / "data").pieces()
    cargoes = list(pack(pieces[::-1], 4096))
    offsets = [part.source.offset for cargo in cargoes for part in cargo.parts]
    assert offsets == sorted(offsets)
    assert all(3900 < cargo.nbytes <= 4096 for cargo in cargoes[:-1])


def interrupt(path):
    signal.raise_signal(signal.SIGINT)


def shrink(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("stalled", STREAMS)
@pytest.mark.parametrize(
    ("mishap", "error"), [(interrupt, KeyboardInterrupt), (shrink, CheckpointError)]
)
def test_a_failure_leaves_nothing_running_or_held(tmp_path, mishap, error, stalled):
    pieces, counts = many_slots(tmp_path / "data").pieces(), []

    def advance(count):
        counts.append(count)
        if count and sum(map(bool, counts)) == 5:
            mishap(tmp_path / "data")

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with LateRuntime(stalled=stalled) as runtime, runtime.transfer(RING) as transfer:
            with pytest.raises(error) as raised:
                transfer.copy(pieces, advance)
            assert not any(stream.unfinished for stream in runtime.streams.values())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert runtime.most_pinned and not runtime.pinned_bytes
    assert not any(thread.is_alive() for thread in runtime.adopted)
    scratch = next(entry.locals["memory"] for entry in raised.traceback if entry.name == "copy")
    assert scratch.untyped_storage().nbytes() == 0


def test_a_fork_does_not_share_the_ring(tmp_path):
    with LateRuntime() as runtime, runtime.transfer(RING) as transfer:
        transfer.copy(many_slots(tmp_path / "data").pieces(), ignore)
        address, maps = transfer._slots[0].memory.data_ptr(), Path("/proc/self/smaps").read_text()
    regions = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", maps, re.M | re.S)
    (flags,) = (flags for a, b, flags in regions if int(a, 16) <= address < int(b, 16))
    assert "dc" in flags.split()


def test_a_full_device_gets_a_message(tmp_path):
    pieces = many_slots(tmp_path / "data").pieces()
    with (
        LateRuntime() as runtime,
        runtime.transfer(RING) as transfer,
        mock.patch("torch.empty", side_effect=torch.OutOfMemoryError),
        pytest.raises(CheckpointError, match=r"no room .* SHARDLOAD_RING_MIB"),
    ):
        transfer.copy(pieces, ignore)


def test_an_infinity_in_the_file_is_no_overflow(tmp_path):
    cases = Cases(tmp_path / "data").add(torch.tensor([torch.inf, -torch.inf, 1]), torch.float16)
    pieces = cases.pieces()
    with through_the_ring():
        move(pieces)
    assert not cases.wrong(tensors_of(pieces))


def test_targets_may_be_parameters_views_or_inference_tensors(tmp_path):
    cases = Cases(tmp_path / "data")
    values = cases.values((8, 8), torch.float32)
    source = cases.add(values).pieces()[0].source
    with torch.inference_mode():
        made_for_inference = torch.zeros(8, 8)
    targets = [torch.nn.Parameter(torch.zeros(8, 8)), torch.zeros(3, 8, 8)[1], made_for_inference]
    with through_the_ring():
        move([Piece.whole("weight", source, target) for target in [*targets, torch.zeros(8, 8)]])
    assert all(torch.equal(target, values) for target in targets)


def test_compute_steps_read_through_the_ring(tmp_path):
    cases = Cases(tmp_path / "data")
    values = cases.values((90, 70), torch.float32)
    target = torch.zeros(70, 90)
    with through_the_ring():
        move([Piece.whole("weight", cases.add(values).pieces()[0].source.permute((1, 0)), target)])
    assert torch.equal(target, values.T)


def test_a_model_loads_as_it_does_on_the_cpu(llama_original, llama_reference):
    with through_the_ring():
        whole = shardload.from_pretrained(llama_original, device="cpu")
    assert_close(whole(torch.tensor(TOKENS)), reference_logits(llama_reference))
    assert "pinned ring" in whole.load_report.backends["transfer"]
    assert re.fullmatch(r"[\d.]+ GB/s to cpu over threads", whole.load_report.backends["link"])

    options = {"group": shardload.ParallelGroup(1, 2), "device": "cpu", "dtype": "bfloat16"}
    with through_the_ring():
        actual = shardload.from_pretrained(llama_original, **options).state_dict()
    expected = shardload.from_pretrained(llama_original, **options).state_dict()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_the_self_test_passes_through_the_ring():
    with through_the_ring(1 << 20):
        result = run_self_test(torch.device("cpu"))
    assert "pinned ring" in result.backends["transfer"] and not result.wrong


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton can launch here")
def test_torch_unpacks_where_triton_cannot_launch(tmp_path):
    cases = many_slots(tmp_path / "data")
    pieces = cases.pieces()
    with LateRuntime() as runtime, runtime.transfer(RING, unpacking.Unpacker()) as transfer:
        transfer.copy(pieces, ignore)
    assert not cases.wrong(tensors_of(pieces))
    assert transfer.backends["unpack"].startswith("torch, because Triton cannot launch: Runtime")
