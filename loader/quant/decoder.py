"""The one decoder. A scheme is a value of `Decoder`, which says how to read some stored tensors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.formulas import (
    KERNEL_FLOATS,
    Coding,
    Decoding,
    Encoded,
    Order,
    byte_coding,
)
from shardload.loader.core.values import LazyTensor, Shape

if TYPE_CHECKING:
    import torch

GridBlock = tuple[Shape, Shape]
"""The start and the shape of a block."""
Held = Mapping[int, "torch.Tensor"]
"""The regions that a block needs, by the number of their source."""
Elements = tuple[ElementType, ...]
"""Of the sources, by their numbers."""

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

    def encoded(
        self, elements: Elements, codes: Shape, start: Shape, shape: Shape
    ) -> Encoded | None:
        """For a kernel, if the block is one matrix that it can do. `codes` are their strides."""
        if len(shape) < 2 or not 0 < math.prod(shape) == shape[-2] * shape[-1] < _LARGEST_SIZE:
            return None
        by_columns = len(codes) > 1 and codes[-2] == 1 != codes[-1]
        for turned in (True, False) if by_columns else (False,):
            if decoding := _decoding(self, elements, len(shape), turned):
                (row, column), (rows, columns) = start[-2:], shape[-2:]
                if self.transposed == turned:
                    return Encoded(decoding, (row, column, rows, columns))
                return Encoded(decoding, (column, row, columns, rows), transposed=True)
        return None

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


@functools.lru_cache(maxsize=1024)
def _decoding(decoder: Decoder, elements: Elements, dims: int, turned: bool) -> Decoding | None:
    """`turned` is from the order of the decoder's codes."""
    element, coding, grids = elements[decoder.source], decoder.coding, []
    rows, columns = decoder.block_of(2)
    if coding and turned and (element.size != 4 or coding.floats or coding.fields[1:]):
        return None
    if not coding and element not in KERNEL_FLOATS:
        if element.bits != 8:
            return None
        coding = byte_coding(element)
    if max(rows, columns, decoder.flat_width) >= _LARGEST_SIZE or (decoder.flat_width and turned):
        return None
    for grid in decoder.grids:
        inner = 1 if decoder.flat_width else dims
        grids.append(_decoding(grid, elements, inner, turned != grid.transposed) if grid else None)
        if grid and (grid.groups or not grids[-1]):
            return None
    decoding = Decoding(
        decoder.source,
        element,
        coding,
        dims,
        turned,
        downwards=turned and decoder.coding is not None,
        block=(columns, rows) if turned else (rows, columns),
        grids=tuple(grids),
        times=decoder.times,
        plus=decoder.plus,
        divides=decoder.divides,
        flat_width=decoder.flat_width,
        order=decoder.groups and Order(*decoder.groups, of_rows=turned),
    )
    views = {(node.source, node.dims, node.turned) for node in decoding.nodes}
    return decoding if len(views) == len(decoding.readers) else None


def grid_of(shape: Shape, block: Shape) -> Shape:
    """How many blocks cover each dimension. The last of them may be partial."""
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def fits_grid(scale: Shape, shape: Shape, block: Shape) -> bool:
    """Whether `scale` has one value for each block. It may lack trailing dimensions of size 1."""
    return (*scale, *(1,) * (len(shape) - len(scale))) == grid_of(shape, block)
