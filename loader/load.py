"""`load_model`: filling a module that the caller has built, or the caller's tensors."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any, Unpack

import torch
from torch import nn

from shardload.loader.adapters.prepare import Adapters
from shardload.loader.core.checkpoint import Source
from shardload.loader.core.devices import Device, choose_device
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.report import LoadReport
from shardload.loader.formats.opening import OpenOptions
from shardload.loader.pipeline import LoadPipeline, LoadRequest, Progress, ranks_of
from shardload.loader.plan.dtensors import is_dtensor, may_have_dtensors
from shardload.loader.plan.model import with_defaults
from shardload.loader.ranks.agreement import Group
from shardload.loader.storage.tensors import Tensors


def load_model(
    model: nn.Module | Mapping[str, torch.Tensor],
    source: Source | Tensors,
    *,
    adapters: Adapters = (),
    group: Group | None = None,
    device: Device | None = None,
    allow_missing: Collection[str] = (),
    allow_values: Collection[str] = (),
    progress: Progress | None = None,
    **options: Unpack[OpenOptions],
) -> LoadReport:
    """Fill the parameters and persistent buffers of any module, or raise `CheckpointError`.

    A `model` that maps names to tensors has those filled in place.
    `source` may also be a mapping or an iterable of names and tensors.
    Tensors keep their dtype and their device. Those on the meta device get memory on `device`,
    by default where the model's other tensors are. `group` defaults to that of the model's
    sharded layers, and all its ranks must make this call. `allow_missing` has the names,
    prefixes or globs of tensors that may keep their values, and `allow_values` of those that may
    hold any value. The other keywords are those of `open_checkpoint`.
    """
    is_mapping = isinstance(model, Mapping)
    model = with_defaults(_holding(model) if isinstance(model, Mapping) else model).loaded_module
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"a {type(model).__name__} cannot be loaded; give an nn.Module, or a mapping of names "
            "to the tensors to fill"
        )
    request = LoadRequest(source, adapters, options, allow_missing, allow_values)
    with LoadPipeline(request, model, ranks_of(model, group), progress) as pipeline:
        place = choose_device(device) if device else _device_of(model)
        pipeline.open(device=place)
        pipeline.load(place, keeps_ties=is_mapping)
    return pipeline.report


def _holding(tensors: Mapping[str, torch.Tensor]) -> nn.Module:
    """A module whose state is these very tensors, under these names."""
    root = nn.Module()
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise UsageError(
                f"{quote(name)} cannot be filled in place; the mapping must have names, each with "
                "a tensor that is not on the meta device"
            )
        *path, attribute = name.split(".")
        owner: Any = root
        for part in path:
            owner = owner._modules.get(part) or owner._modules.setdefault(part, nn.Module())
        owner._parameters[attribute] = tensor
    return root


def _device_of(model: nn.Module) -> torch.device:
    """Where the model's tensors with memory are, or else the default device."""
    parameters = model.parameters() if may_have_dtensors() else ()
    if meshes := {p.device_mesh.device_type for p in parameters if is_dtensor(p)}:
        return choose_device(min(meshes))
    real = (t.device for t in chain(model.parameters(), model.buffers()) if not t.is_meta)
    return next(real, None) or choose_device()
