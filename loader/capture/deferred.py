"""Tensors that are read when their values are needed, for what cannot be mapped from a file.

Only the view that is needed is read, so an adapter is merged for a rank's slice alone.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import torch
from torch import nn
from torch._ops import OpOverload

from shardload.loader.capture.records import FedTensor
from shardload.loader.core.dtypes import cast_problem, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored
from shardload.loader.core.views import Stack
from shardload.loader.transfer.extents import Extent, lazy_view

Operation: TypeAlias = "OpOverload[..., Any]"

FLAGGING_VIEWS = {torch.ops.aten._conj, torch.ops.aten._neg_view}
"""Views whose values differ from those in the memory."""
ESCAPES = [
    name
    for name in (
        *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_"),
        *("numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "map2_"),
        *("__reduce_ex__", "__deepcopy__", "__repr__", "__format__", "as_subclass"),
    )
    if hasattr(torch.Tensor, name)
]
"""The methods that reach a tensor's memory without an operation of torch's."""
UNREAD = "a tensor that is not read yet; have the loader call the tensor's data_ptr() first"

_DATA: Any = torch.Tensor.data
_WRAPPER: Any = torch.Tensor._make_wrapper_subclass


class Owner(Protocol):
    def load(self, backing: "Backing", reason: str) -> None: ...

    def run(self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class Backing:
    owner: Owner | None
    """None once the load is over."""
    fed: FedTensor
    memory: torch.Tensor
    """Contiguous, and of the value's shape. Only what is read into it is touched."""
    is_loaded: bool = False
    spent: int = 0
    """What reading its views one by one has cost so far, in bytes."""
    tensors: list[weakref.ref[Any]] = field(default_factory=list)
    """Its deferred tensors. They have no address until it is loaded."""

    def load(self, reason: str) -> None:
        if self.is_loaded:
            return
        if self.owner is None:
            raise CheckpointError(f"{quote(self.fed.name)} has no values, since its load failed")
        self.owner.load(self, reason)

    def mark_loaded(self) -> None:
        self.is_loaded = True
        for reference in self.tensors:
            if (tensor := reference()) is not None:
                tensor.bind()

    def part(self, view: torch.Tensor, into: torch.dtype) -> LazyTensor | None:
        """The source of a `Copy` that puts a view of `memory` in that dtype, if one can."""
        if self.is_loaded or view.dtype is not self.memory.dtype:
            return None
        return part_of(self.fed.value, Extent.of(view), into)


def part_of(whole: LazyTensor, view: Extent, into: torch.dtype) -> LazyTensor | None:
    """The source of a `Copy` that puts this view of a fed tensor in that dtype, if one can."""
    if cast_problem(whole.element, element_of(into)) or (part := lazy_view(whole, view)) is None:
        return None
    if into is whole.dtype or isinstance(part.members[0] if type(part) is Stack else part, Stored):
        return part
    return Computed.whole(Rounded(part, whole.dtype), part.shape, whole.element)


@dataclass(frozen=True)
class Rounded:
    """The plan rounds once, at the end. A loader's tensor was rounded before it is cast again."""

    source: LazyTensor
    dtype: torch.dtype

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.source.crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0].to(self.dtype)


class Deferred(torch.Tensor):
    """Being a subclass, it is noticed on any thread, and in TorchScript.

    Until its backing is loaded, native code that asks for its address gets an error.
    """

    plain: torch.Tensor
    """The same view of the backing's memory."""
    backing: Backing

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Operation,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [t for t in tensors_in(*args, *kwargs.values()) if isinstance(t, Deferred)]
        with torch._C.DisableTorchFunction():
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if owner := next((t.backing.owner for t in tensors if t.backing.owner), None):
                return owner.run(func, args, kwargs)
            for tensor in tensors:
                tensor.backing.load("")
            return run_on_memory(func, args, kwargs)

    def bind(self) -> None:
        """Give it the address and the layout of `plain`."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            _DATA.__set__(self, self.plain)

    def loaded(self, reason: str) -> torch.Tensor:
        """For a use that may reach any of the backing's memory."""
        self.backing.fed.computed_on = True
        self.backing.load(reason)
        return self.plain

    def detach(self) -> torch.Tensor:
        """`Parameter` calls this on a subclass, and would then forget which class was asked for."""
        caller = sys._getframe(1)
        if caller.f_code is nn.Parameter.__new__.__code__:
            return self._as_parameter(caller.f_locals["cls"])
        return super().detach()

    def _as_parameter(self, kind: type[torch.Tensor]) -> torch.Tensor:
        """torch wants the result to have the class of its data, so this object gets it too."""
        plain = self.loaded("a loader makes a parameter of its tensor")
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            torch._C._swap_tensor_impl(self, plain.detach())
            self.__class__, self.__dict__ = kind, {}  # type: ignore[assignment]
            return torch.Tensor._make_subclass(kind, plain)

    def _set_data(self, other: torch.Tensor) -> None:
        self.loaded("a loader replaces its tensor's data")
        if isinstance(other, Deferred):
            other = other.loaded("a loader replaces its tensor's data")
        self.plain = other.detach()
        self.bind()

    data = property(_DATA.__get__, _set_data)


def _escaping(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.loaded(f"a loader calls {name}"), name)(*args, **kwargs)

    return method


for _name in ESCAPES:
    setattr(Deferred, _name, _escaping(_name))


def deferred(plain: Any, backing: Backing) -> Any:
    """For a view of the backing's memory, or a list of them."""
    if not isinstance(plain, torch.Tensor):
        return [deferred(view, backing) for view in plain]
    layout = plain.shape, plain.stride(), plain.storage_offset()
    tensor: Deferred = _WRAPPER(Deferred, *layout, None, plain.dtype, device=plain.device)
    tensor.plain, tensor.backing = plain, backing
    backing.tensors.append(weakref.ref(tensor))
    if backing.is_loaded:
        tensor.bind()
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def tensors_in(*arguments: Any) -> list[torch.Tensor]:
    """Among an operation's arguments, or in lists that are."""
    flat = (i for a in arguments for i in (a if isinstance(a, list | tuple) else (a,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def run_on_memory(operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run it on the backings' memory, which must have the values that it needs."""
    result = operation(*map(_plain, args), **{k: _plain(v) for k, v in kwargs.items()})
    first = args[0] if args else None
    if not isinstance(first, Deferred):
        return result
    if operation.is_view and operation.overloadpacket not in FLAGGING_VIEWS:
        with torch.inference_mode(first.is_inference()):  # torch ties a view to its base.
            return deferred(result, first.backing)
    if result is first.plain and operation._schema.is_mutable:
        first.bind()  # The operation may have changed the layout, as `t_` does.
        return first
    return result


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(item) for item in argument]
    return argument.plain if isinstance(argument, Deferred) else argument
