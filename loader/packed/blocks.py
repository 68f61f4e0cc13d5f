"""The parts of a packed matrix, once they are in memory."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn import functional

from shardload.loader.core.values import Shape, replaced
from shardload.loader.quantized.recipe import Dequantize, Plain

RUN_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
"""How much of a weight is expanded, or multiplied, at a time. On a CPU, its temporaries stay under
the size that malloc maps anew each time. On a GPU, launches cost more than the arithmetic, so a
matrix of an 8B model is one run."""


class Block(Protocol):
    @property
    def size(self) -> Shape:
        """Its rows and columns."""

    @property
    def nbytes(self) -> int: ...

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """As floats, which the caller must not change."""

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        """`inputs @ block.T`"""


def row_runs(size: Shape, device: torch.device) -> Iterator[tuple[int, int]]:
    """The first row and the count of the runs that suit the device."""
    rows, columns = size
    step = max(1, RUN_ELEMENTS[device.type] // columns)
    step -= step % 64 if step > 64 else 0  # Kernels like it, and no word of codes is cut.
    return ((first, min(step, rows - first)) for first in range(0, rows, step))


@dataclass(slots=True)
class Codes:
    """A block of a quantized weight, in the tensors that store it."""

    recipe: Dequantize
    start: Shape
    shape: Shape
    """It may have dimensions of size 1 in front."""
    stored: Sequence[torch.Tensor]

    @property
    def size(self) -> Shape:
        return self.shape[-2:]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored)

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        values = self.recipe.compute(*self._narrowed(first, count), self.stored[0].device, dtype)
        return values.reshape(count, self.shape[-1])

    def plain(self, first: int, count: int) -> Plain:
        plain = self.recipe.plain(*self._narrowed(first, count))
        assert plain is not None
        return Plain._make(None if p is None else p.reshape(p.shape[-2:]) for p in plain)

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        runs = row_runs(self.size, inputs.device)
        outputs = [functional.linear(inputs, self.rows(*run, inputs.dtype)) for run in runs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _narrowed(self, first: int, count: int) -> tuple[Shape, Shape, Sequence[torch.Tensor]]:
        if count == self.shape[-2]:
            return self.start, self.shape, self.stored
        dim = len(self.shape) - 2
        start = replaced(self.start, dim, self.start[dim] + first)
        shape = replaced(self.shape, dim, count)
        held, needed = (
            self.recipe.regions(self.start, self.shape),
            self.recipe.regions(start, shape),
        )
        views = []
        for tensor, (source, (origin, _)) in zip(self.stored, held.items(), strict=True):
            corner, sizes = needed[source]
            offsets = map(operator.sub, corner, origin)
            views.append(tensor[*(slice(at, at + n) for at, n in zip(offsets, sizes, strict=True))])
        return start, shape, views


@dataclass(slots=True)
class Floats:
    """A block that was not quantized, such as an expert that an adapter has replaced."""

    values: torch.Tensor

    @property
    def size(self) -> Shape:
        return tuple(self.values.shape)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self.values.narrow(0, first, count).to(dtype)

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, self.values.to(inputs.dtype))


@dataclass(slots=True)
class Update:
    """A LoRA's `scale * up @ down`, which is never multiplied out for a product."""

    up: torch.Tensor
    down: torch.Tensor
    scale: float

    @property
    def size(self) -> Shape:
        return self.up.shape[0], self.down.shape[1]

    @property
    def nbytes(self) -> int:
        return self.up.nbytes + self.down.nbytes

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return (self.up.narrow(0, first, count).float() @ self.down.float() * self.scale).to(dtype)

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        # In float32, as peft does: the factors are too small for float16.
        narrow = functional.linear(inputs.float(), self.down.float()) * self.scale
        return functional.linear(narrow, self.up.float()).to(inputs.dtype)
