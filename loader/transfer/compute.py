"""Compute steps: their inputs go to bounded scratch on the device, where torch makes the result."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shardload.loader import trace
from shardload.loader.transfer.overflow import Cast, overflow_flag, refuse_overflows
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
    target, values = target.detach(), values.detach()
    if overflow_flag(values, target.copy_(values)):
        refuse_overflows([(name, values.dtype, target.dtype)])


def run_in_blocks(
    pieces: Sequence[Piece[LazyTensor]], transfer: Transfer, advance: Advance
) -> None:
    if not pieces:
        return
    batch = _Batch(transfer, advance, len(pieces))
    for number, piece in enumerate(pieces):
        target = piece.view()
        for start, shape in blocks(piece.source.shape):
            block = target[tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))]
            batch.add(number, piece.name, piece.source.crop(start, shape), block)
    batch.finish()


class _Batch:
    def __init__(self, transfer: Transfer, advance: Advance, pieces: int) -> None:
        self._transfer, self._advance = transfer, advance
        self._reads: list[Piece[Stored]] = []
        self._results: list[tuple[int, str, torch.Tensor, Callable[[], torch.Tensor]]] = []
        self._bytes = 0
        # Read only at the end: until then a GPU computes while the next inputs are read.
        self._overflowed = torch.zeros(pieces, dtype=torch.bool, device=transfer.device)
        self._suspects: dict[int, Cast] = {}

    def add(self, number: int, name: str, value: LazyTensor, target: torch.Tensor) -> None:
        self._results.append((number, name, target, self._request(name, value)))
        if self._bytes >= SCRATCH_BYTES:
            self._flush()

    def finish(self) -> None:
        self._flush()
        if self._suspects:
            overflowed = self._overflowed.tolist()
            refuse_overflows(cast for n, cast in self._suspects.items() if overflowed[n])

    def _flush(self) -> None:
        if self._reads:
            self._transfer.copy(self._reads, self._advance)
        for number, name, target, result in self._results:
            with trace.span("compute", "phases"):
                self._store(number, name, target, result())
        self._reads, self._results, self._bytes = [], [], 0
        self._advance(0)

    def _store(self, number: int, name: str, target: torch.Tensor, values: torch.Tensor) -> None:
        if (flag := overflow_flag(values, target.copy_(values))) is not None:
            self._overflowed[number].logical_or_(flag)
            self._suspects[number] = name, values.dtype, target.dtype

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
