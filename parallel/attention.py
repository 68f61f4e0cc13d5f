"""Causal attention over a batch of sequences of different lengths."""

from contextlib import nullcontext

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardload.parallel import flash
from shardload.parallel.kv_cache import Batch, UniformBatch

# Not cuDNN, which builds a plan for each new length: in decoding, for every token.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_backend(device: torch.device, dtype: torch.dtype, head_size: int) -> str:
    """Which implementation `attend` uses, for the report."""
    obstacle = flash.obstacle(device, dtype, head_size)
    if obstacle is None:
        return f"flash-attn {flash.version()}"
    return f"SDPA, because {obstacle}" if device.type == "cuda" else "SDPA"


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    batch: Batch | UniformBatch,
    layer: int,
    window: int | None,
) -> torch.Tensor:
    """Tensors are (packed tokens, heads, head size). New keys and values enter the batch's cache.

    A token sees itself and those before it, `window` tokens at most.
    """
    if isinstance(batch, UniformBatch):
        query, key, value = (t.unflatten(0, (batch.count, -1)) for t in (query, key, value))
        return _attend_with_sdpa(query, key, value, window).flatten(0, 1)
    if batch.cache is not None:
        cached_keys, cached_values = batch.cache.storage[layer].flatten(1, 2)
        cached_keys[batch.new_slots], cached_values[batch.new_slots] = key, value
    if flash.obstacle(query.device, query.dtype, query.shape[-1]) is None:
        return flash.attend(query, key, value, batch, layer, window)
    outputs = []
    for index, (start, length) in enumerate(zip(batch.starts, batch.lengths, strict=False)):
        new = slice(start, start + length)
        if batch.totals[index] == length:
            keys, values = key[new], value[new]
        else:
            seen = batch.all_slots[index][-(window + length - 1) if window else 0 :]
            keys, values = cached_keys.index_select(0, seen), cached_values.index_select(0, seen)
        outputs.append(_attend_with_sdpa(query[None, new], keys[None], values[None], window)[0])
    return torch.cat(outputs)


def _attend_with_sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None
) -> torch.Tensor:
    """Tensors are (sequences, tokens, heads, head size)."""
    new, total = query.shape[1], key.shape[1]
    within_window = window is None or total <= window
    # SDPA anchors `is_causal` at the first key, which is right only when all tokens are new.
    causal, mask = False, None
    if within_window and new == total:  # A branch, since a traced comparison is no bool.
        causal = True
    elif not (within_window and new == 1):
        keys = torch.arange(total, device=query.device)
        distance = keys[total - new :, None] - keys
        mask = (distance >= 0) & (distance < (window or total))
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if query.is_cuda and _needs_equal_heads(query, mask is not None):
        group = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
        output = functional.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, is_causal=causal, enable_gqa=True
        )
    return output.transpose(1, 2)


def _needs_equal_heads(query: torch.Tensor, masked: bool) -> bool:
    """Whether SDPA's flash kernel is out. Its other fused kernel takes no grouped heads.

    With neither, torch would hold the scores of every pair of tokens.
    """
    before_ampere = torch.cuda.get_device_capability(query.device) < (8, 0)
    return masked or before_ampere or query.dtype is torch.float32
