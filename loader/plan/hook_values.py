"""A module's load code on real values, for when it does more than rearrange tensors.

It reads only the tensors that it asks for, and works on copies of the module's. What it changes
is recorded, so that a load which is refused later has still changed nothing.
"""

import functools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from shardload.loader.core.values import LazyTensor
from shardload.loader.plan.tracing import Untraceable, lazy_of

_ABSENT = object()


class Rejected(Exception):
    """The module has reported an error, such as a wrong shape."""


@dataclass(frozen=True)
class Assignment:
    """To an attribute, a parameter, a buffer or a child of `module`."""

    module: nn.Module
    store: dict[str, Any]
    name: str
    value: Any

    def __call__(self) -> None:
        if self.value is _ABSENT:
            self.store.pop(self.name, None)
        else:
            self.store[self.name] = self.value


class Outcome(NamedTuple):
    tensors: dict[str, LazyTensor]
    """For the module's own entries, and for those below it."""
    effects: list[Callable[[], None]]
    """All else that the code does to the model."""
    missing: Sequence[str] = ()


@contextmanager
def undone(module: nn.Module) -> Iterator[list[Assignment]]:
    """Take back the assignments to the module and those below it. Afterwards the list has them."""
    stores: list[tuple[nn.Module, dict[str, Any]]] = [
        (each, store)
        for each in module.modules()
        for store in (vars(each), each._parameters, each._buffers, each._modules)
    ]
    before, made = [dict(store) for _, store in stores], list[Assignment]()
    try:
        yield made
    finally:
        for (each, store), old in zip(stores, before, strict=True):
            for name in {**old, **store}:
                if (new := store.get(name, _ABSENT)) is not old.get(name, _ABSENT):
                    made.append(Assignment(each, store, name, new))
                    Assignment(each, store, name, old.get(name, _ABSENT))()


def stored_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own, which a checkpoint fills."""
    pairs = (*module._parameters.items(), *module._buffers.items())
    transient = module._non_persistent_buffers_set
    return {name: tensor for name, tensor in pairs if tensor is not None and name not in transient}


def call_load_code(
    module: nn.Module, prefix: str, state: Any, metadata: dict[str, int]
) -> tuple[list[str], list[str]]:
    """Returns the names that it misses, and those of `state` that it leaves to others."""
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []
    with torch.no_grad():
        module._load_from_state_dict(state, prefix, metadata, True, missing, unexpected, errors)
    if errors:
        raise Rejected(errors[0])
    left = []
    for name in state:
        child, dot, _ = name.removeprefix(prefix).partition(".")
        if name.startswith(prefix) and (name in unexpected or (dot and child in module._modules)):
            left.append(name)
    return missing, left


def run_on_values(
    module: nn.Module, prefix: str, given: Mapping[str, LazyTensor], metadata: dict[str, int]
) -> Outcome:
    state = _State({name: _Unread(value) for name, value in given.items()})
    with undone(module) as assignments, _Copies(module) as copies:
        missing, left = call_load_code(module, prefix, state, metadata)
    as_lazy = functools.partial(lazy_result, given)
    outcome = Outcome({name: as_lazy(name, state.data[name]) for name in left}, [], missing)
    replaced = {}
    for made in assignments:
        replaces = made.name in stored_tensors(made.module) and made.value is not _ABSENT
        if made.store is made.module._modules or (replaces and made.module is not module):
            raise Untraceable(f"replaces {made.name}, which is not a tensor of its own")
        if replaces and made.value is not None:
            replaced[made.name] = made.value
        else:
            outcome.effects.append(made)
    own = stored_tensors(module)
    for attribute, tensor in own.items():
        name, copy = prefix + attribute, copies.written(tensor)
        values = replaced.get(attribute, copy)
        if values is None and name not in missing:  # It keeps its values, or was given the same.
            is_known = not tensor.is_meta or name in given
            values = copies.made.get(id(tensor), None if tensor.is_meta else tensor)
            values = values if is_known else None
        if values is not None:
            outcome.tensors[name] = as_lazy(name, values)
    below = {id(tensor) for each in module.modules() for tensor in stored_tensors(each).values()}
    for tensor in copies.held.values():
        if any(tensor is each for each in own.values()) or (copy := copies.written(tensor)) is None:
            continue
        if id(tensor) in below:
            raise Untraceable("writes to a tensor of a module below it")
        outcome.effects.append(functools.partial(_write, tensor, copy))
    return outcome


def lazy_result(given: Mapping[str, LazyTensor], name: str, values: Any) -> LazyTensor:
    """What is still as the file has it stays a read of the file, with all its checks."""
    if isinstance(values, _Unread):
        if values.tensor is None:
            return values.lazy
        values = values.tensor
    is_same = isinstance(values, torch.Tensor) and name in given
    is_same = is_same and _same(given[name].read().to(values.dtype), values)
    return given[name] if is_same else lazy_of(values)


class _Unread:
    def __init__(self, lazy: LazyTensor) -> None:
        self.lazy = lazy
        self.tensor: torch.Tensor | None = None


class _State(UserDict[str, Any]):
    """A state dict whose tensors are read when they are looked up."""

    def __getitem__(self, name: str) -> Any:
        if not isinstance(value := self.data[name], _Unread):
            return value
        if value.tensor is None:
            value.tensor = value.lazy.read()
        return value.tensor


class _Copies(TorchFunctionMode):
    """Gives every operation copies in place of the tensors that the modules hold."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.held = {
            id(value): value
            for each in module.modules()
            for store in (vars(each), each._parameters, each._buffers)
            for value in store.values()
            if isinstance(value, torch.Tensor)
        }
        self.made: dict[int, torch.Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map(self._in_place_of, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _in_place_of(self, value: Any) -> Any:
        if id(value) not in self.held:
            return value
        if id(value) not in self.made:
            self.made[id(value)] = _initial(value)
        return self.made[id(value)]

    def written(self, tensor: torch.Tensor) -> torch.Tensor | None:
        copy = self.made.get(id(tensor))
        return None if copy is None or _same(copy, _initial(tensor)) else copy


def _initial(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta:
        return tensor.detach().clone()
    # What the code leaves unwritten must not pass for a weight.
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu")


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    flat = (each.detach().cpu().to_dense().reshape(-1).contiguous() for each in (first, second))
    return not first.numel() or torch.equal(*(each.view(torch.uint8) for each in flat))


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode():
        if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
            tensor.copy_(values)
        else:
            tensor.data = values
