"""Computed copies: their inputs stream into bounded scratch on the device, ahead of their use."""

import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch

from shardload import _engine
from shardload.loader.core import trace
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import PLAIN_FLOATS, element_of
from shardload.loader.core.formulas import FORMULA_TARGETS, Formula, formula_of
from shardload.loader.core.tensors import can_overflow, lie_within
from shardload.loader.core.values import Computed, Joined, LazyTensor, Stored, blocks, is_transposed
from shardload.loader.core.views import Permuted
from shardload.loader.storage.read_context import OutOfRange, ReadContext
from shardload.loader.transfer.backend import Transfer


class Magnitudes:
    """They stay on the device until `report`, so that a GPU is waited for only once."""

    def __init__(self, reading: ReadContext) -> None:
        self._reading = reading
        self._found: list[tuple[str, torch.dtype, torch.Tensor]] = []

    def measure(self, block: Copy[LazyTensor], values: torch.Tensor) -> None:
        """`values` are those of `block`, before they were rounded."""
        matters = self._reading.check or can_overflow(values.dtype, block.tensor.dtype)
        if not matters or element_of(values.dtype) not in PLAIN_FLOATS:
            return
        if not (values.is_cpu and lie_within(values, _engine.LARGEST_ORDINARY)):
            sides = values, values.nan_to_num(0, 0, 0)
            self.add(block, torch.stack([torch.linalg.vector_norm(v, math.inf) for v in sides]))

    def add(self, block: Copy[LazyTensor], magnitudes: torch.Tensor) -> None:
        """The largest of all, with NaN on top, and the largest finite one. 0 may mean ordinary."""
        self._found.append((block.name, block.tensor.dtype, magnitudes))

    def report(self) -> None:
        if not self._found:
            return
        numbers = torch.stack([magnitudes for _, _, magnitudes in self._found]).tolist()
        for (name, held, magnitudes), (top, finite) in zip(self._found, numbers, strict=True):
            if not top <= _engine.LARGEST_ORDINARY:
                cast = element_of(magnitudes.dtype), element_of(held)
                extreme = OutOfRange(name, None, *cast, finite, math.isnan(top), math.isinf(top))
                self._reading.stats.out_of_range.append(extreme)


FORMULA_ELEMENTS = 16 << 20  # A formula has no temporaries, so its blocks can be large.
_FORMULA_DTYPES = [element.dtype for element in FORMULA_TARGETS]
_LARGE_MATRIX = 1 << 14

_Result = Callable[[], torch.Tensor]
"""Gives a value, once the reads of its batch are done."""


def run_in_blocks(copies: Sequence[Copy[LazyTensor]], transfer: Transfer) -> None:
    """Queue all the work. What the results hold is added to the job's statistics."""
    if not copies:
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
    for block, formula, operands in _blocks(copies, transfer, sizes.elements):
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
    copies: Sequence[Copy[LazyTensor]], transfer: Transfer, elements: int
) -> Iterator[tuple[Copy[LazyTensor], Formula | None, Sequence[LazyTensor | None]]]:
    """In file order. Those that the device computes in one pass have a formula and its operands."""
    for copy in sorted(copies, key=_place_in_files):
        suits = copy.tensor.dtype in _FORMULA_DTYPES and copy.tensor.is_contiguous()
        matrix = math.prod(copy.source.shape[-2:])  # A formula takes one of a stack at a time.
        limit = min(matrix, FORMULA_ELEMENTS) if matrix >= _LARGE_MATRIX else FORMULA_ELEMENTS
        for large in _cut(copy, limit):
            formula = formula_of(large.source) if suits else None
            if formula and (operands := transfer.operands(formula)) is not None:
                yield large, formula, operands
            else:
                yield from ((block, None, ()) for block in _cut(large, elements))


def _place_in_files(copy: Copy[LazyTensor]) -> tuple[str, int]:
    first = next(copy.source.stored_parts(), None)
    return (str(first.file), first.offset) if first else ("", 0)


def _cut(copy: Copy[LazyTensor], elements: int) -> Iterator[Copy[LazyTensor]]:
    if copy.source.numel() <= elements:
        yield copy
        return
    selected = (0,) * (len(copy.start) - len(copy.source.shape))
    for start, shape in blocks(copy.source.shape, elements):
        place = tuple(map(operator.add, copy.start, selected + start))
        yield Copy(copy.name, copy.source.crop(start, shape), copy.tensor, place)


@dataclass
class _Batch:
    """Some reads, and the computations that can run after them."""

    transfer: Transfer
    magnitudes: Magnitudes
    reads: list[Copy[Stored]] = field(default_factory=list)
    steps: list[Callable[[], None]] = field(default_factory=list)
    nbytes: int = 0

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
        for index, value in enumerate(operands):
            request = self._request_rows if index < len(formula.sources) else self._request_floats
            results.append((lambda: None) if value is None else request(block.name, value))
        if operands[formula.encoded.decoding.source] is None:
            self.nbytes += formula.codes.nbytes  # They take no scratch, but as much time.

        def step() -> None:
            found = transfer.apply(formula, [result() for result in results], block)
            if found is not None:
                magnitudes.add(block, found)

        self.steps.append(step)

    def _request(self, name: str, value: LazyTensor) -> _Result:
        """Queue the reads that `value` needs."""
        device = self.transfer.device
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

    def _request_rows(self, name: str, value: LazyTensor) -> _Result:
        """Contiguous. The engine itself gathers rows that are reordered, as GGUF's can be."""
        if isinstance(value, Joined):
            scratch = torch.empty(value.shape, dtype=value.dtype, device=self.transfer.device)
            parts = list(Copy.whole(name, value, scratch).unjoined())
            if all(isinstance(p.source, Stored) and not is_transposed(p.source) for p in parts):
                self.reads += cast(list[Copy[Stored]], parts)
                self.nbytes += scratch.nbytes
                return lambda: scratch
        result = self._request(name, value)
        return lambda: result().contiguous()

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
