"""The arithmetic that all supported schemes share: codes, times a scale for each block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.formulas import Formula, Grids, formula_of
from shardload.loader.core.values import Computed, LazyTensor, Shape

if TYPE_CHECKING:
    import torch

_SMALLEST_BLOCK = 8  # For a formula, whose scales are read whole and must stay small.


def grid_of(shape: Shape, block: Shape) -> Shape:
    """How many blocks cover each dimension. The last of them may be partial."""
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def fits_grid(scale: Shape, shape: Shape, block: Shape) -> bool:
    """Whether `scale` has one value for each block. It may lack trailing dimensions of size 1."""
    return (*scale, *(1,) * (len(shape) - len(scale))) == grid_of(shape, block)


def affine(
    codes: LazyTensor,
    scale: LazyTensor,
    block: Shape,
    element: ElementType,
    *,
    zero: LazyTensor | None = None,
    bias: LazyTensor | None = None,
) -> LazyTensor:
    """`(codes - zero) * scale + bias`, in float32. The caller has checked `fits_grid`."""
    return Computed.whole(_Affine(codes, scale, zero, bias, block), codes.shape, element)


def by_column(grid: LazyTensor, groups: LazyTensor, group_size: int, name: str) -> LazyTensor:
    """`grid[:, groups]`: the scales of a weight whose columns were grouped out of order."""
    recipe = _ByColumn(grid, groups, group_size, name)
    return Computed.whole(recipe, (grid.shape[0], groups.shape[0]), grid.element)


@dataclass(frozen=True, slots=True)
class _Affine:
    codes: LazyTensor
    scale: LazyTensor
    zero: LazyTensor | None
    bias: LazyTensor | None
    block: Shape

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        first = tuple(map(int.__floordiv__, start, self.block))
        stop = grid_of(tuple(map(int.__add__, start, shape)), self.block)
        counts = tuple(map(int.__sub__, stop, first))
        grids = [g for g in (self.scale, self.zero, self.bias) if g is not None]
        touched = [grid.crop(first[: len(grid.shape)], counts[: len(grid.shape)]) for grid in grids]
        return [self.codes.crop(start, shape), *touched]

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        codes, scale, *others = self.inputs(start, shape)
        formula = formula_of(codes)
        if formula is None or math.prod(self.block) < _SMALLEST_BLOCK:
            return None
        rows, columns = ((self.block[dim], start[dim] % self.block[dim]) for dim in (-2, -1))
        zero = None if self.zero is None else others[0]
        bias = None if self.bias is None else others[-1]
        return formula.scaled(Grids(rows, columns, scale, zero, bias))

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        values = inputs[0].float()
        scale, *others = (self._spread(grid, start, shape) for grid in inputs[1:])
        if self.zero is not None:
            values -= others[0]
        values *= scale
        if self.bias is not None:
            values += others[-1]
        return values

    def _spread(self, grid: torch.Tensor, start: Shape, shape: Shape) -> torch.Tensor:
        """The values of the touched blocks, so that they broadcast to the elements."""
        import torch

        grid = grid.float().reshape(*grid.shape, *(1,) * (len(shape) - grid.dim()))
        for dim in reversed(range(len(shape))):
            step, skipped = self.block[dim], start[dim] % self.block[dim]
            if step == 1 or grid.shape[dim] == 1:
                continue
            if dim == len(shape) - 1 and step <= shape[dim]:
                # Filling runs is several times faster than gathering single elements.
                runs = grid.unsqueeze(-1).expand(*grid.shape, step)
                grid = runs.flatten(-2).narrow(dim, skipped, shape[dim])
            else:
                positions = torch.arange(skipped, skipped + shape[dim], device=grid.device)
                grid = grid.index_select(dim, positions // step)
        return grid


@dataclass(frozen=True, slots=True)
class _ByColumn:
    grid: LazyTensor
    groups: LazyTensor
    group_size: int
    name: str

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.grid.narrow(0, start[0], shape[0]), self.groups.narrow(0, start[1], shape[1])]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        import torch

        grid, groups = inputs
        if (groups == -1).all():  # What compressed-tensors saves if it did not reorder.
            groups = torch.arange(start[1], start[1] + shape[1], device=device) // self.group_size
        if ((groups < 0) | (groups >= grid.shape[1])).any():
            raise CheckpointError(
                f"{quote(self.name)} names a group that has no scale: the file is damaged"
            )
        return grid.float().index_select(1, groups)
