"""One reader's way through remote files: its requests ahead, its waits, and its reads."""

import bisect
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardload import _engine
from shardload.loader.core import trace
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource, Filler, cache_folder
from shardload.loader.storage import cache
from shardload.loader.storage.blocks import CannotStore, LocalBlocks, blocks_of, runs
from shardload.loader.storage.fetch_budget import FetchBudget
from shardload.loader.storage.fetch_buffer import FetchBuffer, Span
from shardload.loader.storage.remote_file import BLOCK_BYTES, Need, RemoteFile

PATIENCE_SECONDS = 30.0
"""A reader that has waited so long for another process, with no progress, goes on alone."""

_LOOK_SECONDS, _POLL_SECONDS = 0.01, 0.05
_MOST_REQUESTS_FOR_A_SPAN = 256  # Something keeps emptying it, such as a disk that loses writes.


@dataclass
class _State:
    """Of a span that is wanted now."""

    place: LocalBlocks | None = None
    requests: dict[futures.Future[None], range] = field(default_factory=dict)
    is_asked_for: bool = False
    is_ready: bool = False
    is_stopped: bool = False


class Fetcher:
    """A `with` block for one thread, which calls `plan` and then `reach`.

    A gap in the plan costs only time: what has not been fetched ahead is fetched when it is read.
    """

    def __init__(
        self, needs: Iterable[Need], budget: FetchBudget, name: str | None = None, expected: int = 1
    ) -> None:
        """Readers with one `name` share their slots. `expected` of them are about to start."""
        self.budget, self._meeting = budget, (name, expected)
        self._wanted = _wanted_blocks(needs)
        self._addresses = {file: np.zeros(len(own), "u8") for file, own in self._wanted.items()}
        self._entries: dict[RemoteFile, LocalBlocks] = {}
        self._sums: dict[RemoteFile, NDArray[np.uint64]] = {}
        self._buffer: FetchBuffer | None = None
        self._uses: list[Span] = []
        self._first_uses: list[int] = []
        self._last_uses: dict[Span, list[int]] = defaultdict(list)
        """Of each visit to a span."""
        self._parts: dict[Span, cache.Wanted] = {}
        """The blocks for each visit, where there are several."""
        self._urgent: dict[Span, Span] = {}
        self._states: dict[Span, _State] = {}
        self._window: list[Span] = []
        self._position: tuple[int, list[Span]] | None = None
        self._running: set[futures.Future[None]] = set()
        self._finished = threading.Event()
        self._is_alone = False
        self.was_cached = False
        """Whether the disk cache had everything at the start. Then nothing needs a plan."""
        self._sizes: list[int] = []
        self._most_requests = 2 * budget.slots if budget.ranks > 1 else budget.slots
        self._threads = futures.ThreadPoolExecutor(self._most_requests, "fetch")

    def __enter__(self) -> Self:
        with ExitStack() as self._opened:
            if cache_folder():
                self._entries = self._opened.enter_context(cache.open_entries(self._wanted))
            for file, entry in self._entries.items():
                self._sums[file] = entry.marks(range(len(self._wanted[file]))).copy()
            self.was_cached = self.has_cached_all()
            self._open_buffer(*self._meeting)
            self._opened = self._opened.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._opened:
            self._drop(list(self._states))
            self._threads.shutdown()
            if self._buffer:
                self._buffer.close()
        if kind is None:
            for file in self._wanted:
                file.require_same_samples()

    def covers(self, needs: Iterable[Need]) -> bool:
        return all(
            isinstance(file, RemoteFile)
            and file in self._wanted
            and self._wanted[file][start // BLOCK_BYTES : -(-stop // BLOCK_BYTES)].all()
            for file, start, stop in needs
        )

    def everything(self) -> list[Need]:
        """The wanted blocks in file order, cut where the spans are."""
        step = self.budget.span_bytes
        return [
            (file, max(at, run.start * BLOCK_BYTES), min(at + step, stop))
            for file, own in self._wanted.items()
            for run in runs(own)
            for stop in [min(run.stop * BLOCK_BYTES, file.size)]
            for at in range(run.start * BLOCK_BYTES // step * step, stop, step)
        ]

    def caches_all(self) -> bool:
        return len(self._entries) == len(self._wanted)

    def has_cached_all(self) -> bool:
        return self.caches_all() and all(
            self._sums[f][own].all() for f, own in self._wanted.items()
        )

    @property
    def bytes_fetched(self) -> int:
        return sum(self._sizes)

    def summary(self) -> str:
        ranks = self._buffer.arrivals if self._buffer else 1
        shared = f", shared among {ranks} ranks" if ranks > 1 else ""
        cached = ", through the disk cache" if self._entries else shared
        return f"{self.bytes_fetched / 1e6:,.1f} MB in {len(self._sizes):,} requests{cached}"

    def plan(self, batches: Iterable[Iterable[Need]]) -> None:
        """What is needed in which order. From now on, others keep the first spans for this one."""
        gap = self.budget.slots * self.budget.ranks // 2
        parts: dict[Span, list[range]] = defaultdict(list)
        for needs in batches:
            spans = self._cut(needs)
            # Small tensors follow each other in one span, which counts as one use.
            goes_on = bool(spans and self._uses and next(iter(spans))[:2] == self._uses[-1][:2])
            del self._uses[len(self._uses) - goes_on :]
            self._first_uses.append(first := len(self._uses))
            for span, blocks in spans.items():
                if (last_uses := self._last_uses[span]) and first - last_uses[-1] <= gap:
                    last_uses.pop()
                parts[visit := span._replace(visit=len(last_uses))] += blocks
                last_uses.append(len(self._uses))
                self._uses.append(visit)
        for visit, blocks in parts.items():
            if len(self._last_uses[visit._replace(visit=0)]) > 1:
                self._parts[visit] = _mask(self._blocks_in(visit), blocks)
        self._move_window(0, [])
        if self._buffer:
            self._buffer.arrive()

    def reach(self, batch: int, needs: Sequence[Need], poll: Callable[[], object]) -> None:
        """Give up the earlier batches' bytes, which nothing may still read, and wait for these."""
        use = self._first_uses[batch]
        self._urgent = {span: self._visit(span, use) for span in self._cut(needs)}
        self._move_window(use, urgent := list(self._urgent.values()))
        seen, polled_at = None, (progressed_at := time.monotonic())
        while True:
            self._finished.clear()
            self._settle()
            waiting = next((span for span in urgent if not self._has_arrived(span, urgent)), None)
            self._ask_ahead()
            if not waiting:
                return
            self._finished.wait(_LOOK_SECONDS)
            if (now := time.monotonic()) - polled_at > _POLL_SECONDS:
                poll()
                polled_at, progress = now, (waiting, self._absent(waiting).sum())
                if self._running or progress != seen:
                    seen, progressed_at = progress, now
                elif now - progressed_at > PATIENCE_SECONDS:
                    self._go_alone()

    def open(self, job: _engine.Job, number: int, file: ByteSource, fill: Filler) -> object:
        """Let the engine read the blocks where they lie. Keep the result for as long as `fill`."""
        if not isinstance(file, RemoteFile) or file not in self._wanted:
            return None
        if entry := self._entries.get(file):
            table, on_disk = self._sums[file], (entry.descriptor, entry.seed or 0)
            job.open_cached(number, file.size, (table.ctypes.data, table.nbytes), fill, *on_disk)
        elif self._buffer:
            table = self._addresses[file]
            job.open_buffered(number, file.size, (table.ctypes.data, table.nbytes), fill)
        else:
            return None
        return (table,)

    def fill(self, file: ByteSource, direct: Filler, offset: int, target: memoryview) -> None:
        """A `Filler`. What the spans of this batch lack, it gets from `direct`."""
        assert isinstance(file, RemoteFile)
        done, lacking, step = 0, 0, self.budget.span_bytes
        while done < target.nbytes:
            stop = min(target.nbytes, done + step - (offset + done) % step)
            span = Span(file, (offset + done) // step)
            state = self._states.get(self._urgent.get(span, span))
            place = state.place if state and state.is_ready else None
            if place and place.read(offset + done, target[done:stop]):
                if lacking < done:
                    direct(offset + lacking, target[lacking:done])
                lacking = stop
            done = stop
        if lacking < done:
            direct(offset + lacking, target[lacking:])

    def _cut(self, needs: Iterable[Need]) -> dict[Span, list[range]]:
        """The spans that they touch, each with the blocks of those needs."""
        step, spans = self.budget.span_bytes, defaultdict(list)
        for file, start, stop in needs:
            if isinstance(file, RemoteFile) and start < stop:
                for number in range(start // step, -(-stop // step)):
                    spans[Span(file, number)].append(blocks_of(start, stop))
        return spans

    def _visit(self, span: Span, use: int) -> Span:
        last_uses = self._last_uses[span]
        return span._replace(
            visit=bisect.bisect_left(last_uses, use, hi=max(0, len(last_uses) - 1))
        )

    def _blocks_in(self, span: Span) -> range:
        count = self.budget.span_bytes // BLOCK_BYTES
        return range(len(self._wanted[span.file]))[span.number * count : (span.number + 1) * count]

    def _move_window(self, use: int, urgent: list[Span]) -> None:
        """It reaches further than a reader can get ahead, so that none drops what another needs."""
        if self._position == (use, urgent):
            return
        self._position, length = (use, urgent), 3 * self.budget.slots * self.budget.ranks
        window = dict.fromkeys(urgent + self._uses[use : use + 8 * length])
        self._window = list(itertools.islice(window, len(urgent) + length))
        self._drop(self._states.keys() - self._window)
        self._want_window()

    def _want_window(self) -> None:
        for span in self._window:
            if span not in self._states:
                self._states[span] = _State()
                if self._buffer and span.file not in self._entries:
                    self._buffer.want(span)

    def _drop(self, spans: Iterable[Span]) -> None:
        dropped = {span: self._states.pop(span) for span in spans}
        begun = []
        for state in dropped.values():
            state.is_stopped = True
            self._running.difference_update(state.requests)
            for request, blocks in state.requests.items():
                if state.place and request.cancel():
                    state.place.unclaim(blocks)
                else:
                    begun.append(request)
        futures.wait(begun)  # They must not write to a slot that has passed to another span.
        for span in dropped:
            blocks = self._blocks_in(span)
            self._addresses[span.file][blocks.start : blocks.stop] = 0
            if self._buffer:
                self._buffer.release(span)

    def _has_arrived(self, span: Span, urgent: list[Span]) -> bool:
        """Also true if it cannot be fetched ahead."""
        if (state := self._states[span]).is_ready:
            return True
        if not self._ask(span):
            if not self._buffer or not self._buffer.is_full_of_own_spans():
                return not self._buffer
            later = [s for s in self._window if self._states[s].place and s not in urgent]
            self._drop(later[-1:])
            self._ask(span)
            self._want_window()
            return not later
        if self._absent(span).any() and len(state.requests) < _MOST_REQUESTS_FOR_A_SPAN:
            return False
        assert state.place
        blocks = self._blocks_in(span)
        marks, where = state.place.marks(blocks), slice(blocks.start, blocks.stop)
        if span.file in self._entries:
            self._sums[span.file][where] = marks
        elif self._buffer:
            with suppress(OSError):  # Out of addresses. Then `fill` reads the slot.
                first = self._buffer.address_of(state.place.origin + blocks.start * BLOCK_BYTES)
                addresses = first + np.arange(len(blocks), dtype="u8") * BLOCK_BYTES
                self._addresses[span.file][where] = addresses * marks
        state.is_ready = True
        return True

    def _absent(self, span: Span) -> NDArray[np.bool_]:
        blocks, place = self._blocks_in(span), self._states[span].place
        wanted = self._parts.get(span, self._wanted[span.file][blocks.start : blocks.stop])
        return wanted & (place.marks(blocks) == 0) if place else wanted

    def _ask_ahead(self) -> None:
        """In order, so that no span takes the slot of one that is needed before it."""
        for span in self._window[: self.budget.slots * self.budget.ranks]:
            if len(self._running) >= self._most_requests:
                break
            if not self._states[span].is_asked_for and not self._ask(span):
                break

    def _ask(self, span: Span) -> bool:
        """Request the wanted blocks that nobody has or is fetching. False if there is no slot."""
        state = self._states[span]
        state.place = state.place or self._entries.get(span.file)
        state.place = state.place or (self._buffer.place(span) if self._buffer else None)
        if not state.place:
            return False
        state.is_asked_for = True
        if self._running.isdisjoint(state.requests):
            for absent in runs(self._absent(span), self._blocks_in(span).start):
                for blocks in [absent] if self._is_alone else state.place.claim(absent):
                    request = self._threads.submit(self._fetch, state, blocks)
                    state.requests[request] = blocks
                    self._running.add(request)
                    request.add_done_callback(lambda _: self._finished.set())
        return True

    def _fetch(self, state: _State, blocks: range) -> None:
        assert state.place
        began, stop = time.perf_counter(), min(blocks.stop * BLOCK_BYTES, state.place.file.size)
        self._sizes.append(nbytes := stop - blocks.start * BLOCK_BYTES)
        try:
            state.place.fetch(blocks, lambda: state.is_stopped)
        finally:
            state.place.unclaim(blocks)
            track = threading.current_thread().name.replace("fetch_", "request ")
            trace.record(f"fetch {nbytes / 1e6:.1f} MB", track, began, time.perf_counter())

    def _settle(self) -> None:
        for request in [request for request in self._running if request.done()]:
            if not isinstance(error := request.exception(), CannotStore):
                request.result()
                self._running.discard(request)
            elif request in self._running:
                if not self._entries:
                    raise CheckpointError(f"there is no memory to fetch into: {error}")
                cache.warn(error)
                self._drop(list(self._states))
                self._entries = {}
                self._want_window()
                return

    def _go_alone(self) -> None:
        self._drop(list(self._states))
        if self._buffer:
            self._buffer.close()
        self._is_alone = True
        self._open_buffer(None, 1)
        self._want_window()

    def _open_buffer(self, name: str | None, expected: int) -> None:
        """Alone if it cannot be shared. With none at all, the engine's threads fetch."""
        self._buffer = None
        for attempt in dict.fromkeys([name, None]):
            with suppress(OSError):
                self._buffer = FetchBuffer(self.budget, attempt, expected if attempt else 1)
                return


def joined(needs: Iterable[Need]) -> dict[RemoteFile, list[list[int]]]:
    """Each file's starts and stops, across the gaps that the engine reads across."""
    by_file: dict[RemoteFile, list[list[int]]] = defaultdict(list)
    for file, start, stop in sorted(needs, key=lambda need: need[1]):
        if isinstance(file, RemoteFile) and start < stop:
            if (ranges := by_file[file]) and start - ranges[-1][1] <= _engine.LARGEST_GAP:
                ranges[-1][1] = max(stop, ranges[-1][1])
            else:
                ranges.append([start, stop])
    return {file: by_file[file] for file in sorted(by_file, key=str)}


def _wanted_blocks(needs: Iterable[Need]) -> dict[RemoteFile, cache.Wanted]:
    return {
        file: _mask(blocks_of(0, file.size), itertools.starmap(blocks_of, ranges))
        for file, ranges in joined(needs).items()
    }


def _mask(within: range, chosen: Iterable[range]) -> cache.Wanted:
    mask = np.zeros(len(within), bool)
    for blocks in chosen:
        mask[max(0, blocks.start - within.start) : blocks.stop - within.start] = True
    return mask
