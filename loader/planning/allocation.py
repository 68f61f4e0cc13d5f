"""Memory for the targets of a plan that have none, or need their own."""

from collections.abc import Sequence

import torch
from torch import nn

from shardload.loader.planning.dtensors import is_dtensor, with_local
from shardload.loader.planning.plan import Target
from shardload.loader.system.devices import FittingSize, choose_device, require_room
from shardload.loader.transfer.memory import allocate_like


def device_of(model: nn.Module) -> torch.device:
    """Where the model's tensors with memory are, or else the default device."""
    if meshes := {p.device_mesh.device_type for p in model.parameters() if is_dtensor(p)}:
        return choose_device(min(meshes))
    real = (t.device for t in (*model.parameters(), *model.buffers()) if not t.is_meta)
    return next(real, None) or choose_device()


def allocate(
    targets: Sequence[Target], device: torch.device, fitting: FittingSize | None
) -> dict[Target, torch.Tensor]:
    by_device: dict[torch.device, list[Target]] = {}
    for target in targets:
        current = target.entries[0].tensor
        by_device.setdefault(device if current.is_meta else current.device, []).append(target)
    tensors: dict[Target, torch.Tensor] = {}
    for place, local in by_device.items():
        templates = [target.entries[0].tensor for target in local]
        require_room(place, sum(template.nbytes for template in templates), fitting)
        tensors.update(zip(local, allocate_like(templates, place), strict=True))
    return tensors


def install(target: Target, tensor: torch.Tensor) -> None:
    """Put `tensor` in all places of the target. It gets the old one's class and attributes."""
    old = target.entries[0].tensor
    if (dtensor := target.entries[0].dtensor) is not None:
        tensor = with_local(dtensor, tensor)
    elif type(old) is not torch.Tensor:
        tensor = torch.Tensor._make_subclass(type(old), tensor, old.requires_grad)
    vars(tensor).update(vars(old))
    for entry in target.entries:
        entry.install(tensor)
