"""One file of torch.save for each rank, with that rank's DTensors, as verl writes FSDP's state."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import (
    MAX_DIMENSIONS,
    CheckpointError,
    quote,
    quote_some,
    refuse_if,
)
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.report import Note
from shardload.loader.core.values import Shape, Stored
from shardload.loader.core.waiting import in_parallel
from shardload.loader.formats.shard import Merged
from shardload.loader.formats.sharded.pieces import (
    Pieces,
    Saved,
    SavedPiece,
    blaming,
    count_of,
    fields_of,
    is_a,
    joined,
    list_of,
    require_few_pieces,
    require_few_ranks,
    require_files,
    shape_of,
)
from shardload.loader.formats.torch_file.pickles import Call, Damaged, Global
from shardload.loader.formats.torch_file.tensors import Unsupported, is_shape
from shardload.loader.formats.torch_file.weights import find_weights
from shardload.loader.storage.ranges import READS_AT_ONCE
from shardload.loader.storage.sources import open_file

_NAME = re.compile(r"model_world_size_([1-9]\d{0,8})_rank_\d+\.pt")
_CURE = "save the model with torch.distributed.checkpoint"


class _Split(NamedTuple):
    dim: int
    factor: int = 1
    """Above 1 where FSDP has split what tensor parallelism had split so many ways already."""


class _Local(NamedTuple):
    """What one rank has of a tensor. A plain one is whole, and has no mesh."""

    value: Stored
    shape: Shape
    splits: tuple[_Split | None, ...] = ()
    """For each dimension of the mesh. None where the ranks have copies."""
    coordinate: Shape = ()


def read(folder: Folder, key: str | None, config: JsonObject | None) -> Merged | None:
    """None if several ranks' files have no DTensors, so that each may be a whole model."""
    sizes = {m[0]: int(m[1]) for m in map(_NAME.fullmatch, folder.names()) if m}
    if not sizes:
        return None
    some = min(sizes)
    files = {some: open_file(folder, some)}
    first, notes = _read_rank(files[some], key)
    if set(sizes.values()) != {1} and not any(local.splits for local in first.values()):
        return None
    world, *others = sorted(set(sizes.values()))
    if others:
        raise CheckpointError(
            f"{folder} holds saves of {quote_some([world, *others])} ranks; move all but one away"
        )
    require_few_ranks(world, folder)
    require_few_pieces(world * len(first), folder)
    names = [f"model_world_size_{world}_rank_{rank}.pt" for rank in range(world)]
    require_files(folder, names, f"pieces of tensors such as {quote(next(iter(first)))}")
    folder.fetch(names)
    files = {name: files.get(name) or folder.file(name) for name in names}

    def read_rank(name: str) -> dict[str, _Local]:
        return first if name == some else _read_rank(files[name], key)[0]

    ranks = in_parallel(read_rank, names, READS_AT_ONCE)
    refuse_if(
        [
            f"{quote(name)} is in only one of {quote(some)} and {quote(file)}"
            for file, own in zip(names, ranks, strict=True)
            for name in sorted(own.keys() ^ first.keys())
        ],
        f"the files of {folder} disagree; take all from one save",
    )
    tensors = {name: _pieces(name, [own[name] for own in ranks]) for name in first}
    return Merged(joined(tensors, folder), tuple(files.values()), notes)


def _read_rank(file: ByteSource, key: str | None) -> tuple[dict[str, _Local], list[Note]]:
    saved = Saved.read(file)
    with blaming(saved.file):
        calls, notes = find_weights(saved.root, key, saved.file, saved.budget)
    return {name: _local(saved, name, call) for name, call in calls.items()}, notes


def _local(saved: Saved, name: str, call: Call) -> _Local:
    with blaming(saved.file, name):
        match call.arguments:
            case (_, Global(kind), (_, _, size, *_), state) if kind.endswith(".DTensor"):
                fields = fields_of(Call(kind, (), state), "its state")
            case (_, Global(kind), _, _) if kind.endswith(".ShardedTensor"):
                raise Unsupported(f"is a ShardedTensor of FSDP1; use FSDP2, or {_CURE}")
            case _:
                value = saved.tensor(call, name)
                return _Local(value, value.shape)
        shape, spec = shape_of(size, "its shape"), fields_of(fields.get("_spec"), "its layout")
        mesh = fields_of(spec.get("mesh"), "its mesh")
        place = list_of(mesh.get("_coordinate_on_dim"), "its place in the mesh")
        placements = list_of(spec.get("placements"), "its list of placements")
        if not 0 < len(placements) == len(place) <= MAX_DIMENSIONS:
            raise Damaged("its placements do not fit its mesh")
        splits = tuple(_split(placement, len(shape)) for placement in placements)
        _require_usual_order(spec.get("shard_order"), splits)
        value = saved.tensor(fields.get("_local_tensor"), name)
        return _Local(value, shape, splits, shape_of(tuple(place), "its place in the mesh"))


def _split(placement: Any, dims: int) -> _Split | None:
    if is_a(placement, "Replicate"):
        return None
    if not is_a(placement, "Shard") and not is_a(placement, "_StridedShard"):
        kind = placement.name.rpartition(".")[2] if isinstance(placement, Call) else "unknown"
        raise Unsupported(f"has the placement {quote(kind)}; only shards and replicas are read")
    fields = fields_of(placement, "a placement")
    dim = fields.get("dim")
    if type(dim) is not int or not -dims <= dim < dims:
        raise Damaged("it is split along a dimension that it does not have")
    return _Split(dim % dims, count_of(fields.get("split_factor", 1), "a split factor"))


def _require_usual_order(order: Any, splits: Sequence[_Split | None]) -> None:
    """Newer releases can say that the mesh's dimensions split a tensor in another order."""
    if any(split and split.factor != 1 for split in splits):
        return
    for entry in list_of(order or (), "its order of splits")[:MAX_DIMENSIONS]:
        match entry:
            case Call(_, (_, axes)) if is_shape(axes) and list(axes) == sorted(axes):
                continue
        raise Unsupported(f"is split in an order of its own; {_CURE}")


def _pieces(name: str, ranks: Sequence[_Local]) -> Pieces:
    first = ranks[0]
    for local in ranks:
        if (local.shape, local.splits) != (first.shape, first.splits):
            raise CheckpointError(
                f"{quote(name)} has another shape or placement in {local.value.file} than in "
                f"{first.value.file}; take all files from one save"
            )
    mesh = tuple(max(axis) + 1 for axis in zip(*(local.coordinate for local in ranks), strict=True))
    with blaming(first.value.file, name):
        order = _order_of_splits(first, mesh)
    # Of the ranks that hold copies, the first is read.
    owners = {tuple(local.coordinate[axis] for axis, _ in order): local for local in ranks[::-1]}
    pieces = []
    for local in owners.values():
        start, shape = [0] * len(first.shape), list(first.shape)
        for axis, dim in order:  # As torch.chunk cuts.
            step = -(-shape[dim] // mesh[axis])
            offset = min(step * local.coordinate[axis], shape[dim])
            start[dim], shape[dim] = start[dim] + offset, min(step, shape[dim] - offset)
        if not local.value.numel() and not math.prod(shape):  # Releases differ on its shape.
            local = local._replace(value=replace(local.value, shape=tuple(shape)))
        if local.value.shape != tuple(shape):
            raise CheckpointError(
                f"{quote(name)} has the shape {list(local.value.shape)} in {local.value.file}, but "
                f"its placement gives that rank {shape}; take all files from one save"
            )
        pieces.append(SavedPiece(tuple(start), local.value))
    return Pieces(first.shape, pieces)


def _order_of_splits(local: _Local, mesh: Shape) -> list[tuple[int, int]]:
    """Each dimension of the mesh that splits, with the tensor's dimension, in the order of cuts."""
    splits = [(axis, split) for axis, split in enumerate(local.splits) if split]
    for axis, (dim, factor) in splits:
        later = [(mesh[n], split.factor) for n, split in splits if n > axis and split.dim == dim]
        if factor != 1 and (later != [(factor, 1)] or local.shape[dim] % factor):
            raise Unsupported(f"is split with a stride that is not understood; {_CURE}")
    return [(axis, split.dim) for axis, split in sorted(splits, key=lambda s: s[1].factor != 1)]
