"""Fetching ahead for code that reads one tensor after another, as other engines' loaders do."""

import bisect
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from shardload import _engine
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import LazyTensor
from shardload.loader.storage.fetch_budget import FetchBudget, host_bytes
from shardload.loader.storage.fetcher import Fetcher
from shardload.loader.storage.ranges import BEING_READ_AHEAD, remote_needs
from shardload.loader.storage.remote_file import Need


@contextmanager
def reading_ahead(tensors: Iterable[LazyTensor], local_world_size: int = 1) -> Iterator[None]:
    """Within this block, `move` and `read` take any part of `tensors` from what was fetched ahead.

    Give them in the order of their use. Any may be skipped, and one that is read out of order is
    only slower. This user's processes on this host that do the same share what they fetch.
    `local_world_size` of them are expected, and a late one is waited for, for a few seconds.
    """
    needs = [own for tensor in tensors if (own := remote_needs(tensor))]
    files = {file for own in needs for file, _, _ in own}
    if not files:
        yield
        return
    folder = min(str(file).rpartition("/")[0] for file in files)
    every = (need for own in needs for need in own)
    budget = FetchBudget.of(host_bytes(), local_world_size)
    with Fetcher(every, budget, folder, local_world_size) as fetcher:
        ahead = ReadAhead(fetcher, needs)
        try:
            BEING_READ_AHEAD.update(dict.fromkeys(files, ahead))
            yield
        finally:
            for file in files:
                BEING_READ_AHEAD.pop(file, None)
            ahead.close()


class ReadAhead:
    """Tells from a read how far the reader has come."""

    def __init__(self, fetcher: Fetcher, tensors: Sequence[Sequence[Need]]) -> None:
        self.fetcher, self._process = fetcher, os.getpid()
        self._lock, self._is_free = threading.RLock(), True
        self._starts: dict[ByteSource, list[tuple[int, int]]] = defaultdict(list)
        """Where the batches begin, each with its number. Scales and factors have no say."""
        batches: list[list[Need]] = []
        step = 2 * fetcher.budget.span_bytes
        for needs in tensors:
            largest = max(stop - start for _, start, stop in needs)
            minor = _hulls(need for need in needs if 4 * (need[2] - need[1]) < largest)
            for file, first, stop in (need for need in needs if 4 * (need[2] - need[1]) >= largest):
                for start in range(first, stop, step):
                    self._starts[file].append((start, len(batches)))
                    batches.append([(file, start, min(start + step, stop)), *minor])
        for starts in self._starts.values():
            starts.sort()
        self._batch = 0
        fetcher.plan(batches)

    @contextmanager
    def borrowed(self, needs: Sequence[Need]) -> Iterator[bool]:
        """Threads take turns. False for a read within a read, and for bytes that it lacks."""
        if self._process != os.getpid() or not self.fetcher.covers(needs):
            yield False
            return
        with self._lock:
            was_free, self._is_free = self._is_free, False
            try:
                yield was_free
            finally:
                self._is_free = was_free

    def close(self) -> None:
        with self._lock:
            self._is_free = False

    def reach(self, needs: Sequence[Need], poll: Callable[[], object]) -> None:
        if needs:
            file, start, _ = max(needs, key=lambda need: need[2] - need[1])
            if before := bisect.bisect(starts := self._starts[file], (start + 1,)):
                self._batch = starts[before - 1][1]
        self.fetcher.reach(self._batch, needs, poll)


def _hulls(needs: Iterable[Need]) -> list[Need]:
    """Neighbours as one, since a stack of experts has a scale for each."""
    hulls: list[Need] = []
    for file, start, stop in needs:
        if hulls and hulls[-1][0] is file and 0 <= start - hulls[-1][2] <= _engine.LARGEST_GAP:
            start = hulls.pop()[1]
        hulls.append((file, start, stop))
    return hulls
