"""Tensors that hold no values until something needs them."""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardload.loader.foreign.backing import Backing
from shardload.loader.foreign.effects import FLAGGING_VIEWS, Operation
from shardload.loader.foreign.layouts import Layout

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

    place: Layout
    backing: Backing

    # Loaders ask these all the time, and a call to torch would pass through the driver.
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
            self.place = Layout.of(self.plain)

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
                found = known[key] = Layout.of(views) if is_one else tuple(map(Layout.of, views))
        if isinstance(found, Layout):
            return deferred(found, backing)
        return tuple([deferred(layout, backing) for layout in found])

    return method


for _name in ESCAPES:
    setattr(Deferred, _name, _escaping(_name))
for _name in (*VIEWS, "__getitem__"):
    setattr(Deferred, _name, _viewing(_name))


def deferred(place: Layout, backing: Backing) -> Deferred:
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
    tensor = deferred(Layout.of(result), backing)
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
