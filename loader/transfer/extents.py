"""torch's views, which are an offset and strides, as the bytes and the blocks that they cover."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardload.loader.core.copies import Copy
from shardload.loader.core.values import LazyTensor, Shape, row_major_strides
from shardload.loader.core.views import permute, reshape, select


class Extent(NamedTuple):
    start: int
    """In bytes from the start of the storage. Strides count elements."""
    shape: Shape
    strides: Shape
    element_size: int

    @classmethod
    def of(cls, view: torch.Tensor) -> "Extent":
        size = view.element_size()
        return cls(int(view.storage_offset()) * size, tuple(view.shape), view.stride(), size)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_size

    @property
    def stop(self) -> int:
        return self.start + _span(self.shape, self.strides) * self.element_size

    def runs(self) -> tuple[NDArray[np.int64], int]:
        """Where each unbroken run of bytes starts, and the length that they all have."""
        starts, length = np.array([self.start], np.int64), self.element_size
        for stride, count in sorted(zip(self.strides, self.shape, strict=True)):
            step = stride * self.element_size
            if step == length:
                length *= count
            elif count != 1:
                starts = np.add.outer(np.arange(count) * step, starts).ravel()
        return starts, length


@functools.lru_cache(maxsize=1024)  # Thousands of experts share a few shapes.
def _span(shape: Shape, strides: Shape) -> int:
    return sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + 1


def union_bytes(extents: Iterable[Extent]) -> int:
    """How many bytes at least one of the extents covers."""
    runs = [extent.runs() for extent in set(extents) if extent.nbytes]
    if not runs:
        return 0
    starts = np.concatenate([starts for starts, _ in runs])
    stops = np.concatenate([starts + length for starts, length in runs])
    # With starts and stops each in order, a gap is a start beyond the stop before it.
    starts.sort()
    stops.sort()
    return int(stops[-1] - starts[0] - np.maximum(starts[1:] - stops[:-1], 0).sum())


class _Box(NamedTuple):
    """A view as the block (`start`, `shape`) of its memory, if that is given the shape `whole`."""

    whole: Shape
    start: Shape
    shape: Shape
    order: Shape
    """The view's dimensions, in the order that they have in the memory."""


def _box_of(numel: int, offset: int, shape: Shape, strides: Shape) -> _Box | None:
    if (frame := _frame(numel, shape, strides)) is None:
        return None
    whole, block, order = frame
    steps = row_major_strides(whole)
    start = tuple(offset // step % size for step, size in zip(steps, whole, strict=True))
    fits = all(at + n <= size for at, n, size in zip(start, block, whole, strict=True))
    return _Box(whole, start, block, order) if fits else None


@functools.lru_cache(maxsize=1024)
def _frame(numel: int, shape: Shape, strides: Shape) -> tuple[Shape, Shape, Shape] | None:
    order = tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    axes = [(strides[dim], shape[dim]) for dim in order if shape[dim] > 1]
    if not axes or axes[-1][0] != 1:
        axes.append((1, 1))
    steps = list(itertools.pairwise([numel, *(stride for stride, _ in axes)]))
    if any(not inner or outer % inner for outer, inner in steps):
        return None
    return tuple(outer // inner for outer, inner in steps), tuple(n for _, n in axes), order


def lazy_view(value: LazyTensor, view: Extent) -> LazyTensor | None:
    """What `view` would show of `value` in row-major memory. None for a view that is no block."""
    first, last = view.start // view.element_size, view.stop // view.element_size - 1
    # One expert is taken out of a stack first, since a stack may be costly to reshape.
    while len(value.shape) > 2 and first // (step := math.prod(value.shape[1:])) == last // step:
        value, first, last = select(value, 0, first // step), first % step, last % step
    if (box := _box_of(value.numel(), first, view.shape, view.strides)) is None:
        return None
    block = reshape(value, box.whole).crop(box.start, box.shape)
    in_order = reshape(block, [view.shape[dim] for dim in box.order])
    return permute(in_order, [box.order.index(dim) for dim in range(len(view.shape))])


def copy_into(name: str, value: LazyTensor, target: torch.Tensor) -> Copy[LazyTensor] | None:
    """`target.copy_(value)`, for as many elements. None for a target that is no block."""
    if target.is_contiguous():
        return Copy(name, value, target, (0,) * target.dim())
    place = Extent.of(target)
    numel = target.untyped_storage().nbytes() // place.element_size
    box = _box_of(numel, place.start // place.element_size, place.shape, place.strides)
    if box is None:
        return None
    whole = target.detach().as_strided(box.whole, row_major_strides(box.whole), 0)
    block = reshape(permute(reshape(value, place.shape), box.order), box.shape)
    return Copy(name, block, whole, box.start)
