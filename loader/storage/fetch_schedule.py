"""Who fetches which range into which slot, and when. Each rank works out the same answer.

The ranks use bytes in batches, which they all take in one order. A slot is given to a new fetch
only if its last use is in an earlier batch than the new fetch's first. So the earliest batch that
is unfinished never waits for a later one, and ranks cannot deadlock, however far they drift apart.
"""

import bisect
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardload import _engine
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.host import free_address_space, ranks_on_this_machine

FETCH_VARIABLE = "SHARDLOAD_FETCH_MB"

_DEFAULT_MB, _LEAST_MB = 512, 16
_SPAN_BYTES = 8 << 20
_FEWEST_SLOTS, _MOST_SLOTS = 16, 512
_PAGE = 4096


def host_bytes() -> int:
    text = os.environ.get(FETCH_VARIABLE, "").strip() or str(_DEFAULT_MB)
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < _LEAST_MB:
        raise UsageError(
            f"{FETCH_VARIABLE} is {quote(text)}; give a whole number of MB, from {_LEAST_MB} up"
        )
    # The weights and the threads' stacks need addresses too.
    return int(max(_LEAST_MB * 1e6, min(int(text) * 1e6, free_address_space() / 8)))


def own_bytes(local_world_size: int) -> int:
    """For a rank that fetches without the others."""
    return host_bytes() // ranks_on_this_machine(local_world_size)


def unplanned_requests(local_world_size: int) -> int:
    """How many of the engine's tasks may fetch for themselves at once, each into its scratch."""
    return max(1, min(32, own_bytes(local_world_size) // (2 * _engine.TASK_BYTES)))


class FetchBudget(NamedTuple):
    span_bytes: int
    """The longest range of one request, and the size of a slot."""
    slots: int
    threads: int
    """Of each rank's engine. Every one has a task's worth of scratch."""

    @classmethod
    def of(cls, nbytes: int, ranks: int = 1) -> "FetchBudget":
        """An eighth is for the engines' scratch, and a fifth of the rest for the HTTP client."""
        scratch = nbytes // 8
        pool = (nbytes - scratch) * 4 // 5
        span = min(_SPAN_BYTES, max(pool // _FEWEST_SLOTS // _PAGE, 1) * _PAGE)
        threads = max(1, round(scratch / ranks / _engine.TASK_BYTES))
        return cls(span, max(1, min(_MOST_SLOTS, pool // span)), threads)

    @property
    def batch_bytes(self) -> int:
        """What the engine takes at a time: so little that most slots are being fetched."""
        return self.span_bytes * max(1, self.slots // 10)


Range = tuple[str, int, int]
"""A file's name among the ranks, a start and a stop."""

FetchBatch = tuple[str, int]
"""A batch's name among the ranks. Their order is that of their names."""

_Use = tuple[int, int, int]
"""A rank, a start and a stop."""


@dataclass(eq=False)
class Fetch:
    number: int
    file: str
    start: int
    stop: int
    slot: int
    owner: int
    """The rank that fetches it. That one needs it too, so it cannot leave before it is fetched."""
    after: Mapping[int, int]
    """The `last_uses` of the slot's previous fetch."""
    last_uses: dict[int, int] = field(default_factory=dict)
    """For each rank that reads it, the number of the last batch in which it does."""


@dataclass
class Schedule:
    numbers: dict[FetchBatch, int]
    fetches: list[Fetch] = field(default_factory=list)
    held: dict[tuple[int, int], list[Fetch]] = field(default_factory=dict)
    """By rank and batch. If a batch needs more than all slots, its ranks fetch the rest alone."""


def merged(ranges: Iterable[Range]) -> list[Range]:
    """Sorted, and joined across the gaps that the engine reads across."""
    result: list[Range] = []
    for file, start, stop in sorted(ranges):
        if result and result[-1][0] == file and start - result[-1][2] <= _engine.LARGEST_GAP:
            result[-1] = file, result[-1][1], max(stop, result[-1][2])
        else:
            result.append((file, start, stop))
    return result


def make_schedule(
    needs: Mapping[int, Mapping[FetchBatch, Sequence[Range]]], span_bytes: int, slots: int
) -> Schedule:
    """`needs` has the merged ranges of each rank's batches."""
    batches = sorted({batch for of_rank in needs.values() for batch in of_rank})
    schedule = Schedule({batch: number for number, batch in enumerate(batches)})
    every = merged(r for of_rank in needs.values() for ranges in of_rank.values() for r in ranges)
    spans = [
        (file, first, min(first + span_bytes, stop))
        for file, start, stop in every
        for first in range(start, stop, span_bytes)
    ]
    uses: list[dict[int, list[_Use]]] = [defaultdict(list) for _ in batches]
    for rank in sorted(needs):
        for batch, ranges in needs[rank].items():
            for span, start, stop in _within(spans, ranges):
                uses[schedule.numbers[batch]][span].append((rank, start, stop))
    pool = _Pool(slots, uses)
    fetched: Counter[int] = Counter()
    for number, by_span in enumerate(uses):
        for span, users in sorted(by_span.items()):
            if span not in pool.resident:
                if (vacancy := pool.vacancy(by_span)) is None:
                    continue
                owner, start, stop = min(users, key=lambda use: fetched[use[0]])
                fetched[owner] += 1
                slot, after = vacancy
                pool.resident[span] = Fetch(
                    len(schedule.fetches), spans[span][0], start, stop, slot, owner, after
                )
                schedule.fetches.append(pool.resident[span])
            fetch = pool.resident[span]
            for rank, start, stop in users:
                # Only what is used while it has its slot: the span may be fetched again later.
                fetch.start, fetch.stop = min(fetch.start, start), max(fetch.stop, stop)
                if fetch.last_uses.get(rank) != number:
                    fetch.last_uses[rank] = number
                    schedule.held.setdefault((rank, number), []).append(fetch)
        pool.end_batch(by_span)
    return schedule


def _within(spans: Sequence[Range], ranges: Iterable[Range]) -> Iterator[tuple[int, int, int]]:
    """The parts of the ranges, each with the number of its span."""
    for file, start, stop in ranges:
        span = bisect.bisect(spans, (file, start + 1)) - 1
        while start < stop:
            end = min(stop, spans[span][2])
            yield span, start, end
            span, start = span + 1, end


class _Pool:
    """The slots, as they will be used. The one that has been free the longest is taken first."""

    def __init__(self, slots: int, uses: Sequence[Iterable[int]]) -> None:
        self.resident: dict[int, Fetch] = {}
        self._slots = slots
        self._free: deque[tuple[int, Mapping[int, int]]] = deque((n, {}) for n in range(slots))
        self._coming: dict[int, deque[int]] = defaultdict(deque)
        for batch, spans in enumerate(uses):
            for span in spans:
                self._coming[span].append(batch)

    def vacancy(self, in_use: Iterable[int]) -> tuple[int, Mapping[int, int]] | None:
        if not self._free and (idle := self.resident.keys() - in_use):
            self._evict_one_of(idle)
        return self._free.popleft() if self._free else None

    def end_batch(self, used: Iterable[int]) -> None:
        for span in sorted(used):
            self._coming[span].popleft()
            if not self._coming[span] and span in self.resident:
                self._evict_one_of([span])
        # Spans that wait for a later batch, as scales do, must leave room for fetching ahead.
        while len(self.resident) > self._slots * 2 // 3:
            self._evict_one_of(self.resident)

    def _evict_one_of(self, spans: Iterable[int]) -> None:
        latest = max(spans, key=lambda span: (next(iter(self._coming[span]), 0), span))
        fetch = self.resident.pop(latest)
        self._free.append((fetch.slot, fetch.last_uses))
