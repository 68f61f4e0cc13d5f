"""The places in a model that a checkpoint fills, and the names that lead to each."""

import functools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.names import WRAPPERS
from shardload.loader.core.report import Note
from shardload.loader.core.tensors import Packed, require_fillable
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.plan.dtensors import (
    is_dtensor,
    local_of,
    may_have_dtensors,
    reshard,
    shard_loader,
)
from shardload.loader.plan.regions import Param, Region, TensorMismatch, Weight, is_plannable, write

ShardId = Hashable

_USUAL_PACKING = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}

# Older releases of transformers saved these; models now compute them from the config.
_SAVED_BUFFER = re.compile(
    r"(^|\.)(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)"
    r"|position_ids|attn\.masked_bias|h\.\d+\.attn\.bias)$"
)

_COST_OF_LEAVING_THE_PLAN = (
    "its weight_loader is not @plannable, so its shapes are checked only as it writes; "
    "the model cannot be reloaded, and load_model does not dequantize for it"
)

FusedNames = Mapping[str, Mapping[str, ShardId]]
"""For the name of a fused module, the shard id of each part's name."""


@dataclass(eq=False, slots=True)
class StateEntry:
    """One entry of a model's state dict. Tied parameters have several."""

    name: str
    module: nn.Module
    attribute: str
    tensor: torch.Tensor
    loader: Callable[..., Any] | None
    parts: Mapping[str, ShardId] = field(default_factory=dict)
    """The separate tensors that it fuses, by what follows `scope` in their names."""
    scope: str = ""
    dtensor: Any = None
    """What the module holds, if `tensor` is only the local part of that."""

    is_foreign: bool = field(init=False)
    """Whether code that we do not own loads it, so that it cannot be planned."""

    def __post_init__(self) -> None:
        self.is_foreign = self.loader is not None and not is_plannable(self.loader)

    @property
    def part_names(self) -> list[str]:
        scope = self.scope
        return [scope + part for part in self.parts]

    @property
    def layer_name(self) -> str:
        """Of the module that holds it. The model itself goes by its class."""
        return self.name.rpartition(".")[0] or type(self.module).__name__

    @property
    def memory(self) -> Hashable:
        """Equal for entries that are tied."""
        tensor = self.tensor
        if isinstance(tensor, Packed) or not tensor.numel():
            return id(tensor if self.dtensor is None else self.dtensor)
        layout = tensor.shape, tensor.stride(), tensor.dtype
        if tensor.is_meta:  # It has no address, but `a.data = b.data` still shares the storage.
            return tensor.untyped_storage(), tensor.storage_offset(), layout
        return tensor.device, tensor.data_ptr(), layout

    def load(self, param: Param, weight: Weight, shard_id: ShardId) -> None:
        """Run its loader, or copy whole. Loaders of unfused layers may take no shard id."""
        (self.loader or write)(param, weight, *(() if shard_id is None else (shard_id,)))

    def plan(self, name: str, weight: LazyTensor, shard_id: ShardId) -> list[Copy[LazyTensor]]:
        """The copies that `load` would make. Raises `TensorMismatch` if the tensor is at fault."""
        tensor, copies = self.tensor, []

        def record(start: Shape, source: LazyTensor) -> None:
            copies.append(Copy(name, source, tensor, start))

        shape = tuple(tensor.shape)
        region = Region((0,) * len(shape), shape, element_of(tensor.dtype), record, self.attribute)
        try:
            self.load(region, weight, shard_id)
        except CheckpointError:
            raise
        except IndexError as error:  # A loader without `expect_shape` has met a small tensor.
            raise TensorMismatch(
                f"has the shape {list(weight.shape)}, which the weight_loader of "
                f"{quote(self.layer_name)} cannot slice: {error}"
            ) from error
        except Exception as error:
            raise UsageError(
                f"the weight_loader of {quote(self.layer_name)}, a {type(self.module).__name__}, "
                f"cannot be planned: for {quote(self.attribute)} it raised {type(error).__name__} "
                f"{quote(error)}. A @plannable loader gets placeholders without values, and may "
                "only use shape, dtype, narrow, expect_shape and write; if it needs more, "
                "remove @plannable"
            ) from error
        return copies

    def install(self, tensor: torch.Tensor) -> None:
        setattr(self.module, self.attribute, tensor)


class Routes(Mapping[str, tuple[StateEntry, ShardId]]):
    """Every name that a checkpoint may use. The shard id of a whole tensor is None.

    Names of parts are not spelled out until they are asked for, as layers of experts have many.
    """

    def __init__(self, by_name: Mapping[str, StateEntry]) -> None:
        self._by_name = by_name
        self.fusing = [entry for entry in reversed([*by_name.values()]) if entry.parts]
        """Of two that claim a name, the first gets it."""
        self._by_scope: dict[str, list[StateEntry]] = {}
        for entry in self.fusing:
            self._by_scope.setdefault(entry.scope, []).append(entry)
        self._lengths = {len(scope) for scope in self._by_scope}

    def __getitem__(self, name: str) -> tuple[StateEntry, ShardId]:
        if route := self._find(name):
            return route
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        parts = (name for entry in reversed(self.fusing) for name in entry.part_names)
        return iter(dict.fromkeys((*parts, *self._by_name)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _find(self, name: str) -> tuple[StateEntry, ShardId] | None:
        if whole := self._by_name.get(name):
            return whole, None
        for length in self._lengths:
            for entry in self._by_scope.get(name[:length], ()):
                if (part := name[len(entry.scope) :]) in entry.parts:
                    return entry, entry.parts[part]
        return None


@dataclass
class StateEntries:
    by_name: dict[str, StateEntry] = field(default_factory=dict)
    transient: dict[str, torch.Tensor] = field(default_factory=dict)
    """Buffers that the model computes for itself."""

    @property
    def has_foreign(self) -> bool:
        return any(entry.is_foreign for entry in self.by_name.values())

    def computes(self, name: str) -> bool:
        """Whether a checkpoint's tensor of that name is a buffer that the model makes itself."""
        return name in self.transient or bool(_SAVED_BUFFER.search(name))

    def routes(self) -> Routes:
        return Routes(self.by_name)

    def unplanned(self) -> list[Note]:
        """A note for each layer whose loader cannot be planned."""
        layers = {entry.layer_name: None for entry in self.by_name.values() if entry.is_foreign}
        return [Note("unplanned", name, _COST_OF_LEAVING_THE_PLAN) for name in layers]

    def ties(self) -> list[list[StateEntry]]:
        """The entries, grouped by the tensor that they hold."""
        groups: dict[Hashable, list[StateEntry]] = {}
        for entry in self.by_name.values():
            groups.setdefault(entry.memory, []).append(entry)
        return list(groups.values())


def find_entries(model: nn.Module) -> StateEntries:
    """A module names fused parts with `packed_modules_mapping`, for everything below it.

    One that stacks tensors has a method `checkpoint_parts(attribute)`, which maps names relative
    to the module to shard ids.
    """
    entries, has_dtensors = StateEntries(), may_have_dtensors()
    declared: Any = functools.cache(getattr)  # Asking a class for what it lacks is slow.
    packings = {"": _read_packing(_USUAL_PACKING)}
    for prefix, module, parent in _walk(model):
        kind, packing = type(module), packings[parent]
        if own := vars(module).get(_MAPPING) or declared(kind, _MAPPING, None):
            packing = {**packing, **_read_packing(own)}
        packings[prefix] = packing
        if has_dtensors:
            reshard(module)
        if not (module._parameters or module._buffers):
            continue
        scope, _, leaf = prefix[:-1].rpartition(".")
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None:
                continue
            name = prefix + attribute
            if attribute in module._non_persistent_buffers_set:
                entries.transient[name] = tensor
                continue
            if has_dtensors and is_dtensor(tensor):
                entries.by_name[name] = _local_entry(name, module, attribute, tensor)
                continue
            require_fillable(name, tensor)
            loader = _loader_of(module, tensor, declared(kind, "weight_loader", None))
            entry = StateEntry(name, module, attribute, tensor, loader)
            entries.by_name[name] = entry
            if declared(kind, "checkpoint_parts", None):
                entry.parts = module.checkpoint_parts(attribute)  # type: ignore[operator]
                entry.scope = prefix
            elif entry.loader is not None and leaf in packing:
                entry.parts = {f"{part}.{attribute}": n for part, n in packing[leaf].items()}
                entry.scope = f"{scope}.".removeprefix(".")
    return entries


def _local_entry(name: str, module: nn.Module, attribute: str, dtensor: Any) -> StateEntry:
    if _loader_of(module, dtensor, getattr(type(module), "weight_loader", None)):
        raise UsageError(
            f"{quote(name)} is a DTensor and also has a weight_loader, so it is split in two "
            "ways; load the model first, and shard it afterwards"
        )
    loader = shard_loader(name, dtensor)
    require_fillable(name, local := local_of(dtensor))
    return StateEntry(name, module, attribute, local, loader, dtensor=dtensor)


def named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module with the prefix of its entries' names, parents first."""
    return [(prefix, module) for prefix, module, _ in _walk(model)]


def _loader_of(
    module: nn.Module, tensor: torch.Tensor, method: object
) -> Callable[..., Any] | None:
    """`method` is the `weight_loader` of the module's class, if that has one."""
    attached = getattr(tensor, "weight_loader", None)
    if method is None or not (attached is None or is_plannable(attached)):
        return attached
    # A tied parameter carries the loader of only one of its layers, so ask the layer itself.
    return own if is_plannable(own := getattr(module, "weight_loader", None)) else attached


def _walk(model: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """Each module with its prefix and that of its parent, parents first."""
    found, waiting = [], [("", model, "")]
    while waiting:
        found.append(layer := waiting.pop())
        prefix, module, _ = layer
        for name, child in reversed(module._modules.items()) if module._modules else ():
            if child is not None:
                waiting.append((prefix if name in WRAPPERS else f"{prefix}{name}.", child, prefix))
    return found


_MAPPING = "packed_modules_mapping"


def _read_packing(declared: Mapping[str, Any]) -> FusedNames:
    """nano-vllm writes `part: (fused, shard id)`, and vLLM writes `fused: [parts]`."""
    packing: dict[str, dict[str, ShardId]] = {}
    # A shard id may be any string. Only in the first form do several entries begin alike.
    firsts = [value[0] for value in declared.values() if len(value) == 2]
    for key, value in declared.items():
        if len(value) == 2 and (not isinstance(value[1], str) or firsts.count(value[0]) > 1):
            packing.setdefault(value[0], {})[key] = value[1]
        elif list(value) != [key]:
            ids = "qkv" if "qkv" in key and len(value) == 3 else range(len(value))
            packing[key] = dict(zip(value, ids, strict=True))
    return packing
