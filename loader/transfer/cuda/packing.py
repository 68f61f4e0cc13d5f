"""Which bytes travel in which slot. No I/O, and no device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardload.loader.dtypes import element_of
from shardload.loader.transfer.cuda.descriptors import (
    ALIGNED_BYTES,
    ALIGNED_FLOATS,
    BYTES_KIND,
    FLOAT_KINDS,
    ROW_BYTES,
    TILE_GROUPS,
)
from shardload.loader.transfer.pieces import Piece
from shardload.loader.values import Shape, Stored


class Part(NamedTuple):
    """Some of a piece: dense in a slot, and equally spaced rows in its tensor."""

    number: int
    """The position of its piece among all."""
    name: str
    source: Stored
    slot_offset: int
    tensor: torch.Tensor
    first: int
    """Elements from the start of the tensor. `run` and `stride` count elements too."""
    rows: int
    run: int
    stride: int

    @property
    def is_cast(self) -> bool:
        return self.source.element is not element_of(self.tensor.dtype)

    def views(self, slot: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Its source in `slot`, and its target, as rows. Without a cast they are bytes."""
        source = slot[self.slot_offset : self.slot_offset + self.source.nbytes]
        flat, scale = self.tensor.detach().as_strided((self.tensor.numel(),), (1,)), 1
        if self.is_cast:
            source = source.view(self.source.dtype)
        else:
            flat, scale = flat.view(torch.uint8), flat.itemsize
        shape = (self.rows, self.run * scale)
        target = flat[self.first * scale :].as_strided(shape, (self.stride * scale, 1))
        return source.view(shape), target


@dataclass
class Cargo:
    """What one slot carries: the bytes of its parts, and then a descriptor for each."""

    parts: list[Part] = field(default_factory=list)
    table_offset: int = 0
    stored_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.table_offset + ROW_BYTES * len(self.parts)

    @property
    def is_direct(self) -> bool:
        """Whether the one copy to the device can go straight to the parameter."""
        return len(self.parts) == 1 and self.parts[0].rows == 1 and not self.parts[0].is_cast

    def add(self, part: Part) -> None:
        size = part.source.nbytes
        self.parts.append(part)
        self.stored_bytes += size
        self.table_offset += size + -size % ALIGNED_BYTES

    def describe(self) -> tuple[list[tuple[int, ...]], int]:
        """The rows of its descriptor table, and how many tiles they make."""
        table: list[tuple[int, ...]] = []
        tiles = 0
        for part in self.parts:
            element = element_of(part.tensor.dtype)
            size = element.size
            if part.is_cast:
                kinds = FLOAT_KINDS[part.source.element], FLOAT_KINDS[element]
                run, stride, group = part.run, part.stride, ALIGNED_FLOATS
            else:
                kinds = BYTES_KIND, BYTES_KIND
                run, stride, group = part.run * size, part.stride * size, ALIGNED_BYTES
            address = part.tensor.data_ptr() + part.first * size
            if aligned := not (address % ALIGNED_BYTES or run % group or stride % group):
                run, stride = run // group, stride // group
            extent = (part.rows * run, run, stride, int(aligned))
            table.append((tiles, part.slot_offset, address, *extent, *kinds, part.number))
            tiles += -(-part.rows * run // TILE_GROUPS)
        return table, tiles


def pack(pieces: Sequence[Piece[Stored]], slot_bytes: int) -> Iterator[Cargo]:
    """Fill slots in file order, cutting a piece wherever a slot ends."""
    cargo = Cargo()
    for number in _file_order(pieces):
        piece = pieces[number]
        strides = piece.strides()
        remaining = [(piece.source, piece.offset())]
        while remaining:
            source, first = remaining.pop()
            room = slot_bytes - cargo.nbytes - ROW_BYTES
            room -= room % ALIGNED_BYTES
            rows = _as_rows(source.shape, strides)
            if rows and source.nbytes <= room:
                place = (cargo.table_offset, piece.tensor, first)
                cargo.add(Part(number, piece.name, source, *place, *rows))
            elif rows and cargo.parts and room < _smallest_cut(source):
                yield cargo
                cargo = Cargo()
                remaining.append((source, first))
            else:
                # With more than rows and columns, the outermost dimension is taken apart.
                dim = _outermost(source.shape)
                count = max(1, room // _smallest_cut(source)) if rows else 1
                rest = _narrowed(source, dim, count, source.shape[dim] - count)
                remaining.append((rest, first + count * strides[dim]))
                remaining.append((_narrowed(source, dim, 0, count), first))
    if cargo.parts:
        yield cargo


def _file_order(pieces: Sequence[Piece[Stored]]) -> list[int]:
    files = sorted({piece.source.file: None for piece in pieces}, key=str)
    ranks = {file: rank for rank, file in enumerate(files)}
    places = [(ranks[piece.source.file], piece.source.offset) for piece in pieces]
    return sorted(range(len(pieces)), key=places.__getitem__)


def _as_rows(shape: Shape, strides: Shape) -> tuple[int, int, int] | None:
    """A block of a contiguous tensor as (rows, run, stride), if two axes can describe it."""
    rows, run, stride = 1, 1, 0
    for size, step in zip(reversed(shape), reversed(strides), strict=True):
        if size == 1:
            continue
        if rows == 1 and step == run:
            run *= size
        elif rows == 1:
            rows, stride = size, step
        elif step == rows * stride:
            rows *= size
        else:
            return None
    return rows, run, stride or run


def _outermost(shape: Shape) -> int:
    return next((dim for dim, size in enumerate(shape) if size > 1), len(shape))


def _smallest_cut(source: Stored) -> int:
    """The bytes in one step along the outermost dimension."""
    return math.prod(source.shape[_outermost(source.shape) + 1 :]) * source.element.size


def _narrowed(source: Stored, dim: int, start: int, length: int) -> Stored:
    part = source.narrow(dim, start, length)
    assert isinstance(part, Stored)
    return part
