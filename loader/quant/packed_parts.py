"""The parts of a packed matrix, and their products with a layer's inputs."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch.nn import functional

from shardload.loader.core.dtypes import element_of
from shardload.loader.core.files import Key
from shardload.loader.core.formulas import FORMULA_TARGETS
from shardload.loader.core.values import Computed, LazyTensor, Shape, replaced
from shardload.loader.quant.arithmetic import Kernels, kernels_for
from shardload.loader.quant.recipe import Dequantize

RUN_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
"""How much of a weight is expanded at a time. On a CPU, its temporaries stay under
the size that malloc maps anew each time. On a GPU, launches cost more than the arithmetic, so a
matrix of an 8B model is one run."""


class MatrixOffset(NamedTuple):
    """Where a part begins in a matrix, or in a stack of them."""

    matrix: int
    row: int
    column: int
    transposed: bool = False
    """Whether the part's rows are the matrix's columns."""

    def moved(self, dim: int, by: int) -> "MatrixOffset":
        """Along a dimension of the part, counted from the back."""
        if dim < -2:
            return self._replace(matrix=self.matrix + by)
        if (dim == -2) != self.transposed:
            return self._replace(row=self.row + by)
        return self._replace(column=self.column + by)


@dataclass(slots=True)
class PackedPart:
    """A packed matrix is the sum of its parts."""

    name: str
    place: MatrixOffset
    kind: Literal["codes", "floats", "update"]
    values: tuple[LazyTensor, ...]
    """One block, or the factors `up` and `down` of a low-rank update."""
    scale: float = 1

    @property
    def size(self) -> tuple[int, int]:
        """The rows and columns of the matrix that it covers."""
        rows, columns = (1, *self.values[0].shape)[-2], self.values[-1].shape[-1]
        return (columns, rows) if self.place.transposed else (rows, columns)

    def key(self) -> Key:
        return self.place, self.kind, self.scale, *[value.key() for value in self.values]

    def operands(self) -> list[LazyTensor]:
        """What must be in memory."""
        if self.kind != "codes":
            return list(self.values)
        [value] = self.values
        assert isinstance(value, Computed)
        return list(value.recipe.inputs(value.start, value.shape))


class Block(Protocol):
    @property
    def size(self) -> Shape:
        """Its rows and columns."""

    @property
    def nbytes(self) -> int: ...

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """As floats, which the caller must not change."""

    def add_product(self, inputs: torch.Tensor, outputs: torch.Tensor, turned: bool) -> None:
        """`outputs += inputs @ block.T`, or with `turned` `inputs @ block`."""


def row_runs(size: Shape, device: torch.device) -> Iterator[tuple[int, int]]:
    """The first row and the count of the runs that suit the device."""
    rows, columns = size
    step = max(1, RUN_ELEMENTS[device.type] // columns)
    step -= step % 64 if step > 64 else 0  # Kernels like it, and no word of codes is cut.
    return ((first, min(step, rows - first)) for first in range(0, rows, step))


@dataclass
class Codes:
    """A block of a quantized weight, in the tensors that store it."""

    recipe: Dequantize
    start: Shape
    shape: Shape
    """It may have dimensions of size 1 in front."""
    stored: Sequence[torch.Tensor]

    @functools.cached_property
    def kernels(self) -> Kernels | None:
        held = self.recipe.held(self.start, self.shape, self.stored)
        return kernels_for(self.recipe.decoder, self.start, self.shape, held)

    @property
    def size(self) -> Shape:
        return self.shape[-2:]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored)

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        values = self.recipe.compute(*self._narrowed(first, count), self.stored[0].device, dtype)
        return values.reshape(count, self.shape[-1])

    def add_product(self, inputs: torch.Tensor, outputs: torch.Tensor, turned: bool) -> None:
        # A kernel reads the inputs' memory, behind the back of autograd and of any subclass.
        has_gradient = torch.is_grad_enabled() and inputs.requires_grad
        is_plain = type(inputs) is torch.Tensor and not has_gradient
        suits = is_plain and element_of(inputs.dtype) in FORMULA_TARGETS
        if suits and self.kernels and self.kernels.multiply(inputs, outputs, turned):
            return
        for first, count in row_runs(self.size, inputs.device):
            rows = self.rows(first, count, inputs.dtype)
            if turned:
                outputs.add_(inputs.narrow(1, first, count) @ rows)
            else:
                outputs.narrow(1, first, count).add_(functional.linear(inputs, rows))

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

    def add_product(self, inputs: torch.Tensor, outputs: torch.Tensor, turned: bool) -> None:
        values = self.values.to(inputs.dtype)
        outputs.add_(inputs @ (values if turned else values.T))


@dataclass(slots=True)
class LowRankUpdate:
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

    def add_product(self, inputs: torch.Tensor, outputs: torch.Tensor, turned: bool) -> None:
        # In float32, as peft does: the factors are too small for float16.
        first, second = (self.up, self.down) if turned else (self.down.T, self.up.T)
        outputs.add_(inputs.float() @ first.float() * self.scale @ second.float())
