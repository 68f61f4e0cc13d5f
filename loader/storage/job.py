"""The engine's job for one load, and the tables of copies that it runs."""

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from shardload import _engine
from shardload._engine import NONE, TABLE_COLUMNS, ReadPath
from shardload.loader.core import trace
from shardload.loader.core.dtypes import BY_CODE, FLOAT32, ElementType
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import Access, ByteSource, Filler
from shardload.loader.core.values import Shape, Stored
from shardload.loader.core.views import Stack
from shardload.loader.storage.fetch_budget import unplanned_requests
from shardload.loader.storage.read_context import OutOfRange, ReadContext
from shardload.loader.storage.remote_file import is_remote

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
        reading: ReadContext,
        advance: Advance,
        *,
        cpus: Collection[int] = (),
        fills_ring: bool = False,
        traced: bool = True,
    ) -> None:
        self.reading, self._advance = reading, advance
        traced = traced and trace.active()
        self._native = _engine.Job(reading.threads, list(cpus), fills_ring, traced)
        self._numbers: dict[ByteSource, int] = {}
        self._files: list[ByteSource] = []
        self._open: dict[int, Access | None] = {}
        self._opened = ExitStack()
        self._lent: list[object] = []  # The engine does not keep fillers and their tables alive.
        self._tags: list[tuple[str, Stored, ElementType, bool]] = []
        self._last_ticket = self._reported = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._settle()
        self.close_files()

    def stop(self) -> None:
        """For good. Once this returns, nothing is read or written."""
        for access in self._open.values():
            if stop := getattr(access, "stop", None):
                stop()
        self._native.stop()

    def number_of(self, file: ByteSource) -> int:
        """What tables call it."""
        number = self._numbers.get(file)
        if number is None:
            number = self._numbers[file] = len(self._files)
            self._files.append(file)
        return number

    def numbers_of(self, files: Sequence[ByteSource]) -> NDArray[np.int64]:
        if files.count(files[0]) == len(files):
            return np.full(len(files), self.number_of(files[0]))
        return np.array([*map(self.number_of, files)])

    def tag(self, name: str, source: Stored, held: ElementType, computed: bool = False) -> int:
        """For the rows of `source`, which becomes `held`: by a cast, or `computed` by a formula."""
        self._tags.append((name, source, held, computed))
        return len(self._tags) - 1

    def tag_each(self, names: Iterable[str], sources: Sequence[Stored], held: ElementType) -> int:
        """The tag of the first. The others count up from it."""
        first = len(self._tags)
        self._tags += zip(names, sources, itertools.repeat(held), itertools.repeat(False))
        return first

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

    def copy(self, file: ByteSource, offset: int, address: int, tag: int, row: "Geometry") -> None:
        """Run one row now, on this thread too. It takes about a microsecond beside the bytes."""
        if (number := self.number_of(file)) not in self._open:
            self._open_files([number])
        try:
            self._native.copy(number, offset, address, tag, row)
        except _engine.ReadError as error:
            raise CheckpointError(f"{file} cannot be read: {error}") from None

    def prefault(self, buffers: Sequence[Buffer]) -> None:
        """Idle threads get the pages under these, in order. No value changes."""
        self._native.prefault(buffers)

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
        for found in account.out_of_range:
            name, source, held, computed = self._tags[found.tag]
            values = found.largest, found.has_nan, found.has_infinity
            if found.in_result:
                extreme = OutOfRange(name, None, FLOAT32, held, *values)
            else:
                cast = source.element if computed else held
                extreme = OutOfRange(name, source.file, source.element, cast, *values)
            reading.stats.out_of_range.append(extreme)
        for zeros in account.zeros:
            file = self._tags[zeros.tag][1].file
            reading.stats.zeros.setdefault(file, set()).add(zeros.offset)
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
            self.close_files()
        for number in numbers:
            if number in self._open:
                continue
            file = self._files[number]
            access = self._open[number] = self._opened.enter_context(file.opened())
            if isinstance(access, int) and (mapping := file.private_map()):
                self._native.open_map(number, access, mapping)
            elif isinstance(access, int):
                path, forced = self.reading.cold_path(file, access), self.reading.forced is not None
                self._native.open_file(number, access, file.size, path, forced)
            elif isinstance(access, memoryview):
                address = np.frombuffer(access, np.uint8).ctypes.data
                self._native.open_memory(number, (address, access.nbytes))
            elif not is_remote(file):
                self._native.open_filler(number, file.size, access)
            else:
                self._open_remote(number, file, access)

    def _open_remote(self, number: int, file: ByteSource, direct: Filler) -> None:
        fill, fetcher = functools.partial(self.reading.fill, file, direct), self.reading.fetcher
        if not (table := fetcher and fetcher.open(self._native, number, file, fill)):
            in_flight = unplanned_requests(self.reading.local_world_size)
            self._native.open_filler(number, file.size, fill, in_flight)
        self._lent += fill, table

    def close_files(self) -> None:
        """Only when all tables are done. A later table opens what it needs again."""
        self._native.close_sources()
        self._open.clear()
        self._lent.clear()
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


BYTE = int(_engine.Element.BYTE)
KINDS = {BY_CODE[kind.name]: int(kind) for kind in _engine.Element if kind != BYTE}
"""The engine's number for each element type that it can inspect."""
ELEMENTS = {kind: element for element, kind in KINDS.items()}


class Field(IntEnum):
    """The columns of a table: `struct Copy` of csrc/table.hpp."""

    SOURCE = 0
    SOURCE_OFFSET = 1
    SOURCE_STRIDE = 2
    BUFFER = 3
    TARGET_OFFSET = 4
    TARGET_STRIDE = 5
    ROWS = 6
    RUN = 7
    FROM = 8
    TO = 9
    TAG = 10
    FORMULA = 11


class CopyTable:
    """Copies from sources to buffers, gathered to be handed to `job` at once."""

    def __init__(self, job: Job) -> None:
        self._job, self._inspects = job, job.reading.check is not None
        self._entries: list[int] = []
        self._stacked: list[NDArray[np.int64]] = []
        self._formulas: list[_engine.Formula] = []
        self.buffers: list[Buffer] = []

    def add_buffer(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def add(
        self, name: str, source: Stored, buffer: int, offset: int, strides: Shape, held: ElementType
    ) -> None:
        """Put `source` at byte `offset` of a buffer, as `held` elements `strides` apart."""
        inspects = self._inspects or held is not source.element
        starts, source_step, target_step, extent = _geometry(
            source.shape, source.strides, source.element, strides, held, inspects
        )
        file = self._job.number_of(source.file)
        tag = self._job.tag(name, source, held) if inspects else NONE
        for read_at, write_at in starts:
            self._entries += (file, source.offset + read_at, source_step)
            self._entries += (buffer, offset + write_at, target_step, *extent, tag, NONE)

    def add_stack(
        self, name: str, stack: Stack, buffer: int, offset: int, strides: Shape, held: ElementType
    ) -> None:
        """`add` for a stack of stored tensors. The rows of the first are shifted for the others."""
        members, block = cast(Sequence[Stored], stack.members), stack.block(0)
        start = len(self._entries)
        assert isinstance(block, Stored)
        self.add(name, block, buffer, offset, strides[1:], held)
        first = np.array(self._entries[start:], dtype=np.int64).reshape(-1, len(Field))
        del self._entries[start:]
        rows, steps = np.tile(first, (len(members), 1, 1)), np.arange(len(members))[:, None]
        offsets = np.array([member.offset for member in members])[:, None]
        rows[..., Field.SOURCE] = self._job.numbers_of([member.file for member in members])[:, None]
        rows[..., Field.SOURCE_OFFSET] += offsets - offsets[0]
        rows[..., Field.TARGET_OFFSET] += steps * (strides[0] * held.size)
        if first[0, Field.TAG] != NONE:
            names = stack.names or itertools.repeat(name)
            rows[..., Field.TAG] = self._job.tag_each(names, members, held) + steps
        self._stacked.append(rows.reshape(-1, len(Field)))

    def add_look(self, name: str, source: Stored | Stack) -> None:
        """Only inspect `source`, in a table that has no buffers."""
        if isinstance(source, Stack):
            strides = cast(Stored, source.members[0]).strides
            self.add_stack(name, source, NONE, 0, (0, *strides), source.element)
        else:
            self.add(name, source, NONE, 0, source.strides, source.element)

    def add_formula(
        self,
        name: str,
        codes: Stored,
        is_coded: bool,
        formula: _engine.Formula,
        place: tuple[int, int, int],
        held: ElementType,
    ) -> None:
        """`place` is a buffer, with an offset and a stride in bytes."""
        file, tag = self._job.number_of(codes.file), self._job.tag(name, codes, held, computed=True)
        (rows, columns), size = codes.shape[-2:], codes.element.size
        kind, run = (BYTE, columns * size) if is_coded else (KINDS[codes.element], columns)
        self._entries += (file, codes.offset, codes.strides[-2] * size, *place)
        self._entries += (rows, run, kind, KINDS[held], tag, len(self._formulas))
        self._formulas.append(formula)

    def rows(self) -> NDArray[np.int64]:
        rows = np.array(self._entries, dtype=np.int64).reshape(-1, len(Field))
        rows = np.concatenate([rows, *self._stacked]) if self._stacked else rows
        if not self.buffers:  # It only looks.
            rows[:, Field.TARGET_OFFSET] = rows[:, Field.TARGET_STRIDE] = 0
        return rows

    def submit(self) -> int:
        return self._job.submit(self.rows(), self.buffers, self._formulas)


@functools.lru_cache(maxsize=256)  # Thousands of experts share a few shapes.
def _geometry(
    shape: Shape,
    source: Shape,
    stored: ElementType,
    target: Shape,
    held: ElementType,
    inspects: bool,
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
    if inspects and stored in KINDS:
        extent = (count, run, KINDS[stored], KINDS[held])
    else:
        extent = (count, run * stored.size, BYTE, BYTE)
    return starts, source_step * stored.size, target_step * held.size, extent


Geometry = tuple[int, ...]
"""The bytes that a row of the table spans in its buffer, its two strides, and its extent."""


def one_row(
    shape: Shape, source: Shape, stored: ElementType, target: Shape, held: ElementType
) -> Geometry | None:
    """For `Job.copy`, if the copy is no more than runs of elements, evenly spaced."""
    axes = _merged_axes(shape, source, target)
    if len(axes) > 2 or (axes and axes[-1][1:] != (1, 1)):
        return None
    _, source_step, target_step, extent = _geometry(shape, source, stored, target, held, True)
    rows, run = extent[0], axes[-1][0] * held.size if axes else held.size
    if rows > 1 and target_step < run:
        return None
    return (rows - 1) * target_step + run, source_step, target_step, *extent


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


def gather(
    file: ByteSource,
    ranges: Sequence[tuple[int, int, int, int]],
    cold_path: ReadPath,
    advance: Advance = lambda _: None,
) -> bytes:
    """The bytes of all ranges, each given as (offset, stride, number of runs, run length)."""
    sink = np.empty(sum(count * run for _, _, count, run in ranges), dtype=np.uint8)
    with Job(
        ReadContext(1, forced=None, cold_paths={file: cold_path}), advance, traced=False
    ) as job:
        rows, size, source = [], 0, job.number_of(file)
        for offset, stride, count, run in ranges:
            rows.append((source, offset, stride, 0, size, run, count, run, BYTE, BYTE, NONE, NONE))
            size += count * run
        table = np.array(rows, dtype=np.int64).reshape(-1, TABLE_COLUMNS)
        job.wait(job.submit(table, [(sink.ctypes.data, size)]))
    return sink.tobytes()
