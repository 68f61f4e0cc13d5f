"""The CPU back end: the engine writes straight into the parameters."""

from collections import deque
from collections.abc import Sequence
from typing import Self

import torch

from shardload import _engine
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Formula
from shardload.loader.core.values import BLOCK_ELEMENTS, LazyTensor, Stored
from shardload.loader.engine.job import Advance, Buffer, Job
from shardload.loader.engine.reading import Reading
from shardload.loader.engine.table import CopyTable
from shardload.loader.transfer.pieces import BlockSizes, Piece, tables_of

_BATCH_BYTES = 8 << 20


class CpuTransfer:
    def __init__(self, reading: Reading, advance: Advance) -> None:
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

    def start(self, pieces: Sequence[Piece[Stored]]) -> int:
        ticket = 0
        for table, tensors in tables_of(pieces, self.job):
            ticket = self._submit(table, tensors)
        return ticket

    def wait(self, ticket: int) -> None:
        self.job.wait(ticket)
        while self._in_use and self._in_use[0][0] <= ticket:
            self._in_use.popleft()

    def block_sizes(self) -> BlockSizes:
        return BlockSizes(BLOCK_ELEMENTS, _BATCH_BYTES, 1)

    def operands(self, formula: Formula) -> list[LazyTensor | None] | None:
        """Not the codes: the engine takes them from their source."""
        return formula.operands() if formula.grids or formula.products else None

    def apply(
        self, formula: Formula, operands: Sequence[torch.Tensor | None], block: Piece[LazyTensor]
    ) -> None:
        native = _engine.Formula(*block.source.shape[-2:])
        scale, zero, bias, *factors = map(_memory, operands)
        if formula.integers:
            native.set_integers(*formula.integers)
        if formula.grids:
            native.set_grids(formula.grids.rows, formula.grids.columns, scale, zero, bias)
        for up, down, product in zip(factors[::2], factors[1::2], formula.products, strict=True):
            native.add_product(up, down, product.alpha)
        table, held = CopyTable(self.job), element_of(block.tensor.dtype)
        buffer = table.add_buffer(_memory(block.tensor))
        place = buffer, block.offset() * held.size, block.strides()[-2] * held.size
        table.add_formula(block.name, formula.codes, native, place, held)
        self._submit(table, [block.tensor])

    def _submit(self, table: CopyTable, tensors: list[torch.Tensor]) -> int:
        for buffer in table.buffers:
            _engine.prefer_huge_pages(*buffer)
        self._in_use.append((ticket := table.submit(), tensors))
        return ticket


def _memory(tensor: torch.Tensor | None) -> Buffer:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)
