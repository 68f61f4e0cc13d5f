"""Writing to real tensors: which ones can take it, and casts that must not overflow."""

import functools
from collections.abc import Iterable

import torch
from torch import nn

from shardload.loader.core.dtypes import (
    OVERFLOW_HEADING,
    PLAIN_FLOATS,
    element_of,
    overflow_problem,
)
from shardload.loader.core.errors import UsageError, quote, refuse_if


class Packed(torch.Tensor):
    """It has no address. A load gives it new parts rather than writing to it (packed/)."""


def require_fillable(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, Packed) and (problem := _problem(tensor)):
        raise UsageError(f"{quote(name)} {problem}")


def modules_of(model: nn.Module) -> Iterable[nn.Module]:
    """`model.modules()`, without making their names, which takes ten times as long."""
    found, waiting = [], [model]
    while waiting:
        if (module := waiting.pop()) is not None:
            found.append(module)
            if module._modules:
                waiting += reversed(module._modules.values())  # type: ignore[arg-type]
    return dict.fromkeys(found)


def has_values(tensor: torch.Tensor) -> bool:
    """Whether an address and strides lead to them."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or not _is_dense(tensor):
        return False
    return not isinstance(tensor, Packed) and (not tensor.numel() or _has_memory(tensor))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def _problem(tensor: torch.Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "belongs to a lazy module, and has no shape yet; run the model once, then load it"
    if not _is_dense(tensor):
        return "is sparse, nested or packed; load a dense tensor, and convert it afterwards"
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper and (tensor.is_meta or not _has_memory(tensor)):
        return (
            f"is a {type(tensor).__name__}, which has no memory of its own; load the model first, "
            "and shard or quantize it afterwards"
        )
    if tensor.is_meta or not tensor.numel():
        return None
    if not _has_memory(tensor):
        return "has had its memory freed, as by offloading or FSDP; load the model before that"
    repeats = not tensor.is_contiguous() and any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if repeats or tensor.is_conj() or tensor.is_neg():
        return "is an expanded, conjugated or negated view; give it memory with clone()"
    return None


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        storage = tensor.untyped_storage()
        if storage.device.type == "meta" or not storage.data_ptr():
            return False
    except (RuntimeError, NotImplementedError):
        return False
    if tensor.is_contiguous():
        return storage.nbytes() >= int(tensor.storage_offset()) * tensor.itemsize + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return storage.nbytes() >= (int(tensor.storage_offset()) + last + 1) * tensor.element_size()


@functools.cache
def can_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    if element_of(source) not in PLAIN_FLOATS or not target.is_floating_point:
        return False
    return torch.finfo(source).max > torch.finfo(target).max


def store(name: str, target: torch.Tensor, values: torch.Tensor) -> None:
    """`target.copy_(values)`, but a finite value must not become infinite."""
    target, values = target.detach(), values.detach()
    if _overflowed(values, target.copy_(values)):
        cast = element_of(values.dtype), element_of(target.dtype)
        refuse_if([overflow_problem(name, *cast)], OVERFLOW_HEADING)


def lie_within(values: torch.Tensor, limit: float) -> bool:
    """For values on the CPU. One pass, with no temporary, settles nearly every case."""
    low, high = (bound.item() for bound in torch.aminmax(values))
    return -limit <= low <= high <= limit


def _overflowed(values: torch.Tensor, cast: torch.Tensor) -> bool:
    if not can_overflow(values.dtype, cast.dtype) or not values.numel():
        return False
    limit = torch.finfo(cast.dtype).max
    if values.is_cpu and lie_within(values, limit):
        return False
    # Most 8-bit floats have no infinity: they saturate, or give NaN.
    beyond = cast.isinf() if cast.itemsize > 1 else values.abs() > limit
    # An infinity stays one, so any difference is a finite value that became infinite.
    return bool((beyond != values.isinf().to(beyond.device)).any())
