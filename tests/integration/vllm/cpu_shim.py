"""Plain-torch stand-ins for the CPU kernels that PyPI's (CUDA) vllm wheel lacks.
Greedy decoding, dense decoder models only. Nothing in vLLM's weight loading is touched."""

import torch
from vllm.platforms import CpuArchEnum, Platform

# This picks the runner that needs no Triton, and must come before the next import.
Platform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
from vllm import _cpu_ops as ops  # noqa: E402

torch.ops._C.init_cpu_memory_env = lambda nodes: None


def op(f):
    setattr(ops, f.__name__, f)


def reqs(idx, qsl):
    q = qsl.tolist()
    return [(b, r, q[b], q[b + 1]) for b, r in enumerate(idx.tolist()) if r >= 0]


@op
def gather_block_table_cpu(table, out, idx, num_blocks, n):
    for b, r in enumerate(idx.tolist()):
        out[b, : num_blocks[r]] = table[r, : num_blocks[r]]


@op
def compute_slot_mapping_cpu(table, slots, idx, qsl, pos, bs, enabled, pad):
    slots.fill_(pad)
    for _, r, s, e in reqs(idx, qsl) if enabled else ():
        slots[s:e] = table[r, pos[s:e] // bs] * bs + pos[s:e] % bs


@op
def prepare_prefill_inputs_cpu(ids, nxt, idx, qsl, all_ids, prefill_len, done):
    for _, r, s, e in reqs(idx, qsl):
        if done[r] < prefill_len[r]:
            ids[s:e] = all_ids[r, done[r] : done[r] + e - s]


@op
def prepare_pos_seq_lens_cpu(idx, qsl, done, pos, seq_lens):
    seq_lens.zero_()
    for b, r, s, e in reqs(idx, qsl):
        seq_lens[b] = done[r] + e - s
        pos[s:e] = torch.arange(e - s) + done[r]


@op
def combine_sampled_and_draft_tokens_cpu(ids, idx, last, qsl, seq_lens, prefill_len, *__):
    for b, r, _, e in reqs(idx, qsl):
        if seq_lens[b] > prefill_len[r]:
            ids[e - 1] = last[r].item()
    return qsl[1 : len(idx) + 1].long() - 1


@op
def post_update_cpu(idx, done, last, bins, sampled, n_sampled, n_rejected, qsl, all_ids, total):
    for b, r, s, e in reqs(idx, qsl):
        if n_sampled[b]:
            last[r] = all_ids[r, total[r]] = sampled[b, 0].item()
            total[r] += 1
        done[r] += e - s - n_rejected[b]


@op
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@op
def cpu_attn_get_scheduler_metadata(**_):
    return None


@op
def cpu_attn_reshape_and_cache(k, v, kc, vc, slots, *_, **__):
    i = (slots >= 0).nonzero()[:, 0]
    blk, off = slots[i] // kc.shape[2], slots[i] % kc.shape[2]
    kc[blk, :, off], vc[blk, :, off] = k[i], v[i]


@op
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for b, _, s, e in reqs(torch.arange(len(seq_lens)), query_start_loc):
        n = int(seq_lens[b])
        blocks = block_table[b, : -(-n // key_cache.shape[2])].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :n] for c in (key_cache, value_cache))
        mask = torch.ones(e - s, n, dtype=torch.bool).tril(n - (e - s))
        output[s:e] = torch.nn.functional.scaled_dot_product_attention(
            query[s:e].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)
