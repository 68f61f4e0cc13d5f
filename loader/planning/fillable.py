"""Which tensors a load may write to. The engine takes an address and strides, and trusts both."""

import torch
from torch import nn

from shardload.loader.core.errors import UsageError, quote


class Packed(torch.Tensor):
    """It has no address. A load gives it new parts rather than writing to it (packed/)."""


def require_fillable(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, Packed) and (problem := _problem(tensor)):
        raise UsageError(f"{quote(name)} {problem}")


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
