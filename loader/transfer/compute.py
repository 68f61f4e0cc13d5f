"""Compute steps: their inputs stream into bounded scratch on the device, ahead of their use."""

import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from shardload.loader.core import trace
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import PLAIN_FLOATS
from shardload.loader.core.formulas import FORMULA_TARGETS, Formula, formula_of
from shardload.loader.core.values import Computed, Joined, LazyTensor, Shape, Stored, blocks
from shardload.loader.core.view_recipes import Permuted
from shardload.loader.transfer.magnitudes import Magnitudes
from shardload.loader.transfer.pieces import Transfer

_FORMULA_ELEMENTS = 16 << 20  # A formula has no temporaries, so its blocks can be large.
_FORMULA_DTYPES = [element.dtype for element in FORMULA_TARGETS]
_LARGE_MATRIX = 1 << 16

_Result = Callable[[], torch.Tensor]
"""Gives a value, once the reads of its batch are done."""


def is_transposed(value: Stored) -> bool:
    """Whether walking it in order would jump about in its file."""
    return _is_transposed(value.shape, value.strides)


@functools.lru_cache(maxsize=1024)
def _is_transposed(shape: Shape, strides: Shape) -> bool:
    steps = [stride for stride, size in zip(strides, shape, strict=True) if size > 1]
    return steps != sorted(steps, reverse=True)


def run_in_blocks(pieces: Sequence[Copy[LazyTensor]], transfer: Transfer) -> None:
    """Queue all the work. What the results hold is added to the job's findings."""
    if not pieces:
        return
    sizes, magnitudes = transfer.block_sizes(), Magnitudes(transfer.job.reading)
    reading: deque[tuple[int, _Batch]] = deque()

    def compute_oldest() -> None:
        ticket, oldest = reading.popleft()
        transfer.wait(ticket)
        with trace.span("compute", "phases"):
            for step in oldest.steps:
                step()

    batch = _Batch(transfer, magnitudes)
    for block, formula, operands in _blocks(pieces, transfer, sizes.elements):
        if formula:
            batch.add_formula(block, formula, operands)
        else:
            batch.add(block)
        if batch.nbytes >= sizes.batch_bytes:
            reading.append((transfer.start(batch.reads), batch))
            batch = _Batch(transfer, magnitudes)
            if len(reading) > sizes.batches_ahead:
                compute_oldest()
    reading.append((transfer.start(batch.reads), batch))
    while reading:
        compute_oldest()
    magnitudes.report()


def _blocks(
    pieces: Sequence[Copy[LazyTensor]], transfer: Transfer, elements: int
) -> Iterator[tuple[Copy[LazyTensor], Formula | None, Sequence[LazyTensor | None]]]:
    """In file order. Those that the device computes in one pass have a formula and its operands."""
    for piece in sorted(pieces, key=_place_in_files):
        suits = piece.tensor.dtype in _FORMULA_DTYPES and piece.tensor.is_contiguous()
        matrix = math.prod(piece.source.shape[-2:])  # A formula takes one of a stack at a time.
        limit = min(matrix, _FORMULA_ELEMENTS) if matrix >= _LARGE_MATRIX else _FORMULA_ELEMENTS
        for large in _cut(piece, limit):
            formula = formula_of(large.source) if suits else None
            if formula and (operands := transfer.operands(formula)) is not None:
                yield large, formula, operands
            else:
                yield from ((block, None, ()) for block in _cut(large, elements))


def _place_in_files(piece: Copy[LazyTensor]) -> tuple[str, int]:
    first = next(piece.source.stored_parts(), None)
    return (str(first.file), first.offset) if first else ("", 0)


def _cut(piece: Copy[LazyTensor], elements: int) -> Iterator[Copy[LazyTensor]]:
    if piece.source.numel() <= elements:
        yield piece
        return
    selected = (0,) * (len(piece.start) - len(piece.source.shape))
    for start, shape in blocks(piece.source.shape, elements):
        place = tuple(map(operator.add, piece.start, selected + start))
        yield Copy(piece.name, piece.source.crop(start, shape), piece.tensor, place)


@dataclass
class _Batch:
    """Some reads, and the steps that can run after them."""

    transfer: Transfer
    magnitudes: Magnitudes
    reads: list[Copy[Stored]] = field(default_factory=list)
    steps: list[Callable[[], None]] = field(default_factory=list)
    nbytes: int = 0
    shared: tuple[LazyTensor, _Result] | None = None
    """The codes of the formula that is being added. Its scales may lie between them."""

    def add(self, block: Copy[LazyTensor]) -> None:
        result, magnitudes = self._request(block.name, block.source), self.magnitudes

        def step() -> None:
            block.view().copy_(values := result())
            magnitudes.measure(block, values)

        self.steps.append(step)

    def add_formula(
        self, block: Copy[LazyTensor], formula: Formula, operands: Sequence[LazyTensor | None]
    ) -> None:
        transfer, magnitudes = self.transfer, self.magnitudes
        results: list[Callable[[], torch.Tensor | None]] = []
        for value in operands:
            if value is None:
                results.append(lambda: None)
            elif value is formula.codes:
                self.shared = value, self._request(block.name, value)
                results.append(self.shared[1])
            else:
                results.append(self._request_floats(block.name, value))
        self.shared = None
        if not any(value is formula.codes for value in operands):
            self.nbytes += formula.codes.nbytes  # They take no scratch, but as much time.

        def step() -> None:
            found = transfer.apply(formula, [result() for result in results], block)
            if found is not None:
                magnitudes.add(block, found)

        self.steps.append(step)

    def _request(self, name: str, value: LazyTensor) -> _Result:
        """Queue the reads that `value` needs."""
        device = self.transfer.device
        if self.shared and value == self.shared[0]:
            return self.shared[1]
        if isinstance(value, Stored) and is_transposed(value):
            value = _in_file_order(value)
        if isinstance(value, Computed) and value.numel():
            recipe, start, shape = value.recipe, value.start, value.shape
            inputs = [self._request(name, part) for part in recipe.inputs(start, shape)]
            return lambda: recipe.compute(start, shape, [result() for result in inputs], device)
        if isinstance(value, Joined) and value.numel():
            parts, dim = [self._request(name, part) for part in value.parts], value.dim
            return lambda: torch.cat([result() for result in parts], dim)
        return self._read(name, value, value.dtype)

    def _request_floats(self, name: str, value: LazyTensor) -> _Result:
        """As contiguous float32. A cast by torch would wake its threads, beside the engine's."""
        is_plain = isinstance(value, Stored) and not is_transposed(value)
        if is_plain and value.element in PLAIN_FLOATS and self.transfer.device.type == "cpu":
            return self._read(name, value, torch.float32)
        result = self._request(name, value)
        return lambda: result().float().contiguous()

    def _read(self, name: str, value: LazyTensor, dtype: torch.dtype) -> _Result:
        scratch = torch.empty(value.shape, dtype=dtype, device=self.transfer.device)
        if isinstance(value, Stored) and value.numel():
            self.reads.append(Copy(name, value, scratch, (0,) * scratch.dim()))
            self.nbytes += scratch.nbytes
        return lambda: scratch


def _in_file_order(value: Stored) -> Computed:
    """Reads a transposed view as the file has it, and turns it in memory."""
    dims = range(len(value.shape))
    order = sorted(dims, key=lambda dim: -value.strides[dim])
    recipe = Permuted(value.permute(order), tuple(map(order.index, dims)))
    return Computed.whole(recipe, value.shape, value.element)
