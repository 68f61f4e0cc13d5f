"""The engine's job for one load: its threads, descriptors and maps last until the load ends."""

import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shardload import _engine
from shardload.loader.core import trace
from shardload.loader.core.dtypes import FLOAT32, ElementType
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import Access, ByteSource, Filler
from shardload.loader.core.values import Stored
from shardload.loader.engine.findings import Extreme
from shardload.loader.engine.reading import Reading
from shardload.loader.engine.remote.budget import unplanned_requests
from shardload.loader.engine.remote.fetcher import is_remote

Advance = Callable[[int], None]
"""Gets the stored bytes read since its last call, many times a second. Raising stops the move."""

Buffer = tuple[int, int]
"""The address and size in bytes of memory, which the caller keeps alive."""

MAX_OPEN_FILES = 64  # Large models have more shards than some systems allow descriptors.
MAX_OPEN_BYTES = 64 << 20
_POLL_SECONDS = 0.02


class Job:
    """A `with` block. After it no buffer is written, and `reading` has the account."""

    def __init__(
        self,
        reading: Reading,
        advance: Advance,
        *,
        cpus: Collection[int] = (),
        fills_ring: bool = False,
        traced: bool = True,
    ) -> None:
        self.reading, self._advance = reading, advance
        traced = traced and trace.active()
        threads = reading.threads
        if reading.fetcher:
            threads = min(threads, reading.fetcher.host.budget.threads)
        self._native = _engine.Job(threads, list(cpus), fills_ring, traced)
        self._numbers: dict[ByteSource, int] = {}
        self._files: list[ByteSource] = []
        self._open: dict[int, Access | None] = {}
        self._opened = ExitStack()
        self._fillers: list[Filler] = []  # The engine does not keep them alive.
        self._tags: list[tuple[str, Stored, ElementType, bool]] = []
        self._last_ticket = self._reported = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for access in self._open.values():
            if stop := getattr(access, "stop", None):
                stop()
        self._native.stop()
        self._settle()
        self._close_files()

    def number_of(self, file: ByteSource) -> int:
        """What tables call it."""
        number = self._numbers.get(file)
        if number is None:
            number = self._numbers[file] = len(self._files)
            self._files.append(file)
        return number

    def tag(self, name: str, source: Stored, held: ElementType, computed: bool = False) -> int:
        """For the rows of `source`, which becomes `held`: by a cast, or `computed` by a formula."""
        self._tags.append((name, source, held, computed))
        return len(self._tags) - 1

    def submit(
        self,
        rows: NDArray[np.int64],
        buffers: Sequence[Buffer],
        formulas: Sequence[_engine.Formula] = (),
    ) -> int:
        """Queue a table behind the earlier ones. Returns a ticket for `wait`."""
        numbers = sorted(set(rows[:, 0].tolist()))
        # A trainer's tensors are thousands of sources, which need no descriptors.
        are_buffers = all(self._files[number].buffer() for number in numbers)
        for some in [numbers] if numbers and are_buffers else self._groups(numbers):
            (self._open_buffers if are_buffers else self._open_files)(some)
            theirs = rows if some == numbers else rows[np.isin(rows[:, 0], some)]
            with self._blaming_the_file():
                self._last_ticket = self._native.submit(theirs, buffers, formulas)
        return self._last_ticket

    def wait(self, ticket: int | None = None) -> None:
        """Until this table and all before it are done. By default, until all are."""
        ticket, finished = self._last_ticket if ticket is None else ticket, False
        while not finished:
            with self._blaming_the_file():
                finished = self._native.wait(ticket, _POLL_SECONDS)
            before, self._reported = self._reported, self._native.bytes_done
            self._advance(self._reported - before)

    def _settle(self) -> None:
        """Add what has happened to `reading`, and to the trace."""
        account, reading = self._native.take_account(), self.reading
        reading.bytes_by_path.update(
            dict(zip(_engine.ReadPath, account.bytes_by_path, strict=True))
        )
        reading.bytes_in_place += account.bytes_in_place
        for found in account.extremes:
            name, source, held, computed = self._tags[found.tag]
            values = found.largest, found.has_nan, found.has_infinity
            if found.in_result:
                extreme = Extreme(name, None, FLOAT32, held, *values)
            else:
                cast = source.element if computed else held
                extreme = Extreme(name, source.file, source.element, cast, *values)
            reading.findings.extremes.append(extreme)
        for zeros in account.zeros:
            file = self._tags[zeros.tag][1].file
            reading.findings.zeros.setdefault(file, set()).add(zeros.offset)
        caller = threading.current_thread()
        owner = "" if caller is threading.main_thread() else f" of {caller.name}"
        for read in account.reads:
            name = f"read ({read.path.name.lower()})"
            trace.record(name, f"reader {read.thread}{owner}", read.start, read.end)

    def _open_buffers(self, numbers: Collection[int]) -> None:
        for number in numbers:
            if number not in self._open and (buffer := self._files[number].buffer()):
                self._open[number] = None
                self._native.open_memory(number, buffer)

    def _groups(self, numbers: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        for number in numbers:
            if not groups or not self._can_be_open([*groups[-1], number]):
                groups.append([])
            groups[-1].append(number)
        return groups

    def _can_be_open(self, numbers: Collection[int]) -> bool:
        memory = sum(self._files[number].memory_when_open for number in numbers)
        return len(numbers) <= MAX_OPEN_FILES and memory <= MAX_OPEN_BYTES

    def _open_files(self, numbers: Collection[int]) -> None:
        if (new := {*numbers} - self._open.keys()) and not self._can_be_open(new | {*self._open}):
            self.wait()
            self._close_files()
        for number in numbers:
            if number in self._open:
                continue
            file = self._files[number]
            access = self._open[number] = self._opened.enter_context(file.opened())
            if isinstance(access, int):
                path, forced = self.reading.cold_path(file, access), self.reading.forced is not None
                self._native.open_file(number, access, file.size, path, forced)
            elif isinstance(access, memoryview):
                address = np.frombuffer(access, np.uint8).ctypes.data
                self._native.open_memory(number, (address, access.nbytes))
            elif not is_remote(file):
                self._native.open_filler(number, file.size, access)
            else:
                self._fillers.append(functools.partial(self.reading.fill, file, access))
                in_flight = (
                    0 if self.reading.fetcher else unplanned_requests(self.reading.neighbours)
                )
                self._native.open_filler(number, file.size, self._fillers[-1], in_flight)

    def _close_files(self) -> None:
        self._native.close_sources()
        self._open.clear()
        self._fillers.clear()
        # Without the exception at hand: an OSError from `advance` must not be blamed on a file.
        self._opened.close()

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (_engine.ReadError, OSError) as error:  # The second can come from a filler.
            if self._native.failed_source == _engine.NONE:
                raise
            failed = self._files[self._native.failed_source]
            raise CheckpointError(f"{failed} cannot be read: {error}") from None
