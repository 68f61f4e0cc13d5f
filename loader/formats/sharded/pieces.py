"""Whole tensors from the pieces that ranks saved, and what the readers of all formats share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.limits import MAX_PIECES, MAX_TRAINER_RANKS
from shardload.loader.core.values import Joined, LazyTensor, Shape, Stored, replaced


class Piece(NamedTuple):
    start: Shape
    value: Stored

    def stop(self, dim: int) -> int:
        return self.start[dim] + self.value.shape[dim]


class Pieces(NamedTuple):
    """Of one tensor. There is at least one, which may be empty."""

    shape: Shape
    pieces: list[Piece]


class _Misfit(Exception):
    """Continues a sentence about a tensor."""


def joined(tensors: Mapping[str, Pieces], folder: Folder) -> dict[str, LazyTensor]:
    """Refuses unless every element of every tensor lies in exactly one piece."""
    wholes, problems = {}, []
    for name, (shape, pieces) in tensors.items():
        try:
            wholes[name] = _whole(shape, pieces)
        except _Misfit as misfit:
            problems.append(f"{quote(name)} {misfit}")
    refuse_if(
        problems, f"the pieces in {folder} do not fit together; take all files from one whole save"
    )
    return wholes


def require_few_pieces(count: int, folder: Folder) -> None:
    if count > MAX_PIECES:
        raise CheckpointError(f"{folder} has more pieces than the limit of {MAX_PIECES:,}")


def require_few_ranks(count: int, folder: Folder) -> None:
    if count > MAX_TRAINER_RANKS:
        raise CheckpointError(
            f"{folder} is a save of {count:,} ranks; the limit is {MAX_TRAINER_RANKS:,}"
        )


def require_files(folder: Folder, names: Iterable[str], held: str) -> None:
    """`held` says what is lost with one of them."""
    present = set(folder.names())
    refuse_if(
        [f"{quote(name)} is missing, with {held}" for name in names if name not in present],
        lacks_files(folder),
    )


def lacks_files(folder: Folder) -> str:
    return f"{folder} lacks the files of some ranks; let the save finish, and copy from every node"


def _whole(shape: Shape, pieces: Sequence[Piece]) -> LazyTensor:
    first = pieces[0].value
    for start, value in pieces:
        if value.element is not first.element:
            raise _Misfit(
                f"is {first.element.name} in {first.file}, but {value.element.name} in {value.file}"
            )
        if not len(start) == len(value.shape) == len(shape) or (
            value.numel() and any(map(int.__gt__, map(int.__add__, start, value.shape), shape))
        ):
            raise _Misfit(
                f"has the shape {list(shape)}, but {value.file} has a piece of {list(value.shape)} "
                f"at {list(start)}"
            )
    if not math.prod(shape):
        return Joined((), 0, shape, first.element)
    if not (filled := [piece for piece in pieces if piece.value.numel()]):
        raise _Misfit(f"has only empty pieces, as in {first.file}")
    # Twice through the dimensions: columns may each be cut at their own rows.
    return _block(filled, (0,) * len(shape), shape, [*range(len(shape))] * 2)


def _block(pieces: Sequence[Piece], start: Shape, shape: Shape, dims: Sequence[int]) -> LazyTensor:
    """The block that `pieces` should fill, cut in each of `dims` wherever no piece crosses."""
    if len(pieces) == 1 and (pieces[0].start, pieces[0].value.shape) == (start, shape):
        return pieces[0].value
    if not dims:
        files = _some_files(piece.value.file for piece in pieces)
        raise _Misfit(f"has pieces that overlap or interlock from {list(start)} on, in {files}")
    dim, parts = dims[0], []
    position, end = start[dim], start[dim] + shape[dim]
    for first, stop, slab in _slabs(pieces, dim):
        if first != position:
            raise _gap(dim, position, first, slab[0])
        inner = replaced(start, dim, first), replaced(shape, dim, stop - first)
        parts.append(_block(slab, *inner, dims[1:]))
        position = stop
    if position != end:
        raise _gap(dim, position, end, max(pieces, key=lambda piece: piece.stop(dim)))
    return parts[0] if len(parts) == 1 else Joined(tuple(parts), dim, shape, parts[0].element)


def _slabs(pieces: Sequence[Piece], dim: int) -> list[tuple[int, int, list[Piece]]]:
    """The ranges of `dim` between which no piece reaches, each with its pieces."""
    slabs: list[tuple[int, int, list[Piece]]] = []
    for piece in sorted(pieces, key=lambda piece: piece.start[dim]):
        if slabs and piece.start[dim] < slabs[-1][1]:
            first, stop, slab = slabs[-1]
            slab.append(piece)
            slabs[-1] = first, max(stop, piece.stop(dim)), slab
        else:
            slabs.append((piece.start[dim], piece.stop(dim), [piece]))
    return slabs


def _gap(dim: int, first: int, stop: int, neighbour: Piece) -> _Misfit:
    return _Misfit(
        f"has a gap at {first}:{stop} of dimension {dim}, next to its piece in "
        f"{neighbour.value.file}"
    )


def _some_files(files: Iterable[ByteSource]) -> str:
    return " and ".join(map(str, list(dict.fromkeys(files))[:2]))
