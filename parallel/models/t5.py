"""T5 and Flan-T5: transformers' model code, with our layers."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import nn
from torch.nn import functional
from transformers import T5Config, T5EncoderModel, T5ForConditionalGeneration

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings
from shardload.loader.plan.regions import Param, Weight, expect_shape, plannable, write
from shardload.parallel.group import ParallelGroup
from shardload.parallel.layer import Placement, ShardedLayer
from shardload.parallel.models import BuildOptions, swap
from shardload.parallel.models.generation_config import read_generation_settings
from shardload.parallel.models.stepping import enable_generation
from shardload.parallel.splits import scaled, split_heads

_SIZES = (
    *("vocab_size", "d_model", "d_kv", "d_ff", "num_heads", "num_layers", "num_decoder_layers"),
    *("relative_attention_num_buckets", "relative_attention_max_distance"),
)
_FLAGS = ("tie_word_embeddings", "scale_decoder_outputs", "is_gated_act")
_UNUSED_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
"""The original T5 checkpoints have it."""


def _table(config: T5Config, group: ParallelGroup) -> swap.Table:
    heads = split_heads(config.num_heads, config.num_heads, group.size, group.rank).query
    width = scaled(heads, config.d_kv)
    return {
        "shared": swap.embedding(),
        "*.embed_tokens": swap.embedding(),
        "*Attention": swap.attributes(n_heads=len(heads), inner_dim=len(width)),
        "*Attention.[qkv]": swap.column(width),
        "*Attention.o": swap.row(width),
        "*.relative_attention_bias": lambda old, placement: RelativeBias(
            *old.weight.shape, heads=heads, **placement
        ),
        "*.DenseReluDense.wi*": swap.column(),
        "*.DenseReluDense.wo": swap.row(),
        "lm_head": swap.lm_head(),
    }


def build(checkpoint: Checkpoint, options: BuildOptions) -> nn.Module:
    """A `T5EncoderModel` if that is the config's architecture, else the whole model."""
    stated, source = checkpoint.config or {}, checkpoint.source
    config = _read_config(stated, source)
    if stated.get("architectures") == ["T5EncoderModel"]:
        model: Any = swap.build_on_meta(lambda: T5EncoderModel(config), options.dtype, source)
    else:
        start = read_generation_settings(checkpoint).get("decoder_start_token_id")
        config.decoder_start_token_id = config.pad_token_id if start is None else start
        model = swap.build_on_meta(lambda: ShardedT5(config), options.dtype, source)
        enable_generation(model, checkpoint, options.group)
        config.decoder_start_token_id = model.text_limits.decoder_start  # Now that it is checked.
        model.decoder.embed_tokens = model.shared
        if _is_tied(checkpoint, config):
            model.lm_head.weight = model.shared.weight
    # As one module, the input tables cannot be untied: a file in which they differ is refused.
    model.encoder.embed_tokens = model.shared
    table = _table(config, options.group)
    sharded: nn.Module = swap.swap_layers(model, table, options.group, optional=["lm_head"])
    return sharded


class ShardedT5(T5ForConditionalGeneration):
    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing. transformers' own would replace a Flan head with the embedding."""

    def adapt_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.ignore(f"*{_UNUSED_BIAS}")


class RelativeBias(ShardedLayer):
    """A table of (buckets, heads), of which the rank has the columns `heads`."""

    def __init__(
        self, buckets: int, total_heads: int, *, heads: range, **placement: Unpack[Placement]
    ) -> None:
        super().__init__(**placement)
        self.total_heads, self.heads = total_heads, heads
        self.weight = self.new_parameter(buckets, len(heads))

    @plannable
    def weight_loader(self, param: Param, loaded_weight: Weight, shard_id: None = None) -> None:
        expect_shape(loaded_weight, (param.shape[0], self.total_heads))
        write(param, loaded_weight.narrow(1, self.heads.start, len(self.heads)))

    def forward(self, buckets: torch.Tensor) -> torch.Tensor:
        return functional.embedding(buckets, self.weight)


def _read_config(stated: Mapping[str, Any], source: str) -> T5Config:
    settings = Settings(stated)
    checked: dict[str, Any] = {
        **{key: settings.size(key) for key in _SIZES if settings.get(key) is not None},
        **{key: settings.flag(key) for key in _FLAGS if settings.get(key) is not None},
        "layer_norm_epsilon": settings.number("layer_norm_epsilon", 1e-6),
        "is_encoder_decoder": True,
        "is_decoder": False,
    }
    # Outside these bounds, transformers divides by zero at the first forward pass.
    buckets = settings.size("relative_attention_num_buckets", 32, minimum=4)
    settings.size("relative_attention_max_distance", 128, minimum=buckets // 2 + 1)
    settings.check(f"the config of {source}")
    config: T5Config = swap.transformers_config(T5Config, {**stated, **checked}, source)
    return config


def _is_tied(checkpoint: Checkpoint, config: T5Config) -> bool:
    """transformers 5 saves every T5 as tied, and marks Flan by `scale_decoder_outputs` alone."""
    if not Settings(checkpoint.config or {}).flag("tie_word_embeddings", True):
        return False
    return config.scale_decoder_outputs or not any(n.endswith("lm_head.weight") for n in checkpoint)
