"""Compute steps: their inputs go to bounded scratch on the device, where torch makes the result."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from shardload.loader import trace
from shardload.loader.dtypes import PLAIN_FLOATS, element_of, overflow_problem
from shardload.loader.errors import CheckpointError
from shardload.loader.transfer.pieces import Advance, Piece, Transfer
from shardload.loader.values import Computed, Joined, LazyTensor, Shape, Stored, blocks

SCRATCH_BYTES = 16 << 20
"""Inputs are read this much at a time, so that small tensors share a run of the engine."""


def is_transposed(value: Stored) -> bool:
    """Whether walking it in order would jump about in its file."""
    return _is_transposed(value.shape, value.strides)


@functools.lru_cache(maxsize=1024)
def _is_transposed(shape: Shape, strides: Shape) -> bool:
    steps = [stride for stride, size in zip(strides, shape, strict=True) if size > 1]
    return steps != sorted(steps, reverse=True)


def store(name: str, target: torch.Tensor, values: torch.Tensor) -> None:
    """`target.copy_(values)`, but a finite value must not become infinite."""
    target.detach().copy_(values.detach())
    source, element = element_of(values.dtype), element_of(target.dtype)
    if source is element or source not in PLAIN_FLOATS or not values.numel():
        return
    limit = torch.finfo(target.dtype).max
    if torch.finfo(values.dtype).max <= limit:
        return
    low, high = (bound.item() for bound in torch.aminmax(values))
    if not -limit <= low <= high <= limit and (target.isinf().sum() > values.isinf().sum()).item():
        raise CheckpointError(overflow_problem(name, source, element))


def run_in_blocks(
    pieces: Iterable[Piece[LazyTensor]], transfer: Transfer, advance: Advance
) -> None:
    batch = _Batch(transfer, advance)
    for piece in pieces:
        target = piece.view()
        for start, shape in blocks(piece.source.shape):
            block = target[tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))]
            batch.add(piece.name, piece.source.crop(start, shape), block)
    batch.flush()


class _Batch:
    def __init__(self, transfer: Transfer, advance: Advance) -> None:
        self._transfer, self._advance = transfer, advance
        self._reads: list[Piece[Stored]] = []
        self._results: list[tuple[str, torch.Tensor, Callable[[], torch.Tensor]]] = []
        self._bytes = 0

    def add(self, name: str, value: LazyTensor, target: torch.Tensor) -> None:
        self._results.append((name, target, self._request(name, value)))
        if self._bytes >= SCRATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._reads:
            self._transfer.copy(self._reads, self._advance)
        for name, target, result in self._results:
            with trace.span("compute", "phases"):
                store(name, target, result())
        self._reads, self._results, self._bytes = [], [], 0
        self._advance(0)

    def _request(self, name: str, value: LazyTensor) -> Callable[[], torch.Tensor]:
        """Queue the reads that `value` needs. After them, the returned function gives it."""
        device = self._transfer.device
        if isinstance(value, Stored) and is_transposed(value):
            value = Computed.whole(_InFileOrder(value), value.shape, value.element)
        if isinstance(value, Computed) and value.numel():
            recipe, start, shape = value.recipe, value.start, value.shape
            inputs = [self._request(name, part) for part in recipe.inputs(start, shape)]
            return lambda: recipe.compute(start, shape, [result() for result in inputs], device)
        if isinstance(value, Joined) and value.numel():
            parts, dim = [self._request(name, part) for part in value.parts], value.dim
            return lambda: torch.cat([result() for result in parts], dim)
        scratch = torch.empty(value.shape, dtype=value.dtype, device=device)
        if isinstance(value, Stored) and value.numel():
            self._reads.append(Piece(name, value, scratch, (0,) * scratch.dim()))
            self._bytes += value.nbytes
        return lambda: scratch


@dataclass(frozen=True)
class _InFileOrder:
    """Reads a transposed view as the file has it, and turns it in memory."""

    value: Stored

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.value.shape)), key=lambda dim: -self.value.strides[dim])

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        start, shape = (tuple(sizes[dim] for dim in self._order) for sizes in (start, shape))
        return [self.value.permute(self._order).crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0].permute([self._order.index(dim) for dim in range(len(shape))]).contiguous()
