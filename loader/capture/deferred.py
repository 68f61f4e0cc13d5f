"""Tensors that hold no values until something needs them."""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeAlias

import torch
from torch._ops import OpOverload

from shardload.loader.capture.records import FedTensor
from shardload.loader.core.dtypes import cast_problem, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored, row_major_strides
from shardload.loader.storage.job import KINDS
from shardload.loader.transfer.extents import Extent, lazy_view

Operation: TypeAlias = "OpOverload[..., Any]"

_aten = torch.ops.aten
FLAGGING_VIEWS = {_aten._conj, _aten._neg_view}
"""Views whose values differ from those in the memory."""
COPY = _aten.copy_.default
COPYING = {_aten.clone, _aten._to_copy}
SHAPE_ONLY = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full, _aten.is_same_size),
}
# These reach past the view that they are given, or return its memory without saying so.
UNBOUNDED = {
    *(_aten.as_strided_copy, _aten.as_strided_scatter, _aten.set_, _aten.resize_),
    *(_aten._unsafe_view, _aten.unsafe_split, _aten.unsafe_split_with_sizes, *FLAGGING_VIEWS),
}
# Other in-place operations, such as `mul_`, only change values that must be there already.
OVERWRITING = {
    *(_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_),
    *(_aten.index_put_, _aten.index_copy_, _aten.scatter_, _aten.masked_scatter_),
}


@functools.cache
def changed_by(operation: Operation) -> set[int | str]:
    """The positions and names of the arguments that it writes to."""
    arguments = enumerate(operation._schema.arguments)
    changed = [(n, a.name) for n, a in arguments if a.alias_info and a.alias_info.is_write]
    return {key for keys in changed for key in keys}


@dataclass(eq=False, slots=True)
class ViewLayout:
    """It has the answers to what loaders ask of a tensor, under torch's names."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    ndim: int
    numel: int
    is_contiguous: bool
    extent: Extent
    views: dict[Hashable, "ViewLayout | tuple[ViewLayout, ...]"] = field(default_factory=dict)
    """What each method has given for a tensor of this layout, by its name and arguments."""

    @classmethod
    def of(cls, view: torch.Tensor) -> Self:
        place = view.shape, view.stride(), int(view.storage_offset()), view.dtype, view.device
        return cls(*place, view.dim(), view.numel(), view.is_contiguous(), Extent.of(view))

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        """This view of a tensor's storage."""
        with torch._C._DisableTorchDispatch():
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
            return empty.set_(memory.untyped_storage(), self.offset, self.shape, self.strides)


_dense_strides = functools.lru_cache(maxsize=1024)(row_major_strides)


class Owner(Protocol):
    def load(self, backing: "Backing", reason: str) -> None: ...

    def run_unwatched(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class Backing:
    owner: Owner | None
    """None once the load is over."""
    fed: FedTensor
    value: LazyTensor
    dtype: torch.dtype
    """Of the memory. It differs from the value's after a cast."""
    reserved: torch.Tensor | None = None
    is_copy: bool = False
    """Whether a loader made it, as with `contiguous` or `to`."""
    is_loaded: bool = False
    spent: int = 0
    """What reading its views one by one has cost so far, in bytes."""
    tensors: list[weakref.ref[Any]] = field(default_factory=list)
    """Its deferred tensors. They have no address until it is loaded."""

    @property
    def memory(self) -> torch.Tensor:
        """Contiguous, and of the value's shape. Only what is read into it is touched."""
        if self.reserved is None:
            with torch._C._DisableTorchDispatch():
                self.reserved = torch.empty(self.value.shape, dtype=self.dtype, device="cpu")
        return self.reserved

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

    def part(self, view: ViewLayout, into: torch.dtype) -> LazyTensor | None:
        """The source of a `Copy` that puts a view in memory of that dtype, if one can."""
        whole, seen, extent = self.value, element_of(view.dtype), view.extent
        if self.is_loaded or (into is not view.dtype and cast_problem(seen, element_of(into))):
            return None
        is_stored = isinstance(whole, Stored) and whole.element is element_of(self.dtype)
        if is_stored and isinstance(whole, Stored) and whole.strides == _dense_strides(whole.shape):
            # Floats that are viewed as something else would pass the value checks unseen.
            if (seen is not whole.element and whole.element in KINDS) or not all(view.strides):
                return None
            return Stored(whole.file, whole.offset + extent.start, extent.shape, view.strides, seen)
        part = lazy_view(whole, extent) if view.dtype is self.dtype else None
        if part is None or into is view.dtype or is_stored:
            return part
        return Computed.whole(Rounded(part, view.dtype), part.shape, seen)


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


VIEWS = (
    *("detach", "narrow", "select", "view", "unsqueeze", "squeeze", "unbind", "chunk", "split"),
    *("t", "transpose", "permute"),
)
"""The usual methods that never look at values."""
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

_DATA: Any = torch.Tensor.data
_WRAPPER: Any = torch.Tensor._make_wrapper_subclass


class Deferred(torch.Tensor):
    """What a loader gets. Being a subclass, it is noticed on any thread.

    Until its backing is loaded it has no address, so native code cannot read garbage from it.
    """

    place: ViewLayout
    backing: Backing

    # Loaders ask these all the time, and a call to torch would pass through the recorder.
    shape = property(operator.attrgetter("place.shape"))
    ndim = property(operator.attrgetter("place.ndim"))
    dtype = property(operator.attrgetter("place.dtype"))
    device = property(operator.attrgetter("place.device"))

    def dim(self) -> int:
        return self.place.ndim

    def numel(self) -> int:
        return self.place.numel

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return (
            super().is_contiguous(*args, **kwargs) if args or kwargs else self.place.is_contiguous
        )

    @functools.cached_property
    def plain(self) -> torch.Tensor:
        """The same view of the backing's memory."""
        with torch._C.DisableTorchFunction(), torch.inference_mode(self.is_inference()):
            return self.place.over(self.backing.memory)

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
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            _DATA.__set__(self, self.plain)
            self.place = ViewLayout.of(self.plain)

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
        self.bind()

    data = property(_DATA.__get__, _set_data)


def _escaping(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.loaded(f"a loader calls {name}"), name)(*args, **kwargs)

    return method


def _viewing(name: str) -> Callable[..., Any]:
    by_torch = getattr(torch.Tensor, name)

    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        backing, known = self.backing, self.place.views
        if backing.is_loaded:
            return by_torch(self, *args, **kwargs)
        key = name, args, *kwargs.items()
        try:
            found = known[key]
        except (KeyError, TypeError):
            if not all(type(argument) is int for argument in (*args, *kwargs.values())):
                return by_torch(self, *args, **kwargs)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                views = by_torch(self.plain, *args, **kwargs)
                is_one = isinstance(views, torch.Tensor)
                found = known[key] = (
                    ViewLayout.of(views) if is_one else tuple(map(ViewLayout.of, views))
                )
        if isinstance(found, ViewLayout):
            return deferred(found, backing)
        return tuple([deferred(layout, backing) for layout in found])

    return method


for _name in ESCAPES:
    setattr(Deferred, _name, _escaping(_name))
for _name in (*VIEWS, "__getitem__"):
    setattr(Deferred, _name, _viewing(_name))


def deferred(place: ViewLayout, backing: Backing) -> Deferred:
    tensor: Deferred = _WRAPPER(
        Deferred, place.shape, place.strides, place.offset, None, place.dtype, device=place.device
    )
    tensor.place, tensor.backing = place, backing
    backing.tensors.append(weakref.ref(tensor))
    return tensor


def make_ordinary(tensor: Deferred, reason: str) -> None:
    """Read it, and turn this very object into a `torch.Tensor`."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        torch._C._swap_tensor_impl(tensor, tensor.loaded(reason).detach())
    tensor.__class__ = torch.Tensor  # type: ignore[assignment]
    for name in ("place", "backing", "plain"):
        delattr(tensor, name)


def _views_of(result: Any, backing: Backing) -> Any:
    """What a view operation on `plain` has returned, as deferred tensors."""
    if not isinstance(result, torch.Tensor):
        return [_views_of(view, backing) for view in result]
    tensor = deferred(ViewLayout.of(result), backing)
    tensor.plain = result
    if backing.is_loaded:
        tensor.bind()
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
            return _views_of(result, first.backing)
    if result is first.plain and operation._schema.is_mutable:
        first.bind()  # The operation may have changed the layout, as `t_` does.
        return first
    return result


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(item) for item in argument]
    return argument.plain if isinstance(argument, Deferred) else argument
