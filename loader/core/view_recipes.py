"""The recipes of views that neither strides nor parts can express. views.py makes them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from shardload.loader.core.formulas import Formula, formula_of
from shardload.loader.core.values import (
    BLOCK_ELEMENTS,
    Computed,
    Joined,
    LazyTensor,
    Shape,
    replaced,
    row_major_strides,
)

if TYPE_CHECKING:
    import torch

_LONGEST_GAP = 1 << 14  # Computing so many needless elements costs no more than another step.
_LARGEST_COVER = 4 * BLOCK_ELEMENTS


class Group(NamedTuple):
    """Dimensions of two shapes that hold the same elements. Those of size 1 are in no group."""

    old: tuple[int, ...]
    new: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def groups_of(old: Shape, new: Shape) -> tuple[Group, ...]:
    """The smallest groups, for two shapes with the same number of elements, which is not 0."""
    dims = [[dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups = []
    while dims[0]:
        taken: tuple[list[int], list[int]] = [], []
        counts = [1, 1]
        while not taken[0] or counts[0] != counts[1]:
            side = counts[1] < counts[0]
            taken[side].append(dim := dims[side].pop(0))
            counts[side] *= (old, new)[side][dim]
        groups.append(Group(tuple(taken[0]), tuple(taken[1])))
    return tuple(groups)


@dataclass(frozen=True)
class Permuted:
    source: LazyTensor
    order: Shape

    def block(self, start: Shape, shape: Shape) -> LazyTensor:
        """The block of the source that has the same elements."""
        back = [self.order.index(dim) for dim in range(len(shape))]
        return self.source.crop(tuple(start[d] for d in back), tuple(shape[d] for d in back))

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.block(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0].permute(self.order).contiguous()


class _Cover(NamedTuple):
    """The smallest block of a source around a block of its view, and where that lies in it."""

    start: Shape
    shape: Shape
    offset: int
    strides: Shape
    cut: int | None
    """The view's dimension in which to halve its block, if too much of the cover is needless."""


@dataclass(frozen=True)
class Reshaped:
    source: LazyTensor
    shape: Shape

    def block(self, start: Shape, shape: Shape) -> LazyTensor | None:
        """The block of the source that has the same elements, if there is one."""
        cover = _cover(self.source.shape, self.shape, start, shape)
        is_exact = math.prod(cover.shape) == math.prod(shape)
        return self.source.crop(cover.start, cover.shape) if is_exact else None

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        cover = _cover(self.source.shape, self.shape, start, shape)
        if cover.cut is None:
            return [self.source.crop(cover.start, cover.shape)]
        dim, whole = cover.cut, Computed(self, start, shape, self.source.element)
        half = shape[dim] // 2
        halves = whole.narrow(dim, 0, half), whole.narrow(dim, half, shape[dim] - half)
        return [Joined(halves, dim, shape, whole.element)]

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        block = self.block(start, shape)
        return formula_of(block) if block and block.shape[-2:] == shape[-2:] else None

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        cover, values = _cover(self.source.shape, self.shape, start, shape), inputs[0].contiguous()
        if cover.cut is not None:
            return values
        offset = int(values.storage_offset()) + cover.offset
        return values.as_strided(shape, cover.strides, offset).contiguous()


@functools.lru_cache(maxsize=1024)  # Every layer is cut in the same places.
def _cover(old: Shape, new: Shape, start: Shape, shape: Shape) -> _Cover:
    corner, sizes, strides = [0] * len(old), list(old), (0,) * len(new)
    offset, unit, cut, runs = 0, 1, None, 1
    for group in reversed(groups_of(old, new)):
        steps = dict(zip(group.new, _steps(new, group.new), strict=True))
        first = sum(start[dim] * step for dim, step in steps.items())
        last = first + sum((shape[dim] - 1) * step for dim, step in steps.items())
        for dim, step in zip(group.old, _steps(old, group.old), strict=True):
            corner[dim], sizes[dim] = first // step, last // step - first // step + 1
            first, last = first - corner[dim] * step, last - corner[dim] * step
            if sizes[dim] > 1:
                break
        for dim, step in steps.items():
            strides = replaced(strides, dim, step * unit)
        covered = math.prod(sizes[dim] for dim in group.old)
        offset, unit = offset + first * unit, unit * covered
        if covered != (wanted := math.prod(shape[dim] for dim in group.new)):
            cut = next(dim for dim in group.new if shape[dim] > 1)
            runs = 1 if last - first + 1 == wanted else shape[cut]
    if unit - math.prod(shape) <= runs * _LONGEST_GAP and unit <= _LARGEST_COVER:
        cut = None
    return _Cover(tuple(corner), tuple(sizes), offset, strides, cut)


def _steps(shape: Shape, dims: Sequence[int]) -> Shape:
    return row_major_strides(tuple(shape[dim] for dim in dims))


def beneath_views(value: LazyTensor) -> LazyTensor:
    """The block of another tensor that `value` only rearranges, or else `value` itself."""
    while isinstance(value, Computed) and isinstance(value.recipe, Permuted | Reshaped):
        if not value.numel() or (block := value.recipe.block(value.start, value.shape)) is None:
            break
        value = block
    return value
