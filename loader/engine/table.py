"""Turning strided views of sources into the rows of the engine's tables."""

import functools
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from shardload import _engine
from shardload._engine import NONE
from shardload.loader.core.dtypes import BY_CODE, ElementType
from shardload.loader.core.values import Shape, Stored
from shardload.loader.engine.job import Buffer, Job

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


def kind_and_run(element: ElementType, columns: int, is_coded: bool) -> tuple[int, int]:
    """How the engine reads a row of a formula's codes. A coding describes bytes."""
    return (BYTE, columns * element.size) if is_coded else (KINDS[element], columns)


class CopyTable:
    """Copies from sources to buffers, gathered to be handed to `job` at once."""

    def __init__(self, job: Job) -> None:
        self._job, self._inspects = job, job.reading.check is not None
        self._entries: list[int] = []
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

    def add_look(self, name: str, source: Stored) -> None:
        """Only inspect `source`."""
        first = len(self._entries)
        self.add(name, source, NONE, 0, source.strides, source.element)
        for row in range(first, len(self._entries), len(Field)):
            self._entries[row + Field.TARGET_OFFSET] = self._entries[row + Field.TARGET_STRIDE] = 0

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
        kind, run = kind_and_run(codes.element, columns, is_coded)
        self._entries += (file, codes.offset, codes.strides[-2] * size, *place)
        self._entries += (rows, run, kind, KINDS[held], tag, len(self._formulas))
        self._formulas.append(formula)

    def rows(self) -> NDArray[np.int64]:
        return np.array(self._entries, dtype=np.int64).reshape(-1, len(Field))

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
