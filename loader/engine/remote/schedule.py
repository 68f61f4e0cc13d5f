"""Who fetches which range into which slot, and when. Each rank works out the same answer.

The ranks use bytes in waves, which they all take in one order. A slot is given to a new fetch
only if its last use is in an earlier wave than the new fetch's first. So the earliest wave that
is unfinished never waits for a later one, and ranks cannot deadlock, however far they drift apart.
"""

import bisect
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardload import _engine

Range = tuple[str, int, int]
"""A file's name among the ranks, a start and a stop."""

Wave = tuple[str, int]
"""A wave's name among the ranks. Their order is that of their names."""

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
    """For each rank that reads it, the number of the last wave in which it does."""


@dataclass
class Schedule:
    numbers: dict[Wave, int]
    fetches: list[Fetch] = field(default_factory=list)
    held: dict[tuple[int, int], list[Fetch]] = field(default_factory=dict)
    """By rank and wave. If a wave needs more than all slots, its ranks fetch the rest alone."""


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
    needs: Mapping[int, Mapping[Wave, Sequence[Range]]], span_bytes: int, slots: int
) -> Schedule:
    """`needs` has the merged ranges of each rank's waves."""
    waves = sorted({wave for of_rank in needs.values() for wave in of_rank})
    schedule = Schedule({wave: number for number, wave in enumerate(waves)})
    every = merged(r for of_rank in needs.values() for ranges in of_rank.values() for r in ranges)
    spans = [
        (file, first, min(first + span_bytes, stop))
        for file, start, stop in every
        for first in range(start, stop, span_bytes)
    ]
    uses: list[dict[int, list[_Use]]] = [defaultdict(list) for _ in waves]
    for rank in sorted(needs):
        for wave, ranges in needs[rank].items():
            for span, start, stop in _within(spans, ranges):
                uses[schedule.numbers[wave]][span].append((rank, start, stop))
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
        pool.end_wave(by_span)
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
        for wave, spans in enumerate(uses):
            for span in spans:
                self._coming[span].append(wave)

    def vacancy(self, in_use: Iterable[int]) -> tuple[int, Mapping[int, int]] | None:
        if not self._free and (idle := self.resident.keys() - in_use):
            self._evict_one_of(idle)
        return self._free.popleft() if self._free else None

    def end_wave(self, used: Iterable[int]) -> None:
        for span in sorted(used):
            self._coming[span].popleft()
            if not self._coming[span] and span in self.resident:
                self._evict_one_of([span])
        # Spans that wait for a later wave, as scales do, must leave room for fetching ahead.
        while len(self.resident) > self._slots * 2 // 3:
            self._evict_one_of(self.resident)

    def _evict_one_of(self, spans: Iterable[int]) -> None:
        latest = max(spans, key=lambda span: (next(iter(self._coming[span]), 0), span))
        fetch = self.resident.pop(latest)
        self._free.append((fetch.slot, fetch.last_uses))
