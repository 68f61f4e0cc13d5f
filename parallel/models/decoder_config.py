"""The decoder's settings, from configs of transformers 4 and 5."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings
from shardload.loader.core.errors import MAX_TENSORS
from shardload.loader.core.report import Note
from shardload.parallel.experts import PART_NAMES
from shardload.parallel.models.config_fields import (
    DECODER_FIELDS,
    MULTIPLIERS,
    review_config,
    review_model_code,
)
from shardload.parallel.models.rope import Rope, read_rope

FULL, SLIDING = "full_attention", "sliding_attention"
_MAX_ATTENTION_WIDTH = 2**28  # Past it, torch cannot count the bytes of the fused weight.


@dataclass(frozen=True)
class DecoderFamily:
    """How an architecture differs from the others."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for keys that a config leaves out."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys that its model code does not read."""
    qkv_bias: bool = False
    qk_norm: bool = False
    expert_width: str | None = None
    """In a model with experts, the key that states the width of each."""
    expert_parts: tuple[str, ...] = PART_NAMES
    """What its files call an expert's gate, up and down projections."""


_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_ONE_WINDOW = {"max_window_layers": 0, "layer_types": None}
FAMILIES = {
    "llama": DecoderFamily({"max_position_embeddings": 2048}, {"sliding_window": None}),
    "mistral": DecoderFamily(
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        {**_NO_BIASES, "use_sliding_window": True, "max_window_layers": 0},
    ),
    "qwen2": DecoderFamily(_QWEN, _NO_BIASES, qkv_bias=True),
    "qwen3": DecoderFamily({**_QWEN, "head_dim": 128}, {"mlp_bias": False}, qk_norm=True),
    "mixtral": DecoderFamily(
        {
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_experts_per_tok": 2,
        },
        {**_NO_BIASES, **_ONE_WINDOW, "use_sliding_window": True, "norm_topk_prob": True}
        | {"decoder_sparse_step": 1, "mlp_only_layers": []},
        expert_width="intermediate_size",
        expert_parts=("w1", "w3", "w2"),
    ),
    "qwen3_moe": DecoderFamily(
        {**_QWEN, "num_key_value_heads": 4, "num_experts_per_tok": 8},
        {**_ONE_WINDOW, "mlp_bias": False},
        qk_norm=True,
        expert_width="moe_intermediate_size",
    ),
}


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    per_token: int
    width: int
    normalised: bool
    """Whether the weights of a token's chosen experts are scaled to sum to 1."""
    part_names: tuple[str, ...]


@dataclass(frozen=True)
class LayerConfig:
    rope: Rope
    window: int | None
    experts: ExpertsConfig | None = None


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    output_size: int
    """The rows of the head. Speech models predict only a part of their vocabulary."""
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerConfig, ...]
    max_length: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    head_bias: bool = False
    length_limit: int | None = None
    """Set if the config asks for something that is not implemented in longer sequences."""
    notes: tuple[Note, ...] = field(default=(), compare=False, repr=False)


def read_decoder_config(checkpoint: Checkpoint) -> DecoderConfig:
    stated = checkpoint.config or {}
    family = FAMILIES[stated["model_type"]]
    config = Settings({**family.defaults, **stated, **family.fixed})
    theta = family.defaults.get("rope_theta", 10000.0)
    review_config(config, DECODER_FIELDS)
    config.choice("hidden_act", ("silu", "swish"), "silu")
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_size = config.size("head_dim", max(hidden_size // heads, 2))
    if heads % kv_heads and not config.problems:
        config.reject("num_key_value_heads", f"it must divide the {heads} attention heads")
    if head_size % 2 and not config.problems:
        config.reject("head_dim", f"rotary embeddings need an even head size, not {head_size}")
    if heads * head_size > _MAX_ATTENTION_WIDTH and not config.problems:
        config.reject("head_dim", f"no weight can hold {heads} heads of that size")
    layers, vocab_size = config.size("num_hidden_layers"), config.size("vocab_size")
    if layers > len(checkpoint):  # Refused before a wild number of layers is built.
        config.reject("num_hidden_layers", f"the files have only {len(checkpoint)} tensors")
        layers = 1
    length = config.size("max_position_embeddings", family.defaults["max_position_embeddings"])
    attention = _read_layers(config, layers, head_size, length, theta)
    reach = max(length, min(layer.rope.reach for layer in attention))
    limit = _read_length_limit(config, attention, reach)
    _review_other_code(config.within(stated), family, reach)
    result = DecoderConfig(
        vocab_size=vocab_size,
        output_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=_with_experts(config, family, attention),
        max_length=min(reach, limit or reach),
        length_limit=limit,
        norm_eps=config.number("rms_norm_eps", family.defaults.get("rms_norm_eps", 1e-6)),
        tied=config.flag("tie_word_embeddings"),
        qkv_bias=family.qkv_bias or config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        qk_norm=family.qk_norm,
    )
    return replace(result, notes=tuple(config.check(f"the config of {checkpoint.source}")))


def _read_length_limit(config: Settings, layers: tuple[LayerConfig, ...], reach: int) -> int | None:
    """Some settings change nothing up to a length. Their models load, with that context."""
    rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    limits = [(layer.rope.limit, rope_key) for layer in layers if layer.rope.limit]
    if config.get(key := "attention_chunk_size"):
        limits.append((config.size(key), key))
    if config.get(key := "dual_chunk_attention_config"):
        chunks = config.within(config.section(key))
        size = chunks.size("chunk_size")
        limits.append((min(size, chunks.size("original_max_position_embeddings", size)), key))
    if not limits:
        return None
    limit, key = min(limits)
    if limit <= reach:
        reason = f"the context is {limit:,} tokens, since its effect beyond that is not implemented"
        config.warn(key, reason)
    return limit


def _review_other_code(stated: Settings, family: DecoderFamily, length: int) -> None:
    """Settings that the family's code ignores. They are leftovers only if that code saved them."""
    kind = stated.get("model_type")
    ignored = [key for key in MULTIPLIERS if stated.get(key, 1) != 1]
    flags = ["norm_topk_prob"]
    if type(window := stated.get("sliding_window")) is int and 0 < window < length:
        flags.append("use_sliding_window")
        if "sliding_window" in family.fixed and stated.get("use_sliding_window", True):
            ignored.append("sliding_window")
    ignored += [key for key in flags if key in family.fixed and not stated.get(key, True)]
    is_confirmed = review_model_code(stated, stated.get("architectures"), kind)
    for key in ignored:
        if is_confirmed:
            stated.warn(key, f"it is ignored, as by the {kind} class that saved the model")
        else:
            stated.reject(key, f"a {kind} would ignore it; correct model_type, or remove the key")


def _read_layers(
    config: Settings, count: int, head_size: int, length: int, theta: float
) -> tuple[LayerConfig, ...]:
    # Older Qwen configs state a window even where they do not use one.
    windowed = config.flag("use_sliding_window", True) and config.get("sliding_window") is not None
    window = config.size("sliding_window") if windowed else None
    first_sliding = config.size("max_window_layers", 0, minimum=0) if windowed else count
    implied = [SLIDING if layer >= first_sliding else FULL for layer in range(count)]
    types = config.get("layer_types", implied)
    known = (FULL, SLIDING) if windowed else (FULL,)
    if not isinstance(types, list) or len(types) != count or any(t not in known for t in types):
        config.reject("layer_types", f"it must list {' or '.join(known)} for {count} layers")
        types = implied
    kinds = {
        kind: LayerConfig(
            read_rope(config, kind, head_size, length, theta),
            window if kind == SLIDING else None,
        )
        for kind in dict.fromkeys(types)
    }
    return tuple(kinds[kind] for kind in types)


def _with_experts(
    config: Settings, family: DecoderFamily, layers: tuple[LayerConfig, ...]
) -> tuple[LayerConfig, ...]:
    if family.expert_width is None:
        return layers
    key = "num_local_experts" if config.get("num_experts") is None else "num_experts"
    experts = ExpertsConfig(
        *read_expert_counts(config, key, len(layers)),
        width=config.size(family.expert_width),
        normalised=config.flag("norm_topk_prob"),
        part_names=family.expert_parts,
    )
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense, list) or any(type(index) not in (int, float) for index in dense):
        config.reject("mlp_only_layers", "it must be a list of layer numbers")
        dense = []
    return tuple(
        layer if index in dense or (index + 1) % step else replace(layer, experts=experts)
        for index, layer in enumerate(layers)
    )


def read_expert_counts(config: Settings, key: str, layers: int) -> tuple[int, int]:
    """The experts in a layer, as `key` states them, and how many of them a token uses."""
    count, per_token = config.size(key), config.size("num_experts_per_tok")
    if len(PART_NAMES) * count * layers > MAX_TENSORS:
        config.reject(key, f"in {layers} layers, that is more than {MAX_TENSORS:,} tensors")
    if per_token > count and not config.problems:
        config.reject("num_experts_per_tok", f"there are only {count} experts")
    return count, per_token
