"""flash-attn 2 in plain torch: its signatures, the checks of its C++ side, and its masks."""

import torch

__version__ = "2.stand-in"


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, block_table=None,
):  # fmt: skip
    _check_integers(cu_seqlens_q, cu_seqlens_k)
    assert cu_seqlens_q[-1] == len(q)
    assert cu_seqlens_q.diff().max() == max_seqlen_q and cu_seqlens_k.diff().max() == max_seqlen_k
    queries, lengths = q.split(cu_seqlens_q.diff().tolist()), cu_seqlens_k.diff().tolist()
    keys, values = (
        t.split(lengths) if block_table is None else _paged(t, block_table, lengths) for t in (k, v)
    )
    sequences = zip(queries, keys, values, strict=True)
    return torch.cat([_attend(*sequence, causal, window_size) for sequence in sequences])


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False,
):  # fmt: skip
    _check_integers(cache_seqlens)
    assert k is None and v is None
    keys, values = (_paged(t, block_table, cache_seqlens.tolist()) for t in (k_cache, v_cache))
    sequences = zip(q, keys, values, strict=True)
    return torch.stack([_attend(*sequence, causal, window_size) for sequence in sequences])


def _check_integers(*tensors):
    assert all(tensor.dtype is torch.int32 and tensor.is_contiguous() for tensor in tensors)


def _paged(cache, table, lengths):
    _check_integers(table)
    assert cache.dim() == 4 and cache.shape[1] % 256 == 0
    assert table.shape[1] * cache.shape[1] >= max(lengths)
    return [cache[row].flatten(0, 1)[:length] for row, length in zip(table, lengths, strict=True)]


def _attend(query, key, value, causal, window):
    assert query.dtype is key.dtype is value.dtype
    assert all(t.dim() == 3 and t.stride(-1) == 1 for t in (query, key, value))
    group, remainder = divmod(query.shape[1], key.shape[1])
    assert not remainder and not query.shape[2] % 8
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[2] ** -0.5
    # The last query lines up with the last key.
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    left, right = window[0], 0 if causal else window[1]
    hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)
