"""Whole tensors from the pieces that ranks saved, and what the readers of all formats share."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardload.loader.core.errors import (
    MAX_PIECES,
    MAX_TRAINER_RANKS,
    CheckpointError,
    quote,
    refuse_if,
)
from shardload.loader.core.files import ByteSource, Folder, refuse_placeholder
from shardload.loader.core.values import Joined, LazyTensor, Shape, Stored, replaced
from shardload.loader.formats.shard import SNIFFED_BYTES
from shardload.loader.formats.torch_file.pickles import Call, Damaged, PickleBudget
from shardload.loader.formats.torch_file.tensors import (
    Locate,
    Unsupported,
    is_count,
    is_shape,
    is_tensor,
    read_container,
    view_of,
)

_COUNTERS = {"float32": "<f", "float64": "<d", "int32": "<i", "int64": "<q"}


@contextmanager
def blaming(file: ByteSource, name: str | None = None) -> Iterator[None]:
    """Turns what is wrong with a file, or with the tensor `name` in it, into a refusal."""
    try:
        yield
    except (Damaged, Unsupported) as fault:
        thing = file if name is None else f"{quote(name)} in {file}"
        if isinstance(fault, Unsupported):
            raise CheckpointError(f"{thing} {fault}") from None
        raise CheckpointError(
            f"{thing} is damaged: {fault}; let the save finish, or copy the file again"
        ) from None


@dataclass(frozen=True)
class Saved:
    """One rank's file of torch.save."""

    file: ByteSource
    root: Any
    locate: Locate
    budget: PickleBudget

    @classmethod
    def read(cls, file: ByteSource) -> "Saved":
        start, budget = file.read(0, SNIFFED_BYTES), PickleBudget(file)
        refuse_placeholder(file, start)
        with blaming(file):
            return cls(file, *read_container(file, start, budget), budget)

    def tensor(self, value: Any, name: str) -> Stored:
        self.budget.spend(10)
        with blaming(self.file, name):
            if not is_tensor(value):
                raise Damaged("it is missing, or no tensor")
            return view_of(value, self.locate)


def step_in(counter: Stored, data: bytes) -> int | None:
    """The value of an optimizer's counter, whose bytes start `data`. None if it is no count."""
    code = _COUNTERS.get(counter.element.name)
    if code is None or counter.numel() != 1 or len(data) < counter.nbytes:
        return None
    (value,) = struct.unpack_from(code, data)
    return int(value) if math.isfinite(value) else None


def fields_of(value: Any, what: str) -> dict[Any, Any]:
    """The items of a dict, or the attributes of an object."""
    match value:
        case dict(found) | Call(items=dict(found)) | Call(state=dict(found) | (_, dict(found))):
            return found
        case Call("collections.OrderedDict", ()):
            return {}
    raise Damaged(f"{what} is missing or invalid")


def named(value: Any, what: str) -> dict[str, Any]:
    """A dict whose keys are all names."""
    found = fields_of(value, what)
    if not all(isinstance(key, str) for key in found):
        raise Damaged(f"{what} has a key that is no name")
    return found


def list_of(value: Any, what: str) -> list[Any] | tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        raise Damaged(f"{what} is missing or invalid")
    return value


def count_of(value: Any, what: str) -> int:
    if not is_count(value):
        raise Damaged(f"{what} is missing or invalid")
    return value


def shape_of(value: Any, what: str) -> Shape:
    if isinstance(value, Call) and value.name == "torch.Size" and value.arguments:
        value = value.arguments[0]
    if not is_shape(value):
        raise Damaged(f"{what} is missing or invalid")
    return value


def is_a(value: Any, kind: str) -> bool:
    """By the last part of its class's name: torch moves classes between releases."""
    return isinstance(value, Call) and value.name.endswith(f".{kind}")


class SavedPiece(NamedTuple):
    start: Shape
    value: Stored

    def stop(self, dim: int) -> int:
        return self.start[dim] + self.value.shape[dim]


class Pieces(NamedTuple):
    """Of one tensor. There is at least one, which may be empty."""

    shape: Shape
    pieces: list[SavedPiece]


class _BadPieces(Exception):
    """Continues a sentence about a tensor."""


def joined(tensors: Mapping[str, Pieces], folder: Folder) -> dict[str, LazyTensor]:
    """Refuses unless every element of every tensor lies in exactly one piece."""
    wholes, problems = {}, []
    for name, (shape, pieces) in tensors.items():
        try:
            wholes[name] = _whole(shape, pieces)
        except _BadPieces as mismatch:
            problems.append(f"{quote(name)} {mismatch}")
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


def _whole(shape: Shape, pieces: Sequence[SavedPiece]) -> LazyTensor:
    first = pieces[0].value
    for start, value in pieces:
        if value.element is not first.element:
            raise _BadPieces(
                f"is {first.element.name} in {first.file}, but {value.element.name} in {value.file}"
            )
        if not len(start) == len(value.shape) == len(shape) or (
            value.numel() and any(map(int.__gt__, map(int.__add__, start, value.shape), shape))
        ):
            raise _BadPieces(
                f"has the shape {list(shape)}, but {value.file} has a piece of {list(value.shape)} "
                f"at {list(start)}"
            )
    if not math.prod(shape):
        return Joined((), 0, shape, first.element)
    if not (filled := [piece for piece in pieces if piece.value.numel()]):
        raise _BadPieces(f"has only empty pieces, as in {first.file}")
    # Twice through the dimensions: columns may each be cut at their own rows.
    return _block(filled, (0,) * len(shape), shape, [*range(len(shape))] * 2)


def _block(
    pieces: Sequence[SavedPiece], start: Shape, shape: Shape, dims: Sequence[int]
) -> LazyTensor:
    """The block that `pieces` should fill, cut in each of `dims` wherever no piece crosses."""
    if len(pieces) == 1 and (pieces[0].start, pieces[0].value.shape) == (start, shape):
        return pieces[0].value
    if not dims:
        files = _some_files(piece.value.file for piece in pieces)
        raise _BadPieces(f"has pieces that overlap or interlock from {list(start)} on, in {files}")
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


def _slabs(pieces: Sequence[SavedPiece], dim: int) -> list[tuple[int, int, list[SavedPiece]]]:
    """The ranges of `dim` between which no piece reaches, each with its pieces."""
    slabs: list[tuple[int, int, list[SavedPiece]]] = []
    for piece in sorted(pieces, key=lambda piece: piece.start[dim]):
        if slabs and piece.start[dim] < slabs[-1][1]:
            first, stop, slab = slabs[-1]
            slab.append(piece)
            slabs[-1] = first, max(stop, piece.stop(dim)), slab
        else:
            slabs.append((piece.start[dim], piece.stop(dim), [piece]))
    return slabs


def _gap(dim: int, first: int, stop: int, neighbour: SavedPiece) -> _BadPieces:
    return _BadPieces(
        f"has a gap at {first}:{stop} of dimension {dim}, next to its piece in "
        f"{neighbour.value.file}"
    )


def _some_files(files: Iterable[ByteSource]) -> str:
    return " and ".join(map(str, list(dict.fromkeys(files))[:2]))
