"""The native engine against torch. `make test-sanitizers` runs this file under ASan and UBSan."""

import itertools
import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardload import CheckpointError, _engine
from shardload.loader.dtypes import element_of
from shardload.loader.files import READ_PATH_VARIABLE, LocalFile
from shardload.loader.transfer import Piece, move
from shardload.loader.values import Stored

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
    move([Piece("x", value, target, start)])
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
        move([Piece.whole("x", lazy, target)])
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
    move([Piece.whole("x", stored(tmp_path / "data", source, misalignment=1), target)])
    assert_same_bits(target, source.to(target_dtype))


@pytest.mark.parametrize("order", [[0, 1], [1, 0]], ids=["copy step", "compute step"])
def test_a_cast_that_overflows_names_its_tensor(tmp_path, order):
    fine = stored(tmp_path / "fine", torch.tensor([[65519.0, torch.inf], [0, 1]]))
    large = stored(tmp_path / "large", torch.tensor([[1.0, -65520.0], [0, torch.nan]]))
    pieces = [
        Piece.whole(name, value.permute(order), torch.empty(2, 2, dtype=torch.float16))
        for name, value in [("fine", fine), ("large", large)]
    ]
    with pytest.raises(CheckpointError, match=r"'large'.*bfloat16") as caught:
        move(pieces)
    assert "'fine'" not in str(caught.value)


def test_more_files_than_are_opened_at_once(tmp_path):
    values = [stored(tmp_path / str(n), torch.tensor([float(n)])) for n in range(150)]
    target = torch.empty(150)
    move([Piece("x", value, target, (n,)) for n, value in enumerate(values)])
    assert target.tolist() == list(range(150))


EDGES = st.sampled_from([-(2**63), -1, 0, 1, 2, 7, 63, 64, 65, 2**31, 2**62, 2**63 - 1])


@settings(max_examples=500)
@given(changes=st.dictionaries(st.integers(0, _engine.TABLE_COLUMNS - 1), EDGES, min_size=1))
def test_no_table_reaches_outside_its_file_or_buffer(tmp_path, changes):
    (tmp_path / "data").write_bytes(b"\x01" * 64)
    table = np.array([[0, 0, 16, 0, 0, 16, 4, 8, 0, 0]], dtype=np.int64)
    table[0, list(changes)] = list(changes.values())
    memory = np.zeros(3 * 64, dtype=np.uint8)
    with open(tmp_path / "data") as file:
        arguments = [(file.fileno(), 64)], [(memory.ctypes.data + 64, 64)], 2, [MAP], False
        try:
            _engine.run(table, *arguments, lambda done: None)
        except ValueError:
            assert not memory.any()
    assert not memory[:64].any() and not memory[128:].any()


@pytest.mark.parametrize("path", ["MAP", "READ", "DIRECT"])
def test_a_file_that_shrank_is_an_error_and_no_signal(tmp_path, path):
    size = 12 << 20
    (tmp_path / "data").write_bytes(bytes(1 << 20))
    table = np.array([[0, 0, 0, 0, 0, 0, 1, size, 0, 0]], dtype=np.int64)
    memory = np.zeros(size, dtype=np.uint8)
    with open(tmp_path / "data") as file:
        files, buffers = [(file.fileno(), size)], [(memory.ctypes.data, size)]
        paths = [_engine.ReadPath[path]]
        outcome = _engine.run(table, files, buffers, 2, paths, True, lambda done: None)
    assert outcome.failed_file == 0 and "shrank" in outcome.failure


def test_ctrl_c_stops_a_long_run(tmp_path):
    """The table asks for 40 GB of copies; the signal comes with the first report of progress."""
    size, repeats = 4 << 20, 10_000
    (tmp_path / "data").write_bytes(bytes(size + 4096))
    rows = [[0, n % 2 * 4096 + n // 2 % 2, 0, 0, 0, 0, 1, size - 8, 0, 0] for n in range(repeats)]
    memory, progress = np.zeros(size, dtype=np.uint8), []

    def poll(done):
        progress.append(done)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(tmp_path / "data") as file, pytest.raises(KeyboardInterrupt):
        files, buffers = [(file.fileno(), size + 4096)], [(memory.ctypes.data, size)]
        _engine.run(np.array(rows, dtype=np.int64), files, buffers, 1, [MAP], False, poll)
    signal.signal(signal.SIGINT, previous)
    assert max(progress) < size * repeats / 2
