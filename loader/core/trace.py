"""A timeline of what this process did, in the JSON that Perfetto opens."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardload.loader.core.errors import redacted

Event = tuple[str, str, float, float]
"""Name, track, start and end, in seconds of `time.perf_counter`."""

_events: list[Event] | None = None

bytes_received = 0
"""From buckets and web servers. It moves while a load's own count waits for a whole request."""


def active() -> bool:
    return _events is not None


def record(name: str, track: str, start: float, end: float) -> None:
    if _events is not None:
        _events.append((redacted(name), track, start, end))


@contextmanager
def span(name: str, track: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        record(name, track, start, time.perf_counter())


@contextmanager
def recording(wanted: bool = True) -> Iterator[list[Event]]:
    """Gather events. When the block ends their times are the wall clock's, which ranks share."""
    global _events
    events: list[Event] = []
    _events = events if wanted else None
    try:
        yield events
    finally:
        _events = None
        shift = time.time() - time.perf_counter()
        events[:] = [
            (name, track, start + shift, end + shift) for name, track, start, end in events
        ]


def timeline(events_by_rank: Sequence[Sequence[Event]]) -> dict[str, Any]:
    """Each rank is a process, and each track one of its threads."""
    origin = min((event[2] for events in events_by_rank for event in events), default=0.0)
    entries: list[dict[str, Any]] = []
    for rank, events in enumerate(events_by_rank):
        process = {"pid": rank + 1}  # Perfetto takes 0 for the idle task.
        entries.append(
            {"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}} | process
        )
        threads: dict[str, dict[str, int]] = {}
        for name, track, start, end in events:
            if track not in threads:
                threads[track] = process | {"tid": 10_000 * (rank + 1) + len(threads)}
                entries.append(
                    {"ph": "M", "name": "thread_name", "args": {"name": track}} | threads[track]
                )
            times = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
            entries.append({"ph": "X", "name": name, **times, **threads[track]})
    return {"traceEvents": entries, "displayTimeUnit": "ms"}
