"""The CPU back end: the engine writes straight into the parameters."""

from collections import deque
from collections.abc import Sequence
from typing import Self

import torch

from shardload import _engine
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Formula
from shardload.loader.core.values import BLOCK_ELEMENTS, LazyTensor, Stored
from shardload.loader.engine.formulas import memory_of, native_formula, run_now
from shardload.loader.engine.job import Advance, Job
from shardload.loader.engine.reading import Reading
from shardload.loader.engine.table import CopyTable
from shardload.loader.transfer.pieces import BlockSizes, tables_of

_BATCH_BYTES = 8 << 20
_LONGEST_ROW = 1 << 20  # The rows of a formula are not divided among the engine's tasks.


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

    def start(self, pieces: Sequence[Copy[Stored]]) -> int:
        ticket = 0
        for table, tensors in tables_of(pieces, self.job):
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
        native = native_formula(formula.decoding, block.source.shape, grids)
        for up, down, product in zip(factors[::2], factors[1::2], formula.products, strict=True):
            native.add_product(up, down, product.alpha)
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
