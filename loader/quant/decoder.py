"""The one decoder. A scheme is a value of `Decoder`, which says how to read some stored tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.formulas import Coding, Decoding, decoding_of
from shardload.loader.core.values import LazyTensor, Shape

if TYPE_CHECKING:
    import torch

GridBlock = tuple[Shape, Shape]
"""The start and the shape of a block."""
Held = Mapping[int, "torch.Tensor"]
"""The regions that a block needs, by the number of their source."""

_LARGEST_SIZE = 2**30  # For the kernels' 32-bit indices.


class Groups(NamedTuple):
    """For columns that were grouped out of order."""

    source: int
    """Has each column's group, which is below `total`."""
    total: int


@dataclass(frozen=True, slots=True)
class Decoder:
    """`(code - zero) * scale * times + bias + plus`, in float32.

    Scale, zero and bias are grids, with one value for each `block` of codes. They are decoders too,
    so they can be packed, or have scales of their own. Decoders that share a source must have
    periods that cover the same bytes and the same weights.
    """

    source: int = 0
    """The number of the stored tensor with the codes. It may lack trailing dimensions of size 1."""
    coding: Coding | None = None
    """How its rows are packed. None if its elements are the codes."""
    block: Shape = ()
    """Its sizes in the last dimensions. In the others it has size 1."""
    scale: Decoder | None = None
    zero: Decoder | None = None
    bias: Decoder | None = None
    times: float = 1
    plus: float = 0
    divides: bool = False
    """Divide by the scale."""
    groups: Groups | None = None
    flat_width: int = 0
    """If set, the grids are vectors: blocks run on from one row of this width into the next."""
    transposed: bool = False
    """Swap the last two dimensions at the end. All else here is about the matrix before that."""

    @property
    def grids(self) -> tuple[Decoder | None, Decoder | None, Decoder | None]:
        return self.scale, self.zero, self.bias

    def turned(self, sizes: Shape) -> Shape:
        """Between the order of the result and the order of the codes."""
        return (*sizes[:-2], sizes[-1], sizes[-2]) if self.transposed else sizes

    def block_of(self, dims: int) -> Shape:
        return ((1,) * dims + self.block)[len(self.block) :]

    def regions(
        self, sources: Sequence[LazyTensor], start: Shape, shape: Shape
    ) -> Iterator[tuple[int, GridBlock]]:
        """What a block of the result needs of each source."""
        start, shape = self.turned(start), self.turned(shape)
        source = sources[self.source]
        if self.coding is None:
            yield self.source, (start[: len(source.shape)], shape[: len(source.shape)])
        else:
            count, words = self.coding.count, self.coding.nbytes // source.element.size
            first = start[-1] // count * words
            stop = min(-(-(start[-1] + shape[-1]) // count) * words, source.shape[-1])
            yield self.source, ((*start[:-1], first), (*shape[:-1], stop - first))
        if self.groups:
            yield self.groups.source, (start[-1:], shape[-1:])
        for grid in filter(None, self.grids):
            yield from grid.regions(sources, *self.touched(start, shape))

    def decoding(
        self, stored: ElementType, start: Shape, shape: Shape, block: Shape
    ) -> Decoding | None:
        """For a kernel, if the codes from `start` on are one matrix that it can do."""
        is_matrix = len(shape) > 1 and 0 < math.prod(shape) == math.prod(shape[-2:])
        if (
            not is_matrix
            or self.divides
            or self.plus
            or max(math.prod(shape), *block, 0) >= _LARGEST_SIZE
        ):
            return None
        if self.coding is None:
            decoding = decoding_of(stored)
        else:
            decoding = (
                None if self.coding.floats else Decoding(self.coding, start[-1] % self.coding.count)
            )
        if not (decoding and self.scale):
            return None if any(self.grids) or self.times != 1 else decoding
        rows, columns = ((block[dim], start[dim] % block[dim]) for dim in (-2, -1))
        return Decoding(decoding.coding, decoding.skipped, rows, columns, self.times)

    def touched(self, start: Shape, shape: Shape) -> GridBlock:
        """The part of the grids that a block of codes needs."""
        if self.flat_width:
            first, last = (
                (row * self.flat_width + column) // self.block[-1]
                for row, column in (start, (start[0] + shape[0] - 1, start[1] + shape[1] - 1))
            )
            return (first,), (last + 1 - first,)
        block = self.block_of(len(shape))
        begin = tuple(map(operator.floordiv, start, block))
        counts = tuple(
            map(operator.sub, grid_of(tuple(map(operator.add, start, shape)), block), begin)
        )
        if self.groups:
            return (*begin[:-1], 0), (*counts[:-1], self.groups.total)
        return begin, counts


def grid_of(shape: Shape, block: Shape) -> Shape:
    """How many blocks cover each dimension. The last of them may be partial."""
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def fits_grid(scale: Shape, shape: Shape, block: Shape) -> bool:
    """Whether `scale` has one value for each block. It may lack trailing dimensions of size 1."""
    return (*scale, *(1,) * (len(shape) - len(scale))) == grid_of(shape, block)
