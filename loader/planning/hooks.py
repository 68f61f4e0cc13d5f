"""Modules that take part in their own `load_state_dict`, by hooks or `_load_from_state_dict`.

That code runs on tensors without values (tracing.py), and what it would copy into the module's
parameters becomes the checkpoint's tensors. It may rename, drop, add and rearrange. Code that
needs values, or changes the module in another way, is refused.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.overrides import TorchFunctionMode

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.names import WRAPPERS
from shardload.loader.core.patterns import matches
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import derived
from shardload.loader.core.values import LazyTensor
from shardload.loader.planning.entries import StateEntries, named_layers
from shardload.loader.planning.prefixes import respelled
from shardload.loader.planning.tracing import Untraceable, lazy_of, operation_name, traced

_CURE = (
    "Load the model once with torch's load_state_dict and save its parameters and buffers, then "
    "load those into a model without that code"
)


class _Rejected(Exception):
    """The module has reported an error, such as a wrong shape."""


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
    routes = entries.routes()
    spelled = respelled(checkpoint.tensors, routes, trunk, [])
    origins = {known: name for name, known in spelled.items()}
    if len(origins) < len(spelled):
        return checkpoint  # The plan names the two tensors that have one name.
    tensors = {known: checkpoint[name] for known, name in origins.items()}
    notes = []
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
        result = _result_of(module, prefix, given, all(name in routes for name in given))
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
    if not notes:
        return checkpoint
    moved = (
        Note("renamed", name, f"the model calls it {k}") for k, name in origins.items() if k != name
    )
    return derived(checkpoint, tensors, [*moved, *notes])


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    pairs = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in pairs if tensor is not None}


def _result_of(
    module: nn.Module, prefix: str, given: Mapping[str, LazyTensor], all_fit: bool
) -> dict[str, LazyTensor]:
    """Files rarely say which version of a module saved them: the present one, if its names fit."""
    stored = _own_tensors(module).keys() - module._non_persistent_buffers_set
    is_current = all_fit and all(prefix + name in given for name in stored)
    versions: list[dict[str, int]] = [{"version": module._version}, {}]
    failures = []
    for metadata in versions if is_current else versions[::-1]:
        try:
            return _run(module, prefix, given, metadata)
        except Untraceable as error:
            failures.append(f"needs {quote(error)}, which is more than rearranging. {_CURE}")
        except _Rejected as error:
            failures.append(f"rejects the checkpoint: {quote(str(error))}")
        except Exception as error:  # It is other people's code.
            failures.append(f"raised {type(error).__name__} {quote(error)}")
    layer = quote(prefix[:-1] or type(module).__name__)
    raise CheckpointError(
        f"the _load_from_state_dict or a load hook of {layer}, a {type(module).__name__}, "
        + failures[0]
    )


def _run(
    module: nn.Module, prefix: str, given: Mapping[str, LazyTensor], metadata: dict[str, int]
) -> dict[str, LazyTensor]:
    state: dict[str, Any] = {name: traced(value) for name, value in given.items()}
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []
    with _unchanged(module), torch.no_grad(), _Writes(module) as writes, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*to a meta parameter")  # The copy is only recorded.
        module._load_from_state_dict(state, prefix, metadata, True, missing, unexpected, errors)
    if writes.refused:  # torch turns an error of its own copy into a message.
        raise writes.refused
    if errors:
        raise _Rejected(errors[0])
    result = {prefix + attribute: value for attribute, value in writes.found.items()}
    for name, tensor in state.items():
        child, dot, _ = name.removeprefix(prefix).partition(".")
        if not name.startswith(prefix):
            continue  # torch would pass it to no module either.
        if name in unexpected or (dot and child in module._modules):
            result[name] = lazy_of(tensor)
    for attribute, tensor in _own_tensors(module).items():
        name, is_stored = prefix + attribute, attribute not in module._non_persistent_buffers_set
        if is_stored and name not in result and name not in missing and not tensor.is_meta:
            result[name] = lazy_of(tensor)  # The module does not miss it, so it keeps its values.
    return result


class _Writes(TorchFunctionMode):
    """Records whole copies into the module's own tensors, and lets nothing write to any."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.found: dict[str, LazyTensor] = {}
        self.refused: Untraceable | None = None
        stored = _own_tensors(module).items()
        self._own = {_place(t): n for n, t in stored if n not in module._non_persistent_buffers_set}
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


@contextmanager
def _unchanged(module: nn.Module) -> Iterator[None]:
    """Undo and refuse any assignment to an attribute of the module, or of one below it."""
    stores: list[dict[str, Any]] = [
        store
        for each in module.modules()
        for store in (vars(each), each._parameters, each._buffers, each._modules)
    ]
    before = [dict(store) for store in stores]
    changed = None
    try:
        yield
    finally:
        for store, old in zip(stores, before, strict=True):
            if names := [n for n in {*store, *old} if store.get(n) is not old.get(n)]:
                changed = min(names)
                store.clear()
                store.update(old)
    if changed:
        raise Untraceable(f"setting {changed}")


def uncalled_code(model: nn.Module) -> list[Note]:
    """It may do anything, so it can be neither followed nor known to be harmless."""
    own = type(model).load_state_dict
    if getattr(own, "__module__", "").startswith(("torch.", "transformers.")):
        return []
    reason = "its own load_state_dict is not called, so whatever that converts stays unconverted"
    return [Note("warning", type(model).__name__, reason)]


def run_post_hooks(model: nn.Module, entries: StateEntries, allow_missing: Collection[str]) -> None:
    """Once the weights are in: children first, as torch does."""
    missing = [name for name in entries.by_name if allow_missing and matches(name, allow_missing)]
    keys = _IncompatibleKeys(missing, [])

    def run(module: nn.Module) -> None:
        for child in module.children():
            run(child)
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    run(model)
