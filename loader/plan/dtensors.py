"""Parameters that torch has sharded, with `fully_shard` or `parallelize_module`.

A load fills the local tensor of such a parameter, through a loader made from its placements.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import nn

from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.tensors import modules_of
from shardload.loader.plan.regions import Param, Weight, expect_shape, plannable, write

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_Runs = list[range]
"""The indices that a rank has along one dimension, in the order in which it holds them."""


def may_have_dtensors() -> bool:
    return "torch.distributed.tensor" in sys.modules


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    """Without the import, which takes a second."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def reshard(module: nn.Module) -> None:
    """After a forward pass FSDP may show gathered copies, and what is written to those is lost."""
    if isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())):
        module.reshard()  # type: ignore[operator]


def local_of(tensor: DTensor) -> torch.Tensor:
    """This rank's shard, as a parameter if the whole is one."""
    local = tensor._local_tensor.detach()
    return nn.Parameter(local, requires_grad=False) if isinstance(tensor, nn.Parameter) else local


def with_local(tensor: DTensor, local: torch.Tensor) -> torch.Tensor:
    """Like `tensor`, but with another shard."""
    placing = tensor.device_mesh, tensor.placements
    new = type(tensor).from_local(local, *placing, shape=tensor.shape, stride=tensor.stride())
    held = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
    vars(held).update(vars(tensor))
    return held


def shard_loader(name: str, tensor: DTensor) -> Callable[..., None]:
    """Raises unless the placements show which elements this rank has."""
    try:
        runs = _runs_of(tensor)
    except _Unproven as reason:
        raise UsageError(
            f"{quote(name)} is a DTensor with the placements {list(tensor.placements)}, {reason}; "
            "load the model first, and shard it afterwards"
        ) from None
    shape = tuple(tensor.shape)

    @plannable
    def load(param: Param, weight: Weight) -> None:
        expect_shape(weight, shape)
        for block in itertools.product(*map(_placed, runs)):
            place, part = param, weight
            for dim, (position, run) in enumerate(block):
                place = place.narrow(dim, position, len(run))
                part = part.narrow(dim, run.start, len(run))
            write(place, part)

    return load


class _Unproven(Exception):
    """Its message continues a sentence about the placements."""


def _runs_of(tensor: DTensor) -> list[_Runs]:
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    mesh, placements = tensor.device_mesh, tensor.placements
    if (coordinate := mesh.get_coordinate()) is None:
        raise _Unproven("on a mesh that does not include this rank")
    cuts: list[list[_Cut]] = [[] for _ in tensor.shape]
    placement: Any
    for placement, index, count in zip(placements, coordinate, mesh.shape, strict=True):
        if type(placement) in (Shard, _StridedShard):
            cuts[placement.dim].append(_Cut(index, count, getattr(placement, "split_factor", 1)))
        elif type(placement) is not Replicate:
            raise _Unproven("which do not make each rank's part a slice of the whole")
    orders = (list(e.mesh_dims) for e in getattr(tensor._spec, "shard_order", None) or ())
    if _StridedShard not in map(type, placements) and any(o != sorted(o) for o in orders):
        raise _Unproven("which are applied in an order of their own")
    runs = [_runs_along(size, each) for size, each in zip(tensor.shape, cuts, strict=True)]
    expected, local = [sum(map(len, each)) for each in runs], tensor._local_tensor
    if expected != list(local.shape) and (all(expected) or local.numel()):
        raise _Unproven(f"by which this rank has {expected}, but it holds {list(local.shape)}")
    return runs


@dataclass(frozen=True)
class _Cut:
    """Chunk `index` of `count`, from each of `pieces` chunks."""

    index: int
    count: int
    pieces: int


def _runs_along(size: int, cuts: list[_Cut]) -> _Runs:
    runs = as_fsdp_cuts = [range(size)]
    is_even = True
    for cut in cuts:
        is_even &= sum(map(len, runs)) % (cut.count * cut.pieces) == 0
        pieces = [_chunk(runs, piece, cut.pieces) for piece in range(cut.pieces)]
        runs = [run for piece in pieces for run in _chunk(piece, cut.index, cut.count)]
    # FSDP cuts what TP has left, and calls that strided. With uneven sizes, it may not be.
    for cut in sorted(cuts, key=lambda cut: cut.pieces):
        as_fsdp_cuts = _chunk(as_fsdp_cuts, cut.index, cut.count)
    if not is_even and runs != as_fsdp_cuts:
        raise _Unproven(f"which can be read in two ways for the uneven size {size}")
    return runs


def _chunk(runs: _Runs, index: int, count: int) -> _Runs:
    """As `torch.chunk` cuts: the last chunks may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    first, stop = index * size, (index + 1) * size
    parts = (run[max(first - at, 0) : max(stop - at, 0)] for at, run in _placed(runs))
    return [part for part in parts if part]


def _placed(runs: _Runs) -> Iterator[tuple[int, range]]:
    return zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False)


def largest_mesh(model: nn.Module) -> DeviceMesh | None:
    """Of those over which this rank shares parameters of `model`."""
    meshes: list[DeviceMesh] = []
    for module in modules_of(model) if may_have_dtensors() else ():
        reshard(module)
        meshes += [p.device_mesh for p in module._parameters.values() if is_dtensor(p)]
    own = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
    return max(own, key=lambda mesh: mesh.size(), default=None)
