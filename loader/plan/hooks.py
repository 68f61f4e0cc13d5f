"""Modules that take part in their own `load_state_dict`, by hooks or `_load_from_state_dict`.

That code runs on tensors without values (tracing.py), and what it would copy into the module's
parameters becomes the checkpoint's tensors. It may rename, drop, add and rearrange. Code that
does more runs again, on values (hook_values.py).
"""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.overrides import TorchFunctionMode

from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.names import WRAPPERS, matches, respelled
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor
from shardload.loader.plan.entries import StateEntries, named_layers
from shardload.loader.plan.hook_values import (
    Assignment,
    Outcome,
    Rejected,
    call_load_code,
    run_on_values,
    stored_tensors,
    undone,
)
from shardload.loader.plan.tracing import Untraceable, lazy_of, operation_name, traced

_CURE = (
    "Load the model once with torch's load_state_dict and save its parameters and buffers, then "
    "load those into a model without that code"
)


def hooked_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """With their prefixes, parents first. torch's wrappers only respell names, as we do."""
    return [
        (prefix, module)
        for prefix, module in named_layers(model)
        if _load_code(module) and WRAPPERS.isdisjoint(module._modules.keys())
    ]


def _load_code(module: nn.Module) -> list[Any]:
    """FSDP's hook only reshards, as `find_entries` does."""
    hooks = module._load_state_dict_pre_hooks.values()
    code = [hook for hook in hooks if not _is_from(hook, "torch.distributed.fsdp._fully_shard")]
    own = type(module)._load_from_state_dict
    return code if own is nn.Module._load_from_state_dict else [*code, own]


def _is_from(code: object, package: str) -> bool:
    return str(getattr(code, "__module__", "")).startswith(f"{package}.")


def through_hooks(
    layers: list[tuple[str, nn.Module]], entries: StateEntries, checkpoint: Checkpoint, trunk: str
) -> Checkpoint:
    with ExitStack() as assigned:
        return _through_hooks(layers, entries, checkpoint, trunk, assigned)


def _through_hooks(
    layers: list[tuple[str, nn.Module]],
    entries: StateEntries,
    checkpoint: Checkpoint,
    trunk: str,
    assigned: ExitStack,
) -> Checkpoint:
    routes = entries.routes()
    spelled = respelled(checkpoint.tensors, routes, trunk, [])
    origins = {known: name for name, known in spelled.items()}
    if len(origins) < len(spelled):
        return checkpoint  # The plan names the two tensors that have one name.
    tensors = {known: checkpoint[name] for known, name in origins.items()}
    notes: list[Note] = []
    effects: list[Callable[[], None]] = []
    for prefix, module in layers:
        own = [entries.by_name.get(prefix + name) for name in _own_tensors(module)]
        is_sharded = any(entry and entry.dtensor is not None for entry in own)
        if is_sharded and not all(_is_from(code, "torch") for code in _load_code(module)):
            raise UsageError(
                f"{quote(prefix[:-1] or type(module).__name__)} has DTensors and load hooks, which "
                "cannot be followed together; load the model first, and shard it afterwards"
            )
        if any(entry and entry.loader for entry in own):
            continue  # A weight_loader says how its layer is loaded.
        given = {name: value for name, value in tensors.items() if name.startswith(prefix)}
        result, own_effects = _outcome_of(module, prefix, given, given.keys() <= routes.keys())
        effects += own_effects
        if assignments := [effect for effect in own_effects if isinstance(effect, Assignment)]:
            assigned.enter_context(undone(module))  # Until then, its children's code sees them.
            for assign in assignments:
                assign()
        code = f"the load hooks of {prefix[:-1] or type(module).__name__}"
        taken = {id(value): name for name, value in result.items()}
        for name, value in given.items():
            if result.get(name) is not value:
                del tensors[name]
                reason = f"to {taken[id(value)]}, by" if id(value) in taken else "taken by"
                notes.append(Note("renamed", origins.get(name, name), f"{reason} {code}"))
        known = set(map(id, given.values()))
        added = (name for name in result if name not in given and id(result[name]) not in known)
        notes += [Note("renamed", name, f"made by {code}") for name in added]
        tensors |= result
    if effects:
        checkpoint = dataclasses.replace(checkpoint, effects=tuple(effects))
    if not notes:
        return checkpoint
    moved = (
        Note("renamed", name, f"the model calls it {k}") for k, name in origins.items() if k != name
    )
    return derived(checkpoint, tensors, [*moved, *notes])


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    pairs = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in pairs if tensor is not None}


def _outcome_of(
    module: nn.Module, prefix: str, given: Mapping[str, LazyTensor], all_fit: bool
) -> Outcome:
    """Files rarely say which version of a module saved them: the present one, if its names fit."""
    is_current = all_fit and all(prefix + name in given for name in stored_tensors(module))
    versions: list[dict[str, int]] = [{"version": module._version}, {}]
    failures = []
    for metadata in versions if is_current else versions[::-1]:
        with suppress(Exception):  # With values, the code will either work or fail for its cause.
            return Outcome(_trace(module, prefix, given, dict(metadata)), [])
        try:
            return run_on_values(module, prefix, given, metadata)
        except CheckpointError:
            raise
        except Untraceable as error:
            failures.append(f"cannot be followed: {quote(error)}. {_CURE}")
        except Rejected as error:
            failures.append(f"rejects the checkpoint: {quote(str(error))}")
        except Exception as error:  # It is other people's code.
            failures.append(f"raised {type(error).__name__} {quote(error)}")
    if not given:
        return Outcome({}, [])  # The plan names what is missing, unless that is allowed.
    layer = quote(prefix[:-1] or type(module).__name__)
    raise CheckpointError(
        f"the _load_from_state_dict or a load hook of {layer}, a {type(module).__name__}, "
        + failures[0]
    )


def _trace(
    module: nn.Module, prefix: str, given: Mapping[str, LazyTensor], metadata: dict[str, int]
) -> dict[str, LazyTensor]:
    state: dict[str, Any] = {name: traced(value) for name, value in given.items()}
    with undone(module) as assignments, _Writes(module) as writes, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*to a meta parameter")  # The copy is only recorded.
        missing, left = call_load_code(module, prefix, state, metadata)
    if writes.refused or assignments:  # The code may have caught the first.
        raise writes.refused or Untraceable(f"setting {assignments[0].name}")
    result = {prefix + attribute: value for attribute, value in writes.found.items()}
    result |= {name: lazy_of(state[name]) for name in left}
    for attribute, tensor in stored_tensors(module).items():
        name = prefix + attribute
        if name not in result and name not in missing and not tensor.is_meta:
            result[name] = lazy_of(tensor)  # The module does not miss it, so it keeps its values.
    return result


class _Writes(TorchFunctionMode):
    """Records whole copies into the module's own tensors, and lets nothing write to any."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.found: dict[str, LazyTensor] = {}
        self.refused: Untraceable | None = None
        self._own = {_place(tensor): name for name, tensor in stored_tensors(module).items()}
        self._storages = {t.untyped_storage() for t in (*module.parameters(), *module.buffers())}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Untraceable as error:
            self.refused = error
            raise

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, target = operation_name(func), kwargs.get("out", args[0] if args else None)
        is_set = getattr(func, "__name__", "") == "__set__"
        in_place = name.endswith("_") and not name.endswith("__")
        writes = is_set or in_place or "out" in kwargs or name.startswith(("__i", "__setitem"))
        if not (isinstance(target, torch.Tensor) and self._is_held(target)):
            return func(*args, **kwargs)
        attribute = self._own.get(_place(target))
        if not writes:
            if attribute in self.found and name not in ("shape", "dtype", "device", "data"):
                raise Untraceable(f"{name} of a tensor that it has just loaded")
            return func(*args, **kwargs)
        if attribute is None or not (name == "copy_" or (is_set and name == "data")):
            raise Untraceable(name)
        self.found[attribute] = lazy_of(args[1])
        return None if is_set else target

    def _is_held(self, tensor: torch.Tensor) -> bool:
        return not hasattr(tensor, "lazy") and tensor.untyped_storage() in self._storages


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


def uncalled_code(model: nn.Module) -> list[Note]:
    """It may do anything, so it can be neither followed nor known to be harmless."""
    own = type(model).load_state_dict
    if getattr(own, "__module__", "").startswith(("torch.", "transformers.")):
        return []
    reason = "its own load_state_dict is not called, so whatever that converts stays unconverted"
    return [Note("warning", type(model).__name__, reason)]


def run_post_hooks(
    model: nn.Module, entries: StateEntries, loaded: Checkpoint, allow_missing: Collection[str]
) -> None:
    """Once the weights are in: what the load code left to do, then the hooks, children first."""
    for effect in loaded.effects:
        effect()
    missing = [name for name in entries.by_name if allow_missing and matches(name, allow_missing)]
    keys = _IncompatibleKeys(missing, [])

    def run(module: nn.Module) -> None:
        for child in module.children():
            run(child)
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    run(model)
