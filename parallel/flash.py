"""Attention through flash-attn 2, where it can run."""

import functools
import importlib
from typing import Any

import torch

from shardload.loader.core.devices import failure_text
from shardload.parallel.kv_cache import Batch

_MAX_HEAD_SIZE = 256


@functools.cache
def obstacle(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why flash-attn cannot be used, or None if it can."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "flash-attn needs an Ampere GPU or a newer one"
    if dtype not in (torch.float16, torch.bfloat16):
        return "flash-attn needs float16 or bfloat16"
    if head_size % 8 or head_size > _MAX_HEAD_SIZE:
        return f"flash-attn needs a head size that is a multiple of 8, up to {_MAX_HEAD_SIZE}"
    return _try_out(device, dtype, head_size)


def _try_out(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """A build for another torch fails on import, and one for other GPUs at its first launch."""
    absent = "flash-attn 2 is not installed"
    try:
        # flash-attn-4 has the same package name, and none of these functions in it.
        if not hasattr(_library(), "flash_attn_with_kvcache"):
            return absent
        heads = torch.zeros(2, 1, head_size, dtype=dtype, device=device)
        attend(heads, heads, heads, Batch([2], device), 0, None)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "flash_attn":
            return absent
        return f"flash-attn does not work here: {failure_text(error)}"
    return None


def version() -> str:
    return str(_library().__version__)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    batch: Batch,
    layer: int,
    window: int | None,
) -> torch.Tensor:
    """Like `attention.attend`, once the new keys and values are in the cache."""
    # Its causal mask is anchored at the last key, as it must be when earlier tokens are cached.
    options: dict[str, Any] = {
        "causal": True,
        "window_size": (window - 1, 0) if window else (-1, -1),
    }
    if batch.cache is not None and batch.totals != batch.lengths:
        key, value = batch.cache.storage[layer]
        options["block_table"] = batch.page_table
        if set(batch.lengths) == {1}:  # This function spreads one token's keys over the GPU.
            decoded: torch.Tensor = _library().flash_attn_with_kvcache(
                query[:, None], key, value, cache_seqlens=batch.key_lengths, **options
            )
            return decoded[:, 0]
    bounds = (batch.query_bounds, batch.key_bounds, max(batch.lengths), max(batch.totals))
    output: torch.Tensor = _library().flash_attn_varlen_func(query, key, value, *bounds, **options)
    return output


def _library() -> Any:
    return importlib.import_module("flash_attn")
