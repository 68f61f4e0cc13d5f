"""The CPU back end: the engine writes straight into the parameters."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import Self

import torch

from shardload import _engine
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Coding, Decoding, Formula
from shardload.loader.core.values import BLOCK_ELEMENTS, LazyTensor, Shape, Stored
from shardload.loader.storage.job import KINDS, Advance, Buffer, CopyTable, Job, kind_and_run
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.backend import BlockSizes, Plain, tables_of


def native_formula(
    decoding: Decoding, shape: Shape, grids: Sequence[torch.Tensor | None]
) -> _engine.Formula:
    """For a result of this shape. `grids` are those of a `Formula`, as contiguous float32."""
    native = _engine.Formula(*(shape[:-3:-1] if decoding.transposed else shape[-2:]))
    if decoding.coding:
        native.set_coding(_native_coding(decoding.coding), decoding.skipped)
    if grids[0] is not None:
        scale, zero, bias, order = map(memory_of, grids)
        native.set_grids(decoding.rows, decoding.columns, scale, zero, bias, order, decoding.times)
    return native


def run_now(
    native: _engine.Formula,
    decoding: Decoding,
    codes: torch.Tensor,
    target: torch.Tensor,
    threads: int,
) -> tuple[float, float]:
    """Both matrices have contiguous rows. Returns what `Magnitudes.add` takes."""
    kind, run = kind_and_run(element_of(codes.dtype), codes.shape[-1], decoding.coding is not None)
    held = KINDS[element_of(target.dtype)]
    largest, has_nan, has_infinity = native.run(
        *_rows(codes), run, kind, *_rows(target), held, decoding.transposed, threads
    )
    return math.nan if has_nan else math.inf if has_infinity else largest, largest


def expand(
    decoding: Decoding, operands: Sequence[torch.Tensor | None], target: torch.Tensor
) -> bool:
    """`operands` are the codes and the grids."""
    import torch

    codes, *grids = operands
    assert codes is not None
    native = native_formula(decoding, target.shape, grids)
    run_now(native, decoding, codes, target, torch.get_num_threads())
    return True


def memory_of(tensor: torch.Tensor | None) -> Buffer:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)


def _rows(matrix: torch.Tensor) -> tuple[Buffer, int]:
    """The memory that it spans, and its stride in bytes."""
    (rows, columns), size = matrix.shape[-2:], matrix.element_size()
    stride = matrix.stride(-2) * size
    return (matrix.data_ptr(), (rows - 1) * stride + columns * size), stride


@functools.lru_cache(maxsize=256)
def _native_coding(coding: Coding) -> _engine.Coding:
    return _engine.Coding(coding.nbytes, coding.fields, *coding.flip_and_offset, coding.table or ())


_BATCH_BYTES = 8 << 20
_LONGEST_ROW = 1 << 20  # The rows of a formula are not divided among the engine's tasks.


class CpuTransfer:
    def __init__(self, reading: ReadContext, advance: Advance) -> None:
        self.device, self.job = torch.device("cpu"), Job(reading, advance)
        self.backends = {"transfer": "native engine"}
        self._in_use: deque[tuple[int, list[torch.Tensor]]] = deque()
        """What the engine may be writing to, with the ticket after which it does not."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self.job:
            if kind is None:
                self.job.wait()

    def start(self, copies: Sequence[Plain]) -> int:
        ticket = 0
        for table, tensors in tables_of(copies, self.job):
            ticket = self._submit(table, tensors)
        return ticket

    def wait(self, ticket: int) -> None:
        self.job.wait(ticket)
        while self._in_use and self._in_use[0][0] <= ticket:
            self._in_use.popleft()

    def finish(self) -> None:
        self.job.wait()
        self._in_use.clear()

    def block_sizes(self) -> BlockSizes:
        return BlockSizes(BLOCK_ELEMENTS, _BATCH_BYTES, 1)

    def operands(self, formula: Formula) -> list[LazyTensor | None] | None:
        """Without the codes, where the engine can take them from their source."""
        if not (formula.is_scaled or formula.products):
            return None
        return [None if _streams(formula) else formula.codes, *formula.operands()]

    def apply(
        self, formula: Formula, operands: Sequence[torch.Tensor | None], block: Copy[LazyTensor]
    ) -> torch.Tensor | None:
        codes, grids, factors = operands[0], operands[1:5], list(map(memory_of, operands[5:]))
        rows, columns = block.source.shape[-2:]
        dora = formula.rescaled
        native = native_formula(formula.decoding, (rows, dora.columns if dora else columns), grids)
        for index, product in enumerate(formula.products):
            native.add_product(factors[2 * index], factors[2 * index + 1], product.alpha)
        if dora:
            native.set_lengths(factors[-1], dora.first, columns)
        if codes is not None:
            _engine.prefer_huge_pages(*memory_of(block.tensor))
            threads = self.job.reading.threads
            found = run_now(native, formula.decoding, codes, block.view(), threads)
            return torch.tensor(found, dtype=torch.float32, device=self.device)
        assert isinstance(formula.codes, Stored)
        table, held = CopyTable(self.job), element_of(block.tensor.dtype)
        buffer = table.add_buffer(memory_of(block.tensor))
        place = buffer, block.offset() * held.size, block.strides()[-2] * held.size
        is_coded = formula.decoding.coding is not None
        table.add_formula(block.name, formula.codes, is_coded, native, place, held)
        self._submit(table, [block.tensor])
        return None

    def _submit(self, table: CopyTable, tensors: list[torch.Tensor]) -> int:
        for buffer in table.buffers:
            _engine.prefer_huge_pages(*buffer)
        self._in_use.append((ticket := table.submit(), tensors))
        return ticket


def _streams(formula: Formula) -> bool:
    """Not if they are turned, or lie between their scales, which are read beforehand."""
    codes, scale = formula.codes, formula.grids[0]
    if not isinstance(codes, Stored) or codes.strides[-1] != 1 or formula.decoding.transposed:
        return False
    is_short = codes.shape[-1] * codes.element.size <= _LONGEST_ROW
    return is_short and (scale is None or codes not in scale.stored_parts())
