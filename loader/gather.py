"""Reading a few scattered bytes of a file on the engine's threads, without torch."""

from collections.abc import Callable, Sequence

import numpy as np

from shardload import _engine
from shardload.loader.errors import CheckpointError
from shardload.loader.files import ByteSource


def gather(
    file: ByteSource,
    ranges: Sequence[tuple[int, int, int, int]],
    cold_path: _engine.ReadPath,
    poll: Callable[[int], None] = lambda _: None,
) -> bytes:
    """The bytes of all ranges, each given as (offset, stride, number of runs, run length)."""
    rows, size = [], 0
    for offset, stride, count, run in ranges:
        rows.append((0, offset, stride, 0, size, run, count, run, 0, 0))
        size += count * run
    table = np.array(rows, dtype=np.int64).reshape(-1, _engine.TABLE_COLUMNS)
    sink = np.empty(size, dtype=np.uint8)
    with file.opened() as descriptor:
        files, buffers = [(descriptor, file.size)], [(sink.ctypes.data, size)]
        outcome = _engine.run(table, files, buffers, 1, [cold_path], False, poll)
    if outcome.failed_file >= 0:
        raise CheckpointError(f"{file} cannot be read: {outcome.failure}")
    return sink.tobytes()
