"""The native engine against torch. `make test-sanitizers` runs this file under ASan and UBSan."""

import contextlib
import itertools
import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fake_cuda import FakeCuda
from shardload import CheckpointError, _engine
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.files import READ_PATH_VARIABLE, InMemory
from shardload.loader.core.values import Stored
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.moving import move
from transfer_cases import FLOAT_PAIRS, SAME_PAIRS, Cases, Filled

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
PATHS = ["auto", "map", "read", "direct"]
MAP = _engine.ReadPath.MAP


def stored(path, tensor, misalignment=0):
    path.unlink(missing_ok=True)
    path.write_bytes(bytes(misalignment) + tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    element = element_of(tensor.dtype)
    return Stored(LocalFile.at(path), misalignment, tuple(tensor.shape), tensor.stride(), element)


def assert_same_bits(actual, expected):
    """Any NaN equals any other."""
    actual, expected = (
        t.masked_fill(t != t, 1).contiguous().reshape(-1) for t in (actual, expected)
    )
    assert (
        actual.view(torch.uint8).numpy().tobytes() == expected.view(torch.uint8).numpy().tobytes()
    )


@settings(max_examples=300)
@given(data=st.data())
def test_any_block_lands_where_torch_slicing_puts_it(tmp_path, monkeypatch, data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    monkeypatch.setenv(READ_PATH_VARIABLE, data.draw(st.sampled_from(PATHS)))
    shape = data.draw(st.lists(st.integers(1, 9), max_size=4))
    dtype = data.draw(st.sampled_from([*FLOATS, torch.int8, torch.int64]))
    target_dtype = data.draw(st.sampled_from(FLOATS)) if dtype in FLOATS else dtype
    expected = (torch.randn(shape, generator=torch.manual_seed(number(0, 99))) * 30).to(dtype)
    value = stored(tmp_path / "data", expected, misalignment=number(0, 9))
    order = data.draw(st.permutations(range(len(shape))))
    if data.draw(st.booleans()):
        value, expected = value.permute(order), expected.permute(order)
    for dim, size in enumerate(expected.shape):
        start = number(0, size - 1)
        length = number(1, size - start)
        value, expected = value.narrow(dim, start, length), expected.narrow(dim, start, length)

    start = tuple(number(0, 2) for _ in shape)
    sizes = [first + size + number(0, 2) for first, size in zip(start, value.shape, strict=True)]
    target = torch.full(sizes, 77, dtype=target_dtype)
    if data.draw(st.booleans()):
        target = target.permute(order).contiguous().permute(np.argsort(order).tolist())
    wanted = target.clone()
    wanted[tuple(slice(a, a + n) for a, n in zip(start, value.shape, strict=True))] = expected
    move([Copy("x", value, target, start)])
    assert_same_bits(target, wanted)


@pytest.mark.parametrize("path", PATHS)
def test_tensors_larger_than_a_task(tmp_path, monkeypatch, path):
    monkeypatch.setenv(READ_PATH_VARIABLE, path)
    source = torch.randn(3, 1_200_001, generator=torch.manual_seed(0))
    value = stored(tmp_path / "data", source, misalignment=3)
    tall = Stored(value.file, 3, (1_200_001, 3), (3, 1), value.element)
    pairs = [
        (value, source),
        (value.narrow(1, 5, 1_199_000), source[:, 5:1_199_005]),
        (tall.narrow(1, 1, 2), source.view(-1, 3)[:, 1:]),
        (value.permute([1, 0]), source.T),
    ]
    for (lazy, expected), dtype in itertools.product(pairs, [torch.float32, torch.bfloat16]):
        target = torch.empty(lazy.shape, dtype=dtype)
        move([Copy.whole("x", lazy, target)])
        assert torch.equal(target, expected.to(dtype))


@pytest.mark.parametrize(("dtype", "target_dtype"), list(itertools.permutations(FLOATS, 2)))
def test_casts_round_as_torch_does(tmp_path, dtype, target_dtype):
    """Every 16-bit value; for wider types, also the ties between them and their neighbours."""
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    if dtype.itemsize == 2:
        source = halves.view(dtype)
    else:
        exact = [halves.view(narrow).to(dtype) for narrow in FLOATS[:2]]
        ties = torch.cat([values[1:] / 2 + values[:-1] / 2 for values in exact])
        source = torch.cat([*exact, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])
    source = source[source.to(target_dtype).isinf() == source.isinf()]
    target = torch.empty(source.shape, dtype=target_dtype)
    move([Copy.whole("x", stored(tmp_path / "data", source, misalignment=1), target)])
    assert_same_bits(target, source.to(target_dtype))


@pytest.mark.parametrize("order", [[0, 1], [1, 0]], ids=["copy step", "compute step"])
def test_a_cast_that_overflows_names_its_tensor(tmp_path, order):
    fine = stored(tmp_path / "fine", torch.tensor([[65519.0, torch.inf], [0, 1]]))
    large = stored(tmp_path / "large", torch.tensor([[1.0, -65520.0], [0, torch.nan]]))
    pieces = [
        Copy.whole(name, value.permute(order), torch.empty(2, 2, dtype=torch.float16))
        for name, value in [("fine", fine), ("large", large)]
    ]
    with pytest.raises(CheckpointError, match=r"'large'.*bfloat16") as caught:
        move(pieces)
    assert "'fine'" not in str(caught.value)


def test_more_files_than_are_opened_at_once(tmp_path):
    values = [stored(tmp_path / str(n), torch.tensor([float(n)])) for n in range(150)]
    target = torch.empty(150)
    move([Copy("x", value, target, (n,)) for n, value in enumerate(values)])
    assert target.tolist() == list(range(150))


SOURCES = {
    "memory": lambda path: InMemory("memory", memoryview(path.read_bytes())),
    "fill": Filled,
}


@pytest.mark.parametrize("device", [contextlib.nullcontext, FakeCuda], ids=["cpu", "ring"])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_needs_no_descriptor(tmp_path, kind, device):
    cases, reading = (
        Cases(tmp_path / "data").add_random(60, FLOAT_PAIRS + SAME_PAIRS),
        ReadContext(),
    )
    pieces = cases.add(cases.values((300, 200), torch.float32)).pieces(SOURCES[kind])
    turned = Copy.whole("turned", pieces[-1].source.permute((1, 0)), torch.empty(200, 300))
    with device():
        move([*pieces, turned], reading=reading)
    assert not cases.wrong(piece.tensor for piece in pieces)
    assert torch.equal(turned.tensor, cases.expected[-1].T)
    assert reading.summary() == f"{kind} 100%"


@pytest.mark.parametrize(
    ("error", "seen"),
    [
        (ConnectionResetError("reset"), "the store cannot be read: reset"),
        (CheckpointError("its own words"), "^its own words$"),
    ],
)
def test_a_filler_that_fails_ends_the_load(tmp_path, error, seen):
    def fail(offset):
        raise error

    pieces = Cases(tmp_path / "data").add(torch.ones(3 << 20)).pieces(lambda p: Filled(p, fail))
    with pytest.raises(CheckpointError, match=seen):
        move(pieces)


@pytest.mark.parametrize("device", [contextlib.nullcontext, FakeCuda], ids=["cpu", "ring"])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_nan_is_found_wherever_it_lies(tmp_path, dtype, device):
    """In each lane of a vector, and before and after the aligned part of a row."""
    cases, found = Cases(tmp_path / "data"), []
    for position in range(200):
        values = torch.ones(200)
        values[position] = torch.nan
        cases.add(values.to(dtype), before=position % 3).add((-torch.ones(200)).to(dtype))
    pieces, reading = cases.pieces(), ReadContext(check=found.append)
    with device():
        move(pieces, reading=reading)
    reading.check_values()
    assert {e.name for e in found[0].out_of_range if e.has_nan} == {p.name for p in pieces[::2]}
    assert len(found[0].out_of_range) == 200 and not cases.wrong(p.tensor for p in pieces)


@contextlib.contextmanager
def job_on(path, size, cold_path=MAP, forced=False, threads=2):
    job = _engine.Job(threads)
    with open(path) as file:
        job.open_file(0, file.fileno(), size, cold_path, forced)
        try:
            yield job
        finally:
            job.stop()


def rows_of(*rows):
    return np.array([[*row, 0, 0, _engine.NONE, _engine.NONE] for row in rows], dtype=np.int64)


EDGES = st.sampled_from([-(2**63), -1, 0, 1, 2, 7, 63, 64, 65, 2**31, 2**62, 2**63 - 1])
CHANGES = st.dictionaries(st.integers(0, _engine.TABLE_COLUMNS - 1), EDGES, min_size=1, max_size=4)


def formula_of_bytes(rows, columns):
    codes = 0, int(_engine.Element.BYTE), _engine.Coding(1, [(8, [0])], 0, 0, []), False, (0, 1)
    decoder = _engine.Decoder(*codes, (1, 1), 0, [None] * 3, 1, 0, False, 0, False)
    return _engine.Formula(_engine.Matrix(decoder, (0, 0, rows, columns), False, [], (0, 0)))


@settings(max_examples=1000)
@given(changes=CHANGES, computed=st.booleans())
@example(changes={}, computed=True)
def test_no_table_reaches_outside_its_file_or_buffer(tmp_path, changes, computed):
    (tmp_path / "data").write_bytes(b"\x01" * 64)
    table = rows_of([0, 0, 16, 0, 0, 16, 4, 8])
    if computed:
        table[0, -3:] = _engine.Element.BF16, 0, 0
    table[0, list(changes)] = list(changes.values())
    memory = np.zeros(3 * 64, dtype=np.uint8)
    with job_on(tmp_path / "data", 64) as job:
        try:
            ticket = job.submit(table, [(memory.ctypes.data + 64, 64)], [formula_of_bytes(4, 8)])
            assert job.wait(ticket, 60)
        except ValueError:
            assert changes and not memory.any()
    assert not memory[:64].any() and not memory[128:].any()


@pytest.mark.parametrize("path", ["MAP", "READ", "DIRECT"])
def test_a_file_that_shrank_is_an_error_and_no_signal(tmp_path, path):
    size = 12 << 20
    (tmp_path / "data").write_bytes(bytes(1 << 20))
    table, memory = rows_of([0, 0, 0, 0, 0, 0, 1, size]), np.zeros(size, dtype=np.uint8)
    with (
        job_on(tmp_path / "data", size, _engine.ReadPath[path], forced=True) as job,
        pytest.raises(_engine.ReadError, match="shrank"),
    ):
        job.wait(job.submit(table, [(memory.ctypes.data, size)], []), 60)
    assert job.failed_source == 0


def test_ctrl_c_stops_a_long_run(tmp_path):
    """It asks for 40 GB of copies; the signal comes with the first report of progress."""
    size, repeats = 4 << 20, 10_000
    value, target = stored(tmp_path / "data", torch.ones(size // 4)), torch.empty(size // 4)
    reading = ReadContext(threads=1)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        sources = [value, value.narrow(0, 1, len(target) - 1)] * (repeats // 2)
        pieces = [Copy("x", source, target, (0,)) for source in sources]
        move(pieces, lambda _: os.kill(os.getpid(), signal.SIGINT), reading)
    signal.signal(signal.SIGINT, previous)
    assert reading.bytes_by_path.total() < size * repeats / 2
