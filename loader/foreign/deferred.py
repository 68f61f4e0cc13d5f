"""Tensors that hold no values until something needs them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch._ops import OpOverload

from shardload.loader.core.dtypes import cast_problem, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored, row_major_strides
from shardload.loader.engine.table import KINDS
from shardload.loader.foreign.boxes import lazy_view
from shardload.loader.foreign.extents import Extent
from shardload.loader.foreign.feed import FedTensor

Operation = OpOverload[..., Any]

ESCAPES = [
    name
    for name in (
        *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_"),
        *("numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "map2_"),
        *("__reduce_ex__", "__deepcopy__", "__repr__", "__format__"),
    )
    if hasattr(torch.Tensor, name)
]
"""The methods that reach a tensor's memory without an operation of torch's."""

_DATA: Any = torch.Tensor.data
_WRAPPER = torch.Tensor._make_wrapper_subclass


class Owner(Protocol):
    def load(self, backing: "Backing", reason: str) -> None: ...

    def run_unwatched(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class Backing:
    """The memory of a deferred tensor and its views. It is reserved, and untouched until read."""

    owner: Owner | None
    """None once the load is over."""
    fed: FedTensor
    value: LazyTensor
    memory: torch.Tensor
    """Contiguous, and of the value's shape. Its dtype differs after a cast."""
    is_copy: bool = False
    """Whether a loader made it, as with `contiguous` or `to`."""
    is_loaded: bool = False
    spent: int = 0
    """What reading its views one by one has cost so far, in bytes."""
    tensors: list[weakref.ref["Deferred"]] = field(default_factory=list)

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
        self.tensors.clear()

    def part(self, view: Extent, dtype: torch.dtype, into: torch.dtype) -> LazyTensor | None:
        """The source of a step that puts a view, which has `dtype`, in memory of another."""
        whole, seen, held = self.value, element_of(dtype), element_of(into)
        if self.is_loaded or cast_problem(seen, held):
            return None
        own = self.memory.dtype
        part: LazyTensor | None = None
        if isinstance(whole, Stored) and _is_dense(whole) and element_of(own) is whole.element:
            # Floats that are viewed as something else would pass the value checks unseen.
            if (dtype is own or whole.element not in KINDS) and all(view.strides):
                return Stored(whole.file, whole.offset + view.start, view.shape, view.strides, seen)
        elif dtype is own:
            part = lazy_view(whole, view)
        if part is None or held is seen or (isinstance(part, Stored) and part.element is seen):
            return part
        return Computed.whole(Rounded(part, dtype), part.shape, seen)


def _is_dense(value: Stored) -> bool:
    return value.strides == row_major_strides(value.shape)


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
    """What a loader gets. Being a subclass, it is noticed on any thread.

    Until its backing is loaded it has no address, so native code cannot read garbage from it.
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
            if owner := next((t.backing.owner for t in tensors if t.backing.owner), None):
                return owner.run_unwatched(func, args, kwargs)
            for tensor in tensors:
                tensor.backing.load("")
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return run_on_memory(func, args, kwargs)

    def bind(self) -> None:
        """Give it the address and the layout of `plain`."""
        with torch._C._DisableTorchDispatch():
            _DATA.__set__(self, self.plain)

    def loaded(self, reason: str) -> torch.Tensor:
        """For a use that may reach any of the backing's memory."""
        self.backing.fed.computed_on = True
        self.backing.load(reason)
        return self.plain

    def _set_data(self, other: torch.Tensor) -> None:
        self.loaded("a loader replaces its tensor's data")
        if isinstance(other, Deferred):
            other = other.loaded("a loader replaces its tensor's data")
        self.plain = other.detach()
        with torch._C.DisableTorchFunction():
            self.bind()

    data = property(_DATA.__get__, _set_data)  # type: ignore[assignment]


def _escaping(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.loaded(f"a loader calls {name}"), name)(*args, **kwargs)

    return method


for _name in ESCAPES:
    setattr(Deferred, _name, _escaping(_name))


def deferred(plain: torch.Tensor, backing: Backing) -> Deferred:
    tensor: Deferred = _WRAPPER(  # type: ignore[assignment]
        Deferred,
        plain.shape,
        plain.stride(),
        plain.storage_offset(),
        dtype=plain.dtype,
        device=plain.device,
    )
    tensor.plain, tensor.backing = plain, backing
    if backing.is_loaded:
        tensor.bind()
    else:
        backing.tensors.append(weakref.ref(tensor))
    return tensor


def views_of(result: Any, backing: Backing) -> Any:
    """What a view operation on `plain` has returned, as deferred tensors."""
    if isinstance(result, torch.Tensor):
        return deferred(result, backing)
    return type(result)([deferred(view, backing) for view in result])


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
            return views_of(result, first.backing)
    if result is first.plain and operation._schema.is_mutable:
        first.bind()  # The operation may have changed the layout, as `t_` does.
        return first
    return result


FLAGGING_VIEWS = (torch.ops.aten._conj, torch.ops.aten._neg_view)
"""Views whose values differ from those in the memory."""


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(item) for item in argument]
    return argument.plain if isinstance(argument, Deferred) else argument
