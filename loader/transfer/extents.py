"""The bytes of a storage that a view covers, without holding on to the storage."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardload.loader.core.values import Shape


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
