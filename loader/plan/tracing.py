"""Running other people's torch code on lazy tensors, as long as it only rearranges them.

transformers' conversions and a module's load hooks get tensors without values. Each operation that
has a lazy view gives another such tensor, and any other raises `Untraceable`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardload.loader.core import views
from shardload.loader.core.dtypes import PLAIN_FLOATS, ElementType, element_of
from shardload.loader.core.values import Computed, Joined, LazyTensor, Shape, checked_dim

QUESTIONS = frozenset(
    {"shape", "dtype", "ndim", "dim", "size", "numel", "__len__", "is_floating_point"}
    | {"element_size", "requires_grad", "layout", "is_meta", "is_sparse", "grad_fn", "is_leaf"}
)


class Untraceable(Exception):
    """Its message is the operation that needs values."""


class Traced(torch.Tensor):
    lazy: LazyTensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name in QUESTIONS and func.__name__ != "__set__":
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _ANSWERS:
            return _ANSWERS[name]
        if name not in _VIEWS or func.__name__ == "__set__" or not args:
            raise Untraceable(name)
        first = args[0]
        many = isinstance(first, list | tuple)
        if name == "stack" and many and len(first) == 1 and isinstance(first[0], _Several):
            return traced(views.stack(first[0].members, *args[1:], **kwargs))
        try:
            result = _VIEWS[name](
                [lazy_of(each) for each in first] if many else lazy_of(first), *args[1:], **kwargs
            )
        except TypeError as error:  # A way of calling it that is not known here.
            raise Untraceable(name) from error
        return tuple(map(traced, result)) if isinstance(result, list) else traced(result)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.lazy)


class _Several(Traced):
    """In a list, it stands for all of `members`. That list can only be stacked."""

    members: Sequence[LazyTensor]

    @property
    def lazy(self) -> LazyTensor:  # type: ignore[override]
        raise Untraceable("one expert on its own")


def traced_to_stack(values: Sequence[LazyTensor]) -> list[Traced]:
    """For code that only gives the list to `torch.stack`: a tensor for each would be slow."""
    tensor = torch.Tensor._make_subclass(_Several, _template(values[0].shape, values[0].element))
    tensor.members = values
    return [tensor]


def operation_name(func: Any) -> str:
    """Reading or setting an attribute goes by the attribute's name."""
    name: str = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def traced(value: LazyTensor) -> Traced:
    tensor: Traced = torch.Tensor._make_subclass(Traced, _template(value.shape, value.element))
    tensor.lazy = value
    return tensor


@functools.lru_cache(maxsize=256)
def _template(shape: Shape, element: ElementType) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=element.dtype, device="meta")


def lazy_of(tensor: object) -> LazyTensor:
    """Of a traced tensor, or of a real one, whose present values are kept."""
    if isinstance(tensor, Traced):
        return tensor.lazy
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        raise Untraceable("something that is no tensor with values")
    values = _Values(tensor.detach().to("cpu", copy=True))
    return Computed.whole(values, tuple(tensor.shape), element_of(tensor.dtype))


@dataclass(frozen=True, eq=False)
class _Values:
    tensor: torch.Tensor

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return ()

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        block = tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))
        return self.tensor[block].to(device, copy=True)


def _listed(sizes: Sequence[Any]) -> Sequence[int]:
    """torch takes sizes one by one, or as one sequence."""
    listed = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    if not all(isinstance(size, int) for size in listed):
        raise TypeError
    return listed


def _same(value: LazyTensor, memory_format: object = None) -> LazyTensor:
    return value


def _to(value: LazyTensor, *args: Any, **kwargs: Any) -> LazyTensor:
    dtypes = (getattr(wanted, "dtype", wanted) for wanted in (*args, *kwargs.values()))
    element = next((element_of(d) for d in dtypes if isinstance(d, torch.dtype)), value.element)
    if element is value.element:
        return value
    if not {element, value.element}.issubset(PLAIN_FLOATS):
        raise Untraceable(f"a cast of {value.element.name} to {element.name}")
    if element.bits > value.element.bits and value.shape:  # It is exact, so it stays a copy.
        return Joined((value,), 0, value.shape, element)
    return Computed.whole(_Rounded(value, element), value.shape, element)


@dataclass(frozen=True)
class _Rounded:
    source: LazyTensor
    element: ElementType

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.source.crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0].to(self.element.dtype)


def _reshape(value: LazyTensor, *shape: Any) -> LazyTensor:
    return views.reshape(value, _listed(shape))


def _unflatten(value: LazyTensor, dim: int, sizes: Sequence[int]) -> LazyTensor:
    dim = checked_dim(value.shape, dim, 0, 0)
    return views.reshape(value, (*value.shape[:dim], *sizes, *value.shape[dim + 1 :]))


def _flatten(value: LazyTensor, start_dim: int = 0, end_dim: int = -1) -> LazyTensor:
    shape = value.shape or (1,)
    return views.reshape(value, (*shape[:start_dim], -1, *shape[end_dim:][1:]))


def _squeeze(value: LazyTensor, dim: int | None = None) -> LazyTensor:
    if dim is None:
        return views.reshape(value, [size for size in value.shape if size != 1])
    return views.select(value, dim, 0) if value.shape[dim] == 1 else value


def _split(
    value: LazyTensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> list[LazyTensor]:
    sizes, total = split_size_or_sections, value.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if sum(sizes) != total:
        raise ValueError(f"the shape {list(value.shape)} does not split into {list(sizes)}")
    ends = itertools.accumulate(sizes)
    return [value.narrow(dim, end - size, size) for end, size in zip(ends, sizes, strict=True)]


def _index(value: LazyTensor, index: Any) -> LazyTensor:
    items, dim = index if isinstance(index, tuple) else (index,), 0
    for position, item in enumerate(items):
        if item is Ellipsis:
            dim = len(value.shape) - sum(later is not None for later in items[position + 1 :])
        elif item is None:
            value, dim = views.unsqueeze(value, dim), dim + 1
        elif type(item) is int:
            value = views.select(value, dim, range(value.shape[dim])[item])
        elif isinstance(item, slice) and (kept := range(value.shape[dim])[item]).step > 0:
            span = value.narrow(dim, kept.start, max(kept.stop - kept.start, 0))
            value, dim = views.strided(span, dim, 0, kept.step), dim + 1
        else:
            raise TypeError
    return value


def _reversed(value: LazyTensor) -> LazyTensor:
    return views.permute(value, range(len(value.shape))[::-1])


_ANSWERS = {"device": torch.device("cpu"), "is_cuda": False, "is_cpu": True}
_VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("contiguous", "clone", "detach", "data", "cpu"), _same),
    **dict.fromkeys(("cat", "concat", "concatenate"), views.concatenate),
    **dict.fromkeys(("reshape", "view"), _reshape),
    **dict.fromkeys(("t", "T"), _reversed),
    "to": _to,
    "float": lambda value: _to(value, torch.float32),
    "stack": views.stack,
    "transpose": lambda value, dim0, dim1: views.transpose(value, dim0, dim1),
    "mT": views.transpose,
    "permute": lambda value, *dims: views.permute(value, _listed(dims)),
    "unflatten": _unflatten,
    "flatten": _flatten,
    "unsqueeze": views.unsqueeze,
    "squeeze": _squeeze,
    "narrow": lambda value, dim, start, length: value.narrow(dim, start, length),
    "split": _split,
    "chunk": lambda value, chunks, dim=0: _split(value, -(-value.shape[dim] // chunks), dim),
    "unbind": lambda value, dim=0: [views.select(value, dim, n) for n in range(value.shape[dim])],
    "__getitem__": _index,
}
