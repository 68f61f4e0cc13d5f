"""Reading a few scattered bytes of a file on the engine's threads, without torch."""

from collections.abc import Sequence

import numpy as np

from shardload._engine import NONE, TABLE_COLUMNS, ReadPath
from shardload.loader.core.files import ByteSource
from shardload.loader.engine.job import Advance, Job
from shardload.loader.engine.reading import Reading
from shardload.loader.engine.table import BYTE


def gather(
    file: ByteSource,
    ranges: Sequence[tuple[int, int, int, int]],
    cold_path: ReadPath,
    advance: Advance = lambda _: None,
) -> bytes:
    """The bytes of all ranges, each given as (offset, stride, number of runs, run length)."""
    sink = np.empty(sum(count * run for _, _, count, run in ranges), dtype=np.uint8)
    with Job(Reading(1, forced=None, cold_paths={file: cold_path}), advance, traced=False) as job:
        rows, size, source = [], 0, job.number_of(file)
        for offset, stride, count, run in ranges:
            rows.append((source, offset, stride, 0, size, run, count, run, BYTE, BYTE, NONE, NONE))
            size += count * run
        table = np.array(rows, dtype=np.int64).reshape(-1, TABLE_COLUMNS)
        job.wait(job.submit(table, [(sink.ctypes.data, size)]))
    return sink.tobytes()
