"""The CPU back end: the engine writes straight into the parameters."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import Self, cast

import torch

from shardload import _engine
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Coding, Decoding, Encoded, Formula
from shardload.loader.core.values import BLOCK_ELEMENTS, LazyTensor, Stored
from shardload.loader.core.views import Stack
from shardload.loader.storage.job import BYTE, KINDS, Advance, Buffer, CopyTable, Job
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.backend import BlockSizes, Plain, tables_of

Operands = Sequence[torch.Tensor | None]

FUSED_TOKENS = 16
"""With more, it is faster to expand a block once and leave the product to torch."""


class NativeKernels:
    """See `Kernels` in quant/arithmetic.py."""

    def __init__(self, encoded: Encoded, sources: Operands) -> None:
        self._sources, self._matrix = sources, _native_matrix(encoded, sources)

    def expand(self, target: torch.Tensor) -> bool:
        native = _engine.Formula(self._matrix)
        native.run(_rows(target), _kind(target), torch.get_num_threads(), True)
        return True

    def multiply(self, inputs: torch.Tensor, outputs: torch.Tensor, turned: bool) -> bool:
        if len(inputs) > FUSED_TOKENS:
            return False
        threads = torch.get_num_threads()
        self._matrix.multiply(_rows(inputs), _kind(inputs), _rows(outputs), turned, threads)
        return True


def _native_matrix(encoded: Encoded, sources: Operands) -> _engine.Matrix:
    """It refers to the memory of the sources, but copies their order."""
    decoding, area, transposed = encoded
    order = sources[decoding.order.source] if decoding.order else None
    order = None if order is None else order.int().contiguous()
    rows = [None if source is None else _rows(source) for source in sources]
    return _engine.Matrix(_native_decoder(decoding), area, transposed, rows, memory_of(order))


def memory_of(tensor: torch.Tensor | None) -> Buffer:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)


def _rows(matrix: torch.Tensor) -> tuple[int, int, int, int]:
    """Their address, stride, count and length, in bytes. Each is contiguous."""
    (rows, columns), size = (1, *matrix.shape)[-2:], matrix.element_size()
    return matrix.data_ptr(), (0, *matrix.stride())[-2] * size, rows, columns * size


def _kind(tensor: torch.Tensor) -> int:
    return KINDS[element_of(tensor.dtype)]


@functools.lru_cache(maxsize=1024)
def _native_decoder(decoding: Decoding) -> _engine.Decoder:
    coding, element, floats = decoding.coding, decoding.element, (0, decoding.element.size)
    if coding and coding.floats:
        floats = coding.fields[0].positions[0] // 8, coding.nbytes
        element, coding = coding.floats, None
    return _engine.Decoder(
        decoding.source,
        BYTE if coding else KINDS[element],
        _native_coding(coding) if coding else None,
        decoding.downwards,
        floats,
        decoding.block,
        decoding.flat_width,
        [_native_decoder(grid) if grid else None for grid in decoding.grids],
        decoding.times,
        decoding.plus,
        decoding.divides,
        *(decoding.order[1:] if decoding.order else (0, False)),
    )


@functools.lru_cache(maxsize=256)
def _native_coding(coding: Coding) -> _engine.Coding:
    if books := [
        _engine.Codebook(coding.nbytes, book.fields, book.length, book.floats, book.firsts)
        for book in coding.books
    ]:
        return _engine.Coding(books)
    return _engine.Coding(coding.nbytes, coding.fields, *coding.flip_and_offset, coding.table or ())


_BATCH_BYTES = 8 << 20
_LONGEST_ROW = 1 << 19  # A task of the engine has whole rows of codes, and up to 7 for a period.


class CpuTransfer:
    def __init__(self, reading: ReadContext, advance: Advance) -> None:
        self.device, self.job = torch.device("cpu"), Job(reading, advance)
        self.backends = {"transfer": "native engine"}
        self._in_use: deque[tuple[int, list[torch.Tensor]]] = deque()
        """What the engine may be using, with the ticket after which it does not."""
        self._formulas: tuple[CopyTable, list[torch.Tensor]] = CopyTable(self.job), []
        self._formula_bytes = 0
        """Small matrices wait for each other, since a table wakes all of the engine's threads."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self.job:
            if kind is None:
                self.finish()

    def start(self, copies: Sequence[Plain]) -> int:
        self._submit_formulas()
        ticket = 0
        for table, tensors in tables_of(copies, self.job):
            ticket = self._submit(table, tensors)
        return ticket

    def wait(self, ticket: int) -> None:
        self._submit_formulas()
        self.job.wait(ticket)
        while self._in_use and self._in_use[0][0] <= ticket:
            self._in_use.popleft()

    def finish(self) -> None:
        self._submit_formulas()
        self.job.wait()
        self._in_use.clear()

    def block_sizes(self) -> BlockSizes:
        return BlockSizes(BLOCK_ELEMENTS, _BATCH_BYTES, 1)

    def operands(self, formula: Formula) -> list[LazyTensor | None] | None:
        """Without the codes, where the engine can take them from their source."""
        if not (formula.is_scaled or formula.products):
            return None
        sources = list(formula.sources)
        if _streams(formula):
            sources[formula.encoded.decoding.source] = None
        return [*sources, *formula.factors()]

    def apply(
        self, formula: Formula, operands: Operands, block: Copy[LazyTensor]
    ) -> torch.Tensor | None:
        decoding, sources = formula.encoded.decoding, operands[: len(formula.sources)]
        factors = list(map(memory_of, operands[len(sources) :]))
        native = _engine.Formula(_native_matrix(formula.encoded, sources))
        for index, product in enumerate(formula.products):
            native.add_product(factors[2 * index], factors[2 * index + 1], product.alpha)
        if formula.rescaled:
            _, first, measured, scaled = formula.rescaled
            native.set_lengths(factors[-1], first, block.source.shape[-1], measured, scaled)
        if sources[decoding.source] is not None:
            _engine.prefer_huge_pages(*memory_of(block.tensor))
            target, threads = block.view(), self.job.reading.threads
            largest, has_nan, has_infinity = native.run(
                _rows(target), _kind(target), threads, False
            )
            top = math.nan if has_nan else math.inf if has_infinity else largest
            return torch.tensor((top, largest), dtype=torch.float32, device=self.device)
        assert isinstance(formula.codes, Stored)
        (table, tensors), held = self._formulas, element_of(block.tensor.dtype)
        buffer = table.add_buffer(memory_of(block.tensor))
        place = buffer, block.offset() * held.size, block.strides()[-2] * held.size
        is_coded = decoding.coding is not None
        table.add_formula(block.name, formula.codes, is_coded, native, place, held)
        tensors += [block.tensor, *(each for each in sources if each is not None)]
        self._formula_bytes += formula.codes.nbytes
        if self._formula_bytes >= _engine.TASK_BYTES:
            self._submit_formulas()
        return None

    def apply_to_stacks(
        self, stacks: Sequence[tuple[Copy[Stack], Encoded, Operands]], ticket: int
    ) -> None:
        """`apply` for each member of these codes, once `ticket` has brought their other sources."""
        table, tensors = CopyTable(self.job), []
        for copy, encoded, others in stacks:
            decoder, held = _native_decoder(encoded.decoding), element_of(copy.tensor.dtype)
            buffer, is_coded = table.add_buffer(memory_of(copy.tensor)), bool(encoded[0].coding)
            offset, step, stride = (n * held.size for n in (copy.offset(), *copy.strides()[:2]))
            firsts = [None if t is None else (*_rows(t[0]), t[0].nbytes) for t in others]
            names = copy.source.names or [copy.name] * copy.source.shape[0]
            for n, (name, codes) in enumerate(zip(names, copy.source.members, strict=True)):
                rows = [first and (first[0] + n * first[4], *first[1:4]) for first in firsts]
                native = _engine.Formula(_engine.Matrix(decoder, *encoded[1:], rows, (0, 0)))
                place = buffer, offset + n * step, stride
                table.add_formula(name, cast(Stored, codes), is_coded, native, place, held)
            tensors += [copy.tensor, *(each for each in others if each is not None)]
        self.wait(ticket)
        self._submit(table, tensors)

    def _submit_formulas(self) -> None:
        if self._formula_bytes:
            self._submit(*self._formulas)
            self._formulas, self._formula_bytes = (CopyTable(self.job), []), 0

    def _submit(self, table: CopyTable, tensors: list[torch.Tensor]) -> int:
        for buffer in set(table.buffers):
            _engine.prefer_huge_pages(*buffer)
        self._in_use.append((ticket := table.submit(), tensors))
        return ticket


def _streams(formula: Formula) -> bool:
    """As `Formula::streams` of csrc/formula.hpp, which checks it."""
    codes, (decoding, _, transposed) = formula.codes, formula.encoded
    if not isinstance(codes, Stored) or codes.strides[-1] != 1:
        return False
    has_rows = not formula.products if transposed else not decoding.downwards
    longest = max(codes.shape[-1], decoding.downwards * codes.strides[-2]) * codes.element.size
    return has_rows and longest <= _LONGEST_ROW and _native_decoder(decoding).keeps_rows
