"""The native engine's caller: turns strided views of files into its table, and runs it."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np

from shardload import _engine
from shardload.loader import dtypes
from shardload.loader.dtypes import OVERFLOW_HEADING, ElementType, overflow_problem
from shardload.loader.errors import CheckpointError, refuse_if
from shardload.loader.files import ByteSource
from shardload.loader.launch import ranks_on_this_machine
from shardload.loader.transfer.pieces import Advance
from shardload.loader.transfer.reading import current_reading
from shardload.loader.values import Shape, Stored

Buffer = tuple[int, int]
"""The address and size in bytes of host memory, which the caller keeps alive."""

MAX_OPEN_FILES = 64  # Large models have more shards than some systems allow descriptors.
MAX_THREADS = 16  # Past this, memory bandwidth is the limit.

_FLOATS = {
    dtypes.FLOAT16: int(_engine.Element.FLOAT16),
    dtypes.BFLOAT16: int(_engine.Element.BFLOAT16),
    dtypes.FLOAT32: int(_engine.Element.FLOAT32),
    dtypes.FLOAT64: int(_engine.Element.FLOAT64),
}
_BYTE = int(_engine.Element.BYTE)


def reader_threads() -> int:
    """This rank's share of the cores. torch's own count is no guide: torchrun sets it to 1."""
    cores = len(os.sched_getaffinity(os.getpid()))  # Not this thread's: it may be bound to a node.
    return max(1, min(MAX_THREADS, cores // ranks_on_this_machine()))


class CopyTable:
    """Copies from files to host memory, gathered to be run at once."""

    def __init__(self) -> None:
        self._rows: dict[ByteSource, list[tuple[int, ...]]] = defaultdict(list)
        self._casts: dict[tuple[ByteSource, int], tuple[str, ElementType, ElementType]] = {}
        self._buffers: dict[Buffer, int] = {}

    def add(
        self,
        name: str,
        source: Stored,
        buffer: Buffer,
        offset: int,
        strides: Shape,
        element: ElementType,
    ) -> None:
        """Put `source` at byte `offset` of `buffer`, as `element`s that lie `strides` apart."""
        starts, source_step, target_step, extent = _geometry(
            source.shape, source.strides, source.element, strides, element
        )
        rows = self._rows[source.file]
        index = self._buffers.setdefault(buffer, len(self._buffers))
        for read_at, write_at in starts:
            if element is not source.element:
                self._casts[source.file, len(rows)] = name, source.element, element
            read_at, write_at = source.offset + read_at, offset + write_at
            rows.append((0, read_at, source_step, index, write_at, target_step, *extent))

    def run(self, advance: Advance) -> None:
        """Make the copies, on threads that inherit the calling thread's CPU affinity."""
        files = list(self._rows)
        overflows = []
        for first in range(0, len(files), MAX_OPEN_FILES):
            overflows += self._run_files(files[first : first + MAX_OPEN_FILES], advance)
        refuse_if(list(dict.fromkeys(overflows)), OVERFLOW_HEADING)

    def _run_files(self, files: Sequence[ByteSource], advance: Advance) -> list[str]:
        counts = [len(self._rows[file]) for file in files]
        table = np.array([row for file in files for row in self._rows[file]], dtype=np.int64)
        table[:, 0] = np.repeat(np.arange(len(files)), counts)
        reported = 0

        def poll(done: int) -> None:
            nonlocal reported
            advance(done - reported)
            reported = done

        # `closing`: an OSError from `advance` must not reach the files and be blamed on one.
        with closing(ExitStack()) as stack:
            opened = [(stack.enter_context(file.opened()), file.size) for file in files]
            reading = current_reading()
            paths = [reading.cold_path(f, fd) for f, (fd, _) in zip(files, opened, strict=True)]
            buffers, forced = list(self._buffers), reading.forced is not None
            outcome = _engine.run(table, opened, buffers, reader_threads(), paths, forced, poll)
            if outcome.failed_file >= 0:
                failed = files[outcome.failed_file]
                raise CheckpointError(f"{failed} cannot be read: {outcome.failure}")
        reading.account(outcome.reads)
        firsts = [0, *itertools.accumulate(counts)]
        owners = ((int(table[row, 0]), row) for row in outcome.overflowed)
        return [
            overflow_problem(*self._casts[files[file], row - firsts[file]]) for file, row in owners
        ]


@functools.lru_cache(maxsize=256)  # Thousands of experts share a few shapes.
def _geometry(
    shape: Shape, source: Shape, stored: ElementType, target: Shape, held: ElementType
) -> tuple[list[tuple[int, int]], int, int, tuple[int, ...]]:
    """A row of the table has two dimensions, so a copy takes one for each index of any others.

    Returns the source and target offset of each row, then the strides and extent that they share.
    """
    axes = _merged_axes(shape, source, target)
    run = axes.pop()[0] if axes and axes[-1][1:] == (1, 1) else 1
    count, source_step, target_step = axes.pop() if axes else (1, 0, 0)
    starts = [(0, 0)]
    for size, source_stride, target_stride in axes:
        read_step, write_step = source_stride * stored.size, target_stride * held.size
        starts = [(r + n * read_step, w + n * write_step) for r, w in starts for n in range(size)]
    as_bytes = (count, run * stored.size, _BYTE, _BYTE)
    extent = as_bytes if held is stored else (count, run, _FLOATS[stored], _FLOATS[held])
    return starts, source_step * stored.size, target_step * held.size, extent


def _merged_axes(shape: Shape, source: Shape, target: Shape) -> list[tuple[int, int, int]]:
    """(size, source stride, target stride) of as few axes as describe the same copy."""
    axes: list[tuple[int, int, int]] = []
    for size, source_stride, target_stride in zip(shape, source, target, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1:] == (size * source_stride, size * target_stride):
            size *= axes.pop()[0]
        axes.append((size, source_stride, target_stride))
    return axes
