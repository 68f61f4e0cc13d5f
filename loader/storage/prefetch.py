"""Filling the page cache while a process does something else, such as importing or planning."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Self

import numpy as np

from shardload import _engine
from shardload._engine import NONE, TABLE_COLUMNS
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource
from shardload.loader.core.host import available_bytes
from shardload.loader.core.values import LazyTensor
from shardload.loader.storage.job import BYTE, MAX_OPEN_FILES, Job
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.read_context import ReadContext

BLOCK_BYTES = _engine.TASK_BYTES
_WINDOW_BYTES = 512 << 20
_NEEDED_SHARE = 0.98
_THREADS = 16  # A page fault asks the disk for 2 MiB, and a fast disk wants 32 MiB in flight.


class Prefetch:
    """Reads local files on the engine's threads, until it is stopped or its `with` block ends.

    It raises nothing: the read that needs the bytes reports what is wrong with them.
    """

    def __init__(self) -> None:
        self._job: Job | None = None
        self._running = ExitStack()
        self._asked: dict[ByteSource, set[int]] = defaultdict(set)
        with suppress(CheckpointError):
            reading = ReadContext(_THREADS)
            if reading.forced is None:  # Else the user has said how to read.
                self._job = self._running.enter_context(Job(reading, lambda _: None, traced=False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def files(self) -> Iterable[ByteSource]:
        """Those on which it has begun."""
        return self._asked.keys()

    def stop_unless_needed(self, values: Iterable[LazyTensor]) -> None:
        """It keeps the disk busier than threads that also copy, but may read for nothing."""
        asked = sum(min(len(s) * BLOCK_BYTES, file.size) for file, s in self._asked.items())
        is_needed = asked and sum(v.stored_bytes() for v in values) >= asked * _NEEDED_SHARE
        if not (is_needed and all(map(_stays_cached, self._asked))):
            self.stop()

    def stop(self) -> None:
        self._job = None
        with suppress(CheckpointError):
            self._running.close()

    def add_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """Start on its tensors, in the order in which a load reads them."""
        files = sorted((f for f in checkpoint.files if isinstance(f, LocalFile)), key=str)
        # The job would make the caller wait before it opened more.
        spans: dict[ByteSource, list[range]] = {f: [] for f in files[:MAX_OPEN_FILES] if _cold(f)}
        # The cache must hold the files beside weights of their size.
        if spans and sum(file.size for file in files) <= available_bytes() / 2:
            for value in checkpoint.tensors.values():
                for part in value.stored_parts():
                    if part.file in spans:
                        spans[part.file].append(range(part.offset, part.offset + part.span))
            for file, ranges in spans.items():
                self._add(file, ranges)
        return self

    def add_following(self, value: LazyTensor) -> None:
        """Start on it and what follows, for a caller that takes tensors in about file order."""
        for part in value.stored_parts():
            if isinstance(file := part.file, LocalFile) and (file in self._asked or _cold(file)):
                self._add(file, [range(part.offset, part.offset + part.span + _WINDOW_BYTES)])

    def _add(self, file: ByteSource, ranges: Iterable[range]) -> None:
        if not self._job:
            return
        starts = {
            start
            for each in ranges
            for start in range(
                each.start - each.start % BLOCK_BYTES, min(each.stop, file.size), BLOCK_BYTES
            )
        } - self._asked[file]
        if not starts:
            return
        self._asked[file] |= starts
        # Copies without a buffer bring their bytes into the cache, and nowhere else.
        source = self._job.number_of(file)
        rows = [
            (source, at, 0, NONE, 0, 0, 1, min(BLOCK_BYTES, file.size - at), BYTE, BYTE, NONE, NONE)
            for at in starts
        ]
        try:
            self._job.submit(np.array(rows, dtype=np.int64).reshape(-1, TABLE_COLUMNS), [])
        except CheckpointError:
            self.stop()


def _stays_cached(file: ByteSource) -> bool:
    """A network or FUSE mount may cache nothing, and would then send each byte twice."""
    with suppress(CheckpointError), file.opened() as descriptor:
        return isinstance(descriptor, int) and not _engine.has_slow_faults(descriptor)
    return False


def _cold(file: LocalFile) -> bool:
    """By one page near its end, where neither a header's read nor a prefetch has begun."""
    with suppress(CheckpointError), file.opened() as descriptor:
        return not _engine.is_cached(descriptor, file.size, file.size * 7 // 8)
    return False
