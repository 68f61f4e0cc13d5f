"""Modules that take part in their own loading: by hooks, or by methods in place of torch's.

That code runs on tensors without values (tracing.py), and what it would copy into the module's
parameters becomes the checkpoint's tensors. It may rename, drop, add and rearrange. Code that
does more runs again, on values (hook_values.py).
"""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.names import WRAPPERS, matches, respelled
from shardload.loader.core.report import Note
from shardload.loader.core.tensors import modules_of
from shardload.loader.core.values import LazyTensor
from shardload.loader.plan.dtensors import is_dtensor
from shardload.loader.plan.entries import StateEntries, find_entries, named_layers
from shardload.loader.plan.hook_values import (
    Assignment,
    Outcome,
    Rejected,
    call_load_code,
    lazy_result,
    run_on_values,
    stored_tensors,
    undone,
)
from shardload.loader.plan.tracing import QUESTIONS, Untraceable, lazy_of, operation_name, traced

_EXTRA_STATE = "_extra_state"
_CURE = (
    "Load the model once with torch's load_state_dict and save its parameters and buffers, then "
    "load those into a model without that code"
)


def hooked_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """With their prefixes, parents first. torch's wrappers only respell names, as we do."""
    if not any(map(_load_code, modules_of(model))):
        return []
    return [
        (prefix, module)
        for prefix, module in named_layers(model)
        if _load_code(module) and WRAPPERS.isdisjoint(module._modules.keys())
    ]


def _load_code(module: nn.Module) -> list[Any]:
    """FSDP's hook only reshards, as `find_entries` does."""
    code, attributes = [], vars(module)
    for hook in attributes["_load_state_dict_pre_hooks"].values():
        if not _is_from(hook, "torch.distributed.fsdp._fully_shard"):
            code.append(hook)
    for name in ("_load_from_state_dict", "set_extra_state"):
        own = attributes.get(name) or getattr(type(module), name)
        if own is not getattr(nn.Module, name):
            code.append(own)
    return code


def _is_from(code: object, package: str) -> bool:
    return str(getattr(code, "__module__", "")).startswith(f"{package}.")


def through_load_code(model: nn.Module, checkpoint: Checkpoint, trunk: str) -> Checkpoint:
    """What the model's own `load_state_dict`, and then its modules' code, make of a checkpoint."""
    layers = hooked_layers(model)
    with ExitStack() as assigned:
        # transformers' own loader calls no such method, so we call none of theirs.
        if not any(_is_from(model.load_state_dict, each) for each in ("torch", "transformers")):
            outcome = _outcome_of_method(model, checkpoint.tensors, layers)
            code = f"the load_state_dict of {type(model).__name__}"
            notes = _account(checkpoint, checkpoint.tensors, outcome.tensors, code, {})
            checkpoint = derived(checkpoint, outcome.tensors, notes)
            checkpoint = _with_effects(checkpoint, model, outcome, assigned)
        if layers:
            checkpoint = _through_hooks(layers, find_entries(model), checkpoint, trunk, assigned)
    return checkpoint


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
        outcome = _outcome_of(module, prefix, given, given.keys() <= routes.keys())
        checkpoint = _with_effects(checkpoint, module, outcome, assigned)
        code = f"the load hooks of {prefix[:-1] or type(module).__name__}"
        notes += _account(checkpoint, given, outcome.tensors, code, origins)
        for name in given.keys() - outcome.tensors.keys():
            del tensors[name]
        tensors |= outcome.tensors
    if not notes:
        return checkpoint
    moved = (
        Note("renamed", name, f"the model calls it {k}") for k, name in origins.items() if k != name
    )
    return derived(checkpoint, tensors, [*moved, *notes])


def _with_effects(
    checkpoint: Checkpoint, module: nn.Module, outcome: Outcome, assigned: ExitStack
) -> Checkpoint:
    if assignments := [effect for effect in outcome.effects if isinstance(effect, Assignment)]:
        assigned.enter_context(undone(module))  # Until then, its children's code sees them.
        for assign in assignments:
            assign()
    lacks = (*checkpoint.lacks, *(name for name in outcome.missing if name.endswith(_EXTRA_STATE)))
    if not outcome.effects and not lacks:
        return checkpoint
    effects = (*checkpoint.effects, *outcome.effects)
    return dataclasses.replace(checkpoint, effects=effects, lacks=lacks)


def _account(
    checkpoint: Checkpoint,
    given: Mapping[str, LazyTensor],
    result: Mapping[str, LazyTensor],
    code: str,
    origins: Mapping[str, str],
) -> list[Note]:
    """A note for each tensor that `code` has taken or made."""
    notes, taken = [], {id(value): name for name, value in result.items()}
    for name, value in given.items():
        if result.get(name) is value:
            continue
        files = (part.file.whole_file for part in value.stored_parts())
        if name in result and any(file in checkpoint.adapter_files for file in files):
            raise CheckpointError(
                f"{quote(name)} is changed by an adapter and then by {code}, but the adapter was "
                f"trained on what that code gives. {_CURE}, with the adapter"
            )
        reason = f"to {taken[id(value)]}, by" if id(value) in taken else "taken by"
        notes.append(Note("renamed", origins.get(name, name), f"{reason} {code}"))
    known = set(map(id, given.values()))
    added = (name for name in result if name not in given and id(result[name]) not in known)
    return notes + [Note("renamed", name, f"made by {code}") for name in added]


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
        if prefix + _EXTRA_STATE not in given:  # It is there to be kept, in whatever container.
            with suppress(Exception):  # On real values it either works or shows the true cause.
                return _trace(module, prefix, given, dict(metadata))
        try:
            return run_on_values(module, prefix, given, metadata)
        except CheckpointError:
            raise
        except Exception as error:  # It is other people's code.
            failures.append(_failure(error))
    if not given:
        return Outcome({}, [])  # The plan names what is missing, unless that is allowed.
    layer = quote(prefix[:-1] or type(module).__name__)
    raise CheckpointError(
        f"the _load_from_state_dict, set_extra_state or a load hook of {layer}, a "
        f"{type(module).__name__}, {failures[0]}"
    )


def _failure(error: Exception) -> str:
    if isinstance(error, Untraceable):
        return f"cannot be followed: {quote(error)}. {_CURE}"
    if isinstance(error, Rejected):
        return f"rejects the checkpoint: {quote(str(error))}"
    return f"raised {type(error).__name__} {quote(error)}"


def _trace(
    module: nn.Module, prefix: str, given: Mapping[str, LazyTensor], metadata: dict[str, int]
) -> Outcome:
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
    return Outcome(result, [], missing)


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


def _outcome_of_method(
    model: nn.Module, given: Mapping[str, LazyTensor], layers: list[tuple[str, nn.Module]]
) -> Outcome:
    """What the model's `load_state_dict` hands on to torch's. It may not use the model's values."""
    with suppress(Exception):
        handed, assignments = _call_method(model, {n: traced(v) for n, v in given.items()}, layers)
        if not assignments:  # They may hold tensors without values.
            return Outcome({name: lazy_of(value) for name, value in handed.items()}, [])
    try:
        handed, assignments = _call_method(model, {n: v.read() for n, v in given.items()}, layers)
        for made in assignments:
            if made.store is made.module._modules or made.name in stored_tensors(made.module):
                raise Untraceable(f"replaces {made.name}")
        return Outcome({n: lazy_result(given, n, v) for n, v in handed.items()}, [*assignments])
    except CheckpointError:
        raise
    except Exception as error:
        name = type(model).__name__
        raise CheckpointError(f"the load_state_dict of {name} {_failure(error)}") from error


def _call_method(
    model: nn.Module, state: dict[str, Any], layers: list[tuple[str, nn.Module]]
) -> tuple[dict[str, Any], list[Assignment]]:
    with _receiving(model) as receiver, undone(model) as assignments, torch.no_grad(), receiver:
        model.load_state_dict(state)
    if receiver.refused:  # The method may have caught it.
        raise receiver.refused
    for prefix, module in layers:
        if module not in receiver.reached:
            raise Untraceable(f"bypasses the load hooks of {prefix[:-1] or 'the model'}")
    return receiver.handed, assignments


@contextmanager
def _receiving(model: nn.Module) -> Iterator["_Receiver"]:
    """Meanwhile torch's `load_state_dict`, of the model or a part, only says what it was given."""
    receiver = _Receiver(model)
    with undone(model):
        for path, module in named_layers(model):
            receive = functools.partial(receiver.receive, path, module)
            vars(module).update(_load_from_state_dict=receive, _load_state_dict_post_hooks={})
        yield receiver


class _Receiver(TorchFunctionMode):
    """Takes whole copies too. Any other use of the model's tensors would meet their old values."""

    _HARMLESS = QUESTIONS | {"detach", "data", "device", "is_cuda", "__hash__"}

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.handed: dict[str, Any] = {}
        self.reached: set[nn.Module] = set()
        self.refused: Untraceable | None = None
        entries = find_entries(model)
        self._places = {name: _place(entry.tensor) for name, entry in entries.by_name.items()}
        # A weight_loader would get what is copied, and do its work a second time.
        self._names = {self._places[n]: n for n, e in entries.by_name.items() if not e.loader}
        held = (*(entry.tensor for entry in entries.by_name.values()), *entries.transient.values())
        self._storages = {t.untyped_storage() for t in held if t.layout is torch.strided}

    def receive(
        self, path: str, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: object
    ) -> None:
        self.reached.add(module)
        if prefix:  # A module above it has had these.
            return
        with torch._C.DisableTorchFunction():
            for name, value in state.items():
                if not self._is_held(value):
                    self.handed[path + name] = value
                elif _place(value) != self._places.get(path + name):  # Else the file lacks it.
                    self.refused = Untraceable(f"loads {path}{name} from the model itself")

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name in self._HARMLESS and func.__name__ != "__set__":
            return func(*args, **kwargs)
        held = list(filter(self._is_held, tree_leaves((args, kwargs))))
        if not held:
            return func(*args, **kwargs)
        is_copy = name == "copy_" and len(held) == 1 and held[0] is args[0]
        if is_copy and (target := self._names.get(_place(args[0]))):
            self.handed[target] = args[1]
            return args[0]
        self.refused = Untraceable(f"{name} on a tensor of the model")
        raise self.refused

    def _is_held(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor) or hasattr(value, "lazy"):
            return False
        return is_dtensor(value) or value.untyped_storage() in self._storages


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

    if any(module._load_state_dict_post_hooks for module in modules_of(model)):
        run(model)
