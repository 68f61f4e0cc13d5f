"""One decoder for Llama, Mistral, Mixtral and Qwen. Its modules have transformers' names."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError
from shardload.loader.core.names import any_contains
from shardload.loader.plan.model import add_build_notes
from shardload.parallel.attention import attend, attention_backend
from shardload.parallel.embedding import ParallelLMHead, VocabParallelEmbedding
from shardload.parallel.experts import ParallelExperts
from shardload.parallel.kv_cache import Batch, CachedSequence, KVCache, UniformBatch, pages_for
from shardload.parallel.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from shardload.parallel.models import BuildOptions
from shardload.parallel.models.decoder_config import (
    FAMILIES,
    DecoderConfig,
    ExpertsConfig,
    read_decoder_config,
)
from shardload.parallel.models.decoder_hints import suspect_settings
from shardload.parallel.models.rope import rotate
from shardload.parallel.models.text import TextLimits

Angles = tuple[torch.Tensor, ...]
AnyBatch = Batch | UniformBatch


def build(checkpoint: Checkpoint, options: BuildOptions) -> "CausalLM":
    kind = Mixtral if (checkpoint.config or {})["model_type"] == "mixtral" else CausalLM
    model = kind(read_decoder_config(checkpoint), frozenset(), options)
    model.text_limits = model.text_limits.following(checkpoint)
    return model


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, options: BuildOptions) -> None:
        super().__init__()
        empty = torch.empty(size, dtype=options.dtype, device="meta")
        self.weight, self.eps = nn.Parameter(empty, requires_grad=False), eps

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        wide = hidden.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * normed.to(hidden.dtype)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, layer: int, options: BuildOptions) -> None:
        super().__init__()
        self.layer, self.window = layer, config.layers[layer].window
        self.head_size = size = config.head_size
        self.qkv_proj = QKVParallelLinear(
            config.hidden_size,
            size,
            config.heads,
            config.kv_heads,
            config.qkv_bias,
            **options.placement,
        )
        self.o_proj = RowParallelLinear(
            config.heads * size,
            config.hidden_size,
            config.output_bias,
            columns=self.qkv_proj.query_rows,
            **options.placement,
        )
        self.q_norm, self.k_norm = (
            RMSNorm(size, config.norm_eps, options) if config.qk_norm else None for _ in "qk"
        )

    def forward(self, hidden: torch.Tensor, angles: Angles, batch: AnyBatch) -> torch.Tensor:
        parts = self.qkv_proj(hidden).split(self.qkv_proj.local_sizes, dim=-1)
        query, key, value = (part.unflatten(-1, (-1, self.head_size)) for part in parts)
        if self.q_norm and self.k_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = rotate(query, *angles), rotate(key, *angles)
        attended = attend(query, key, value, batch, self.layer, self.window)
        output: torch.Tensor = self.o_proj(attended.flatten(1))
        return output


class GatedMLP(nn.Module):
    def __init__(self, config: DecoderConfig, options: BuildOptions) -> None:
        super().__init__()
        hidden, width, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        placement = options.placement
        self.gate_up_proj = MergedColumnParallelLinear(hidden, [width, width], bias, **placement)
        self.down_proj = RowParallelLinear(width, hidden, bias, **placement)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up_proj(hidden).split(self.gate_up_proj.local_sizes, dim=-1)
        output: torch.Tensor = self.down_proj(functional.silu(gate) * up)
        return output


class ExpertMLP(nn.Module):
    """Every rank routes every token, so the experts' sum is the only communication."""

    def __init__(self, hidden_size: int, config: ExpertsConfig, options: BuildOptions) -> None:
        super().__init__()
        self.per_token, self.normalised = config.per_token, config.normalised
        self.gate = ReplicatedLinear(hidden_size, config.count, **options.placement)
        self.experts = ParallelExperts(
            config.count,
            hidden_size,
            config.width,
            expert_parallel=options.expert_parallel,
            part_names=config.part_names,
            **options.placement,
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        weights, chosen = self.gate(hidden).float().softmax(-1).topk(self.per_token)
        if self.normalised:
            weights = weights / weights.sum(-1, keepdim=True)
        output: torch.Tensor = self.experts(hidden, chosen, weights)
        return output


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig, layer: int, options: BuildOptions) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps, options)
        self.self_attn = Attention(config, layer, options)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps, options)
        experts = config.layers[layer].experts
        self.mlp = (
            ExpertMLP(config.hidden_size, experts, options)
            if experts
            else GatedMLP(config, options)
        )

    def forward(self, hidden: torch.Tensor, angles: Angles, batch: AnyBatch) -> torch.Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), angles, batch)
        output: torch.Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output


class DecoderStack(nn.Module):
    def __init__(self, config: DecoderConfig, options: BuildOptions) -> None:
        super().__init__()
        self.ropes = list(dict.fromkeys(layer.rope for layer in config.layers))
        self.rope_of_layer = [self.ropes.index(layer.rope) for layer in config.layers]
        self.embed_tokens = VocabParallelEmbedding(
            config.vocab_size, config.hidden_size, **options.placement
        )
        layers = [DecoderLayer(config, layer, options) for layer in range(len(config.layers))]
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, options)
        self.kv_heads = layers[0].self_attn.qkv_proj.num_kv_heads

    def forward(self, token_ids: torch.Tensor, batch: AnyBatch) -> torch.Tensor:
        hidden: torch.Tensor = self.embed_tokens(token_ids)
        angles = [rope.angles(batch.positions, hidden.dtype) for rope in self.ropes]
        for layer, rope in zip(self.layers, self.rope_of_layer, strict=True):
            hidden = layer(hidden, angles[rope], batch)
        output: torch.Tensor = self.norm(hidden)
        return output


class CausalLM(nn.Module):
    """All ranks of the group make the same calls, and each gets the logits of every token."""

    base_model_prefix = "model"

    def __init__(
        self, config: DecoderConfig, stop_tokens: frozenset[int], options: BuildOptions
    ) -> None:
        super().__init__()
        self.config, self.parallel_group = config, options.group
        self.text_limits = TextLimits(config.vocab_size, config.max_length, stop_tokens)
        self.model = DecoderStack(config, options)
        self.lm_head = ParallelLMHead(
            config.output_size, config.hidden_size, config.head_bias, **options.placement
        )
        if config.tied:
            self.lm_head.weight = self.model.embed_tokens.weight
        add_build_notes(self, config.notes)

    @property
    def device(self) -> torch.device:
        return self.lm_head.weight.device

    @property
    def backends(self) -> dict[str, str]:
        dtype = self.lm_head.weight.dtype
        return {"attention": attention_backend(self.device, dtype, self.config.head_size)}

    def attributes_from(self, checkpoint: Checkpoint) -> dict[str, object] | None:
        """What `build` would make of another checkpoint. A reload refuses another `config`."""
        if (checkpoint.config or {}).get("model_type") not in tuple(FAMILIES):
            return None
        config = replace(read_decoder_config(checkpoint), tied=self.config.tied)
        return {"config": config, "text_limits": self.text_limits.following(checkpoint)}

    def explain_mismatch(self, checkpoint: Checkpoint) -> list[str]:
        return list(suspect_settings(self.config, checkpoint))

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        """Token ids of shape (length) or (batch, length) to logits, with one more dimension."""
        token_ids = torch.as_tensor(token_ids, device=self.device)
        rows = token_ids.reshape(-1, token_ids.shape[-1])
        count, length = rows.shape
        self._require_within_limit(length)
        batch: AnyBatch
        if torch.compiler.is_compiling():  # It always runs on SDPA, which the compiler can trace.
            batch = UniformBatch(count, length, self.device)
        else:
            batch = Batch([length] * count, self.device)
        logits: torch.Tensor = self.lm_head(self.model(rows.flatten(), batch))
        return logits.reshape(*token_ids.shape, -1)

    def new_cache(self, pages: int) -> KVCache:
        layers, head_size = len(self.config.layers), self.config.head_size
        return KVCache(layers, pages, self.model.kv_heads, head_size, self.lm_head.weight)

    def step(
        self,
        tokens: Sequence[Sequence[int]],
        cache: KVCache,
        sequences: Sequence[CachedSequence],
        rows: Sequence[int] = (),
    ) -> torch.Tensor:
        """Append some tokens to each sequence. Returns the logits that follow each one's last.

        `rows` asks for those of more tokens: so many of the last ones of each sequence.
        """
        for sequence, new in zip(sequences, tokens, strict=True):
            self._require_within_limit(sequence.length + len(new))
        batch = Batch([len(new) for new in tokens], self.device, cache, sequences)
        packed = torch.tensor([token for new in tokens for token in new], device=self.device)
        ends = zip(batch.starts[1:], rows or [1] * len(tokens), strict=True)
        last = torch.tensor([i for end, n in ends for i in range(end - n, end)], device=self.device)
        logits: torch.Tensor = self.lm_head(self.model(packed, batch)[last])
        return logits

    def decoding(
        self, prompt: Sequence[int], max_tokens: int
    ) -> Generator[torch.Tensor, int, None]:
        most = pages_for(len(prompt) + max_tokens)
        # The cache grows as it fills: a large max_tokens often stands for "no limit".
        cache, sequence = self.new_cache(min(most, pages_for(len(prompt)) + 1)), CachedSequence()
        while True:
            if pages_for(sequence.length + 1) > len(sequence.pages) + cache.free_pages:
                cache.grow(min(most, 2 * len(sequence.pages)))
            prompt = [(yield self.step([prompt], cache, [sequence])[0])]

    def _require_within_limit(self, length: int) -> None:
        if (limit := self.config.length_limit) and length > limit:
            raise UsageError(f"{length:,} tokens do not fit the model's context of {limit:,}")


class Mixtral(CausalLM):
    def adapt_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Files with a tensor per expert have an older name for the MLP than stacked ones."""
        if not any_contains(checkpoint.tensors, ".block_sparse_moe."):
            return checkpoint
        return checkpoint.rename(lambda name: name.replace(".block_sparse_moe.", ".mlp."))
