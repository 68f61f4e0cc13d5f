"""The CUDA pipeline, over a `torch.cuda` whose streams are threads."""

import os
import re
import signal
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardload
from fake_cuda import CPU, STREAMS, TIMEOUT_SECONDS, FakeCuda
from formula_cases import Matrix
from shardload import CheckpointError, _engine
from shardload.loader.core import trace
from shardload.loader.core.copies import Copy
from shardload.loader.core.files import READ_PATH_VARIABLE
from shardload.loader.storage.job import Field, Job
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.tools.selftest import run_self_test
from shardload.loader.transfer.backend import tables_of
from shardload.loader.transfer.cuda import launcher
from shardload.loader.transfer.cuda.ring_transfer import MANY_PARTS
from shardload.loader.transfer.moving import move, open_transfer, prepare_ring
from support import TOKENS, assert_close, reference_logits
from transfer_cases import FLOAT_PAIRS, SAME_PAIRS, UNTOUCHED, Cases, Filled, copy

RING = 32 << 10


@contextmanager
def transferring(advance=lambda _: None):
    reading = ReadContext()
    with open_transfer(CPU, reading, advance) as transfer:
        yield transfer
    reading.check_values()


def tensors_of(pieces):
    return [piece.tensor for piece in pieces]


def many_slots(path, count=40):
    cases = Cases(path)
    for _ in range(count):
        cases.add(cases.values((20, 32), torch.bfloat16), after=8)
    return cases


def many_parts(path):
    cases = Cases(path)
    for _ in range(2 * MANY_PARTS):
        cases.add(cases.values((2, 32), torch.bfloat16))
    return cases


@pytest.mark.parametrize("stalled", [None, *STREAMS])
@pytest.mark.parametrize("seed", range(3))
def test_random_pieces_arrive_bit_for_bit(tmp_path, seed, stalled):
    cases = Cases(tmp_path / "data", seed=seed).add_random(40, FLOAT_PAIRS + SAME_PAIRS)
    cases.add(cases.values((3, 5000), torch.float32), torch.bfloat16, 1, 1)  # Rows past a slot.
    cases.add(cases.values((100, 100), torch.float16))
    pieces, counts = cases.pieces(), []
    with (
        FakeCuda(seed=seed, stalled=stalled, late_caller=True) as cuda,
        transferring(counts.append) as transfer,
    ):
        transfer.start(pieces[:3])
        copy(transfer, pieces[:2:-1])
        assert not cases.wrong(cuda.streams["caller"].sees(tensors_of(pieces)))
    assert sum(counts) == sum(piece.source.nbytes for piece in pieces)
    assert cuda.most_pinned == RING


def sees_finished_weights(path, cuda):
    cases = many_slots(path)
    pieces = cases.pieces()
    for piece in pieces:  # As a fresh parameter may have a fill pending.
        cuda.current_stream().submit(lambda p=piece: p.tensor.view(torch.uint8).fill_(UNTOUCHED))
    with transferring() as transfer:
        copy(transfer, pieces)
        assert not cases.wrong(cuda.streams["caller"].sees(tensors_of(pieces)))


def outlives_the_ring(path, cuda):
    cases = many_slots(path, 5)
    pieces = cases.pieces()
    with transferring() as transfer:
        copy(transfer, pieces)
    assert not cases.wrong(cuda.streams["caller"].sees(tensors_of(pieces)))


def refuses_an_overflow(path, cuda):
    cases = many_slots(path, 5).add(torch.tensor([1.0, 1e5]), torch.float16)
    refusal = ""
    try:
        with transferring() as transfer:
            copy(transfer, cases.pieces())
    except CheckpointError as error:
        refusal = str(error)
    assert "'t5' has values too large for float16" in refusal
    assert refusal.count("too large") == 1


def traces_each_slot(path, cuda):
    with trace.recording() as events, transferring() as transfer:
        copy(transfer, many_slots(path, 9).pieces())
    copies, kernels = ([e for e in events if e[1] == track] for track in ("copies", "kernels"))
    assert len(copies) == len(kernels) == cuda.streams["copies"].blocks > 2
    for sent, kernel in zip(copies, kernels, strict=True):
        assert sent[2] < sent[3] <= kernel[2] < kernel[3]


SCENARIOS = (sees_finished_weights, outlives_the_ring, refuses_an_overflow, traces_each_slot)


def test_every_wait_is_needed(tmp_path):
    runs = [(scenario, stalled) for scenario in SCENARIOS for stalled in STREAMS]
    waits = set()
    for scenario, stalled in runs:
        with FakeCuda(late_caller=True, stalled=stalled) as cuda:
            scenario(tmp_path / "data", cuda)
        waits |= cuda.waits
    assert len(waits) == 7  # The six that the docs list, and the trace's.

    def fails_without(wait, scenario, stalled):
        try:
            with FakeCuda(late_caller=True, stalled=stalled, without=wait) as cuda:
                scenario(tmp_path / "data", cuda)
        except AssertionError:
            return True
        return False

    assert not [wait for wait in waits if not any(fails_without(wait, *run) for run in runs)]


@pytest.mark.parametrize("stalled", STREAMS)
def test_finish_leaves_no_work_on_any_stream(tmp_path, stalled):
    cases, computed = many_slots(tmp_path / "data"), []
    pieces = cases.pieces()
    with FakeCuda(stalled=stalled) as cuda, transferring() as transfer:
        with torch.cuda.stream(caller := cuda.streams["caller"]):
            copy(transfer, pieces[:20])
        caller.submit(lambda: computed.append("a step"))
        transfer.start(pieces[20:])
        transfer.finish()
        assert computed and not cases.wrong(tensors_of(pieces))


def test_reading_copying_and_unpacking_overlap(tmp_path):
    """Kernel 1, copy 2 and a later read meet at a barrier, which a serial pipeline never passes."""
    meeting, calls = threading.Barrier(3, timeout=TIMEOUT_SECONDS), Counter()
    lock = threading.Lock()

    def arrive(job):
        with lock:
            calls[job] += 1
            is_due = calls[job] == {"kernels": 1, "copies": 2, "later reads": 1}.get(job)
        if is_due:
            meeting.wait()

    def reading(offset):
        # By its place: the thread that reads the first slot may be the fifth to get here.
        if offset >= RING // 2:
            arrive("later reads")

    cases = many_slots(tmp_path / "data")
    pieces = cases.pieces(lambda path: Filled(path, reading))
    with FakeCuda() as cuda:
        cuda.before_work = arrive
        with transferring() as transfer:
            copy(transfer, pieces)
    assert min(calls.values()) >= 5 and not meeting.broken
    assert not cases.wrong(tensors_of(pieces))


def test_small_tensors_share_one_copy_and_one_launch(tmp_path):
    cases = Cases(tmp_path / "data")
    for _ in range(270):
        cases.add(cases.values((4, 32), torch.bfloat16))
    pieces = cases.pieces()
    with FakeCuda(256 << 10) as cuda, transferring() as transfer:
        copy(transfer, pieces)
    assert cuda.streams["copies"].blocks == cuda.streams["kernels"].blocks == 4
    assert not cases.wrong(tensors_of(pieces))


def test_a_large_piece_without_a_cast_needs_no_kernel(tmp_path):
    cases = Cases(tmp_path / "data")
    pieces = cases.add(cases.values((300, 100), torch.bfloat16)).pieces()
    with FakeCuda() as cuda, transferring() as transfer:
        copy(transfer, pieces)
    assert cuda.streams["kernels"].blocks == 0
    assert not cases.wrong(tensors_of(pieces))


def test_slots_are_full_and_in_file_order(tmp_path):
    pieces = many_slots(tmp_path / "data", 16).pieces()
    with Job(ReadContext(), lambda _: None) as job:
        ((table, _),) = tables_of(pieces[::-1], job)
    slots = _engine.pack(table.rows(), table.buffers, 4096, 512, False)
    offsets = [offset for packed in slots for offset in packed.fills[:, Field.SOURCE_OFFSET]]
    assert offsets == sorted(offsets)
    assert all(3800 < packed.end + len(packed.descriptors) <= 4096 for packed in slots[:-1])


def test_one_job_serves_all_slots_and_compute_steps(tmp_path):
    cases = many_slots(tmp_path / "data")
    pieces = cases.pieces()
    turned = Copy.whole("turned", pieces[0].source.permute((1, 0)), torch.empty(32, 20))
    opened = mock.patch.object(LocalFile, "opened", autospec=True, side_effect=LocalFile.opened)
    with FakeCuda(), opened as spy, trace.recording() as events:
        move([*pieces, turned], reading=ReadContext(threads=2))
    readers = [track for _, track, _, _ in events if track.startswith("reader")]
    assert spy.call_count == 1 and len(readers) > 10 and len(set(readers)) <= 2


def test_a_slow_slot_holds_up_no_read_for_the_next(tmp_path):
    """The first read ends only once four later ones have."""
    cases, reads, others_done = many_slots(tmp_path / "data"), iter(range(99)), threading.Event()

    def before_read(offset):
        if (number := next(reads)) == 4:
            others_done.set()
        assert number or others_done.wait(TIMEOUT_SECONDS)

    pieces = cases.pieces(lambda path: Filled(path, before_read))
    with FakeCuda():
        move(pieces)
    assert not cases.wrong(tensors_of(pieces))


@pytest.mark.parametrize("path", ["direct", "read"])
def test_cold_reads_go_straight_into_the_ring(tmp_path, monkeypatch, path):
    """Also parts for the staging, which must be aligned there and are not in the file."""
    monkeypatch.setenv(READ_PATH_VARIABLE, path)
    cases, reading = Cases(tmp_path / "data"), ReadContext()
    for rows, dtype in [
        (3000, None),
        (1, None),
        (300, torch.float32),
        (301, None),
        (300, None),
    ] * 2:
        cases.add(cases.values((rows, 333), torch.bfloat16), dtype)
    pieces = cases.pieces()
    with FakeCuda(16 << 20):
        move(pieces, reading=reading)
    assert not cases.wrong(tensors_of(pieces))
    assert reading.bytes_in_place > 0.97 * reading.bytes_by_path.total()


def test_no_load_waits_for_triton(tmp_path):
    """Here Triton does not start before the load has ended."""
    cases, ended = many_parts(tmp_path / "data"), threading.Event()
    pieces, matrix = cases.pieces(), Matrix("float8_e4m3fn", (40, 64), (8, 8))
    quantized, expected = matrix.piece(torch.bfloat16)
    slow = launcher.Launcher(torch.device("cpu"))
    with (
        FakeCuda(1 << 20, slow),
        mock.patch.object(launcher, "load_kernels", lambda: ended.wait(TIMEOUT_SECONDS)),
    ):
        backends = move([*pieces, quantized])
        ended.set()
        slow.compile_now()
    assert backends["unpack"] == "Triton; torch for 100%, while it started"
    assert not cases.wrong(tensors_of(pieces)) and torch.equal(quantized.tensor, expected)


def test_triton_starts_only_for_a_slot_of_many_parts(tmp_path):
    triton = launcher.Launcher(CPU)
    with FakeCuda(256 << 10, triton), mock.patch.object(triton, "start") as start:
        cases = many_slots(tmp_path / "few", 10)
        pieces = cases.add(cases.values((900, 100), torch.float32), torch.bfloat16).pieces()
        assert move(pieces)["unpack"] == "torch, because nothing needed Triton"
        assert not start.called and not cases.wrong(tensors_of(pieces))
        move(many_parts(tmp_path / "many").pieces())
        start.assert_called_once_with(launcher.COPY)


def test_the_ring_is_made_ready_in_the_background():
    entered = threading.Event()
    with FakeCuda() as cuda:
        torch.cuda.mem_get_info = lambda _: entered.wait(TIMEOUT_SECONDS)
        with prepare_ring(CPU) as ring:
            assert not cuda.pinned
            entered.set()
            assert ring.slots().nbytes == cuda.most_pinned == RING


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
        if len(counts) == 4:
            mishap(tmp_path / "data")

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with FakeCuda(late_caller=True, stalled=stalled) as cuda:
            with pytest.raises(error), transferring(advance) as transfer:
                copy(transfer, pieces)
            assert not any(stream.unfinished for stream in cuda.streams.values())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert cuda.most_pinned and not cuda.pinned
    assert not any(thread.is_alive() for thread in cuda.adopted)
    assert transfer._staging.untyped_storage().nbytes() == 0


def test_a_ring_that_may_not_be_pinned_still_works(tmp_path):
    cases = many_slots(tmp_path / "data")
    pieces = cases.pieces()
    with FakeCuda() as cuda:
        cuda.refuses_to_pin = True
        assert move(pieces)["transfer"].startswith("pageable ring")
    assert not cases.wrong(tensors_of(pieces)) and not cuda.bytes_from_pinned


def test_a_fork_does_not_share_the_ring():
    with FakeCuda(), prepare_ring(CPU) as ring:
        address, maps = ring.slots().data_ptr(), Path("/proc/self/smaps").read_text()
    regions = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", maps, re.M | re.S)
    (flags,) = (flags for a, b, flags in regions if int(a, 16) <= address < int(b, 16))
    assert "dc" in flags.split()


def test_a_full_device_gets_a_message(tmp_path):
    pieces = many_slots(tmp_path / "data").pieces()
    with (
        FakeCuda(),
        mock.patch("torch.empty", side_effect=torch.OutOfMemoryError),
        pytest.raises(CheckpointError, match=r"no memory .* SHARDLOAD_RING_MIB"),
    ):
        move(pieces)


def test_an_infinity_in_the_file_is_no_overflow(tmp_path):
    cases = Cases(tmp_path / "data").add(torch.tensor([torch.inf, -torch.inf, 1]), torch.float16)
    pieces = cases.pieces()
    with FakeCuda():
        move(pieces)
    assert not cases.wrong(tensors_of(pieces))


def test_targets_may_be_parameters_views_or_inference_tensors(tmp_path):
    cases = Cases(tmp_path / "data")
    values = cases.values((8, 8), torch.float32)
    source = cases.add(values).pieces()[0].source
    with torch.inference_mode():
        made_for_inference = torch.zeros(8, 8)
    targets = [torch.nn.Parameter(torch.zeros(8, 8)), torch.zeros(3, 8, 8)[1], made_for_inference]
    with FakeCuda():
        move([Copy.whole("weight", source, target) for target in [*targets, torch.zeros(8, 8)]])
    assert all(torch.equal(target, values) for target in targets)


def test_compute_steps_read_through_the_ring(tmp_path):
    cases = Cases(tmp_path / "data")
    values = cases.values((90, 70), torch.float32)
    target = torch.zeros(70, 90)
    with FakeCuda():
        move([Copy.whole("weight", cases.add(values).pieces()[0].source.permute((1, 0)), target)])
    assert torch.equal(target, values.T)


def test_a_model_loads_as_it_does_on_the_cpu(llama_original, llama_reference):
    with FakeCuda() as cuda:
        whole = shardload.from_pretrained(llama_original, device="cpu")
    assert_close(whole(torch.tensor(TOKENS)), reference_logits(llama_reference))
    assert cuda.bytes_from_pinned >= sum(weight.nbytes for weight in whole.parameters())
    assert "pinned ring" in whole.load_report.backends["transfer"]
    assert re.fullmatch(r"[\d.]+ GB/s to cpu over threads", whole.load_report.backends["link"])

    options = {"group": shardload.ParallelGroup(1, 2), "device": "cpu", "dtype": "bfloat16"}
    with FakeCuda():
        actual = shardload.from_pretrained(llama_original, **options).state_dict()
    expected = shardload.from_pretrained(llama_original, **options).state_dict()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_the_self_test_passes_through_the_ring():
    with FakeCuda(1 << 20):
        result = run_self_test(torch.device("cpu"))
    assert "pinned ring" in result.backends["transfer"] and not result.wrong


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton can launch here")
def test_torch_unpacks_where_triton_cannot_launch(tmp_path):
    cases = many_slots(tmp_path / "data")
    pieces = cases.pieces()
    with FakeCuda(triton=(failing := launcher.Launcher(CPU))), transferring() as transfer:
        failing.compile_now()
        copy(transfer, pieces)
    assert not cases.wrong(tensors_of(pieces))
    assert transfer.backends["unpack"].startswith("torch, because Triton cannot launch: Runtime")
