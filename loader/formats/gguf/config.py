"""The settings in a GGUF header, as the config.json of transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.settings import Settings
from shardload.loader.formats.gguf import rope
from shardload.loader.formats.gguf.header import TensorInfo

EMBEDDING = "token_embd.weight"


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    needs: str | None = None
    """A key that tells it from those after it, where GGUF has one name for several."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Sizes beyond the common ones: the config's name for each key."""
    optional: Mapping[str, str] = field(default_factory=dict)
    """Likewise, for those that a header may leave out."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    interleaves_rotary_pairs: bool = False
    """Whether conversion has put each row of Q and K beside the one that it rotates with."""
    optional_biases: bool = False
    expert_block: str = "mlp"
    expert_parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")


_WINDOW = "attention.sliding_window"
_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
ARCHITECTURES = {
    "llama": (
        Architecture(
            "mixtral",
            "MixtralForCausalLM",
            needs="expert_count",
            settings=_EXPERTS,
            optional={_WINDOW: "sliding_window"},
            interleaves_rotary_pairs=True,
            expert_block="block_sparse_moe",
            expert_parts=("w1", "w3", "w2"),
        ),
        Architecture(
            "mistral",
            "MistralForCausalLM",
            needs=_WINDOW,
            settings={_WINDOW: "sliding_window"},
            interleaves_rotary_pairs=True,
        ),
        Architecture(
            "llama", "LlamaForCausalLM", interleaves_rotary_pairs=True, optional_biases=True
        ),
    ),
    "qwen2": (Architecture("qwen2", "Qwen2ForCausalLM"),),
    "qwen3": (Architecture("qwen3", "Qwen3ForCausalLM", optional_biases=True),),
    "qwen3moe": (
        Architecture(
            "qwen3_moe",
            "Qwen3MoeForCausalLM",
            settings={
                **_EXPERTS,
                "expert_count": "num_experts",
                "expert_feed_forward_length": "moe_intermediate_size",
            },
            fixed={"norm_topk_prob": True},  # Files do not say so, but llama.cpp always does it.
            optional_biases=True,
        ),
    ),
}
"""By `general.architecture`."""

_SIZES = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
}
_KV_HEADS, _HEAD_SIZE = "attention.head_count_kv", "attention.key_length"
_EPSILON, _THETA = "attention.layer_norm_rms_epsilon", "rope.freq_base"
_OF_HEAD_SIZE = ("attention.value_length", "rope.dimension_count")
_UNDERSTOOD = {
    *(_KV_HEADS, _HEAD_SIZE, _EPSILON, _THETA, *_OF_HEAD_SIZE, *rope.SCALING_KEYS),
    *("vocab_size", "pooling_type", "tensor_data_layout", "rope.scaling.finetuned"),
}
# Any other key may change what the model computes. It must be 0, or for these 1.
_NEUTRAL_AT_ONE = ("attention.causal", "rope.scaling.attn_factor", "expert_gating_func")
_BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}


def read_config(
    values: Mapping[str, Any], tensors: Mapping[str, TensorInfo], source: str
) -> tuple[Architecture, JsonObject]:
    name = _architecture_name(values, source)
    prefix = f"{name}."
    header = Settings(
        {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    )
    found = next(each for each in ARCHITECTURES[name] if not each.needs or header.get(each.needs))
    stated = {key: ours for key, ours in found.optional.items() if header.get(key)}
    sizes = {**_SIZES, **found.settings, **stated}
    for key in sorted(header.values.keys() - _UNDERSTOOD - sizes.keys()):
        if header.get(key) != (key in _NEUTRAL_AT_ONE):
            header.reject(key, "this setting is not supported")
    config: JsonObject = {"architectures": [found.class_name], "model_type": found.model_type}
    config |= {ours: header.size(key) for key, ours in sizes.items()}
    heads = config["num_attention_heads"]
    head_size = header.size(_HEAD_SIZE, max(config["hidden_size"] // heads, 2))
    if head_size % 2:
        header.reject(_HEAD_SIZE, f"rotary embeddings need an even head size, not {head_size}")
    for key in _OF_HEAD_SIZE:
        if header.get(key, head_size) != head_size and not header.problems:
            header.reject(key, f"it must be the size of a head, {head_size}")
    if EMBEDDING not in tensors:
        header.problems.append(f"the tensor '{EMBEDDING}' is missing")
    theta = header.number(_THETA, 10000.0)
    config |= {
        "vocab_size": tensors[EMBEDDING].shape[0] if EMBEDDING in tensors else 0,
        "num_key_value_heads": header.size(_KV_HEADS, heads),
        "head_dim": head_size,
        "hidden_act": "silu",
        "rms_norm_eps": header.number(_EPSILON),
        "rope_theta": theta,
        "rope_scaling": rope.read_scaling(
            header, tensors.get(rope.TABLE), head_size, theta, config["max_position_embeddings"]
        ),
        "tie_word_embeddings": "output.weight" not in tensors,
        **found.fixed,
    }
    if found.optional_biases:
        config |= {key: True for key, tensor in _BIASES.items() if tensor in tensors}
    header.check(f"the {name} settings in the header of {source}")
    return found, config


def _architecture_name(values: Mapping[str, Any], source: str) -> str:
    if (kind := values.get("general.type", "model")) != "model":
        raise CheckpointError(
            f"{source} is a GGUF file of the type {quote(kind)}, and only models are read from "
            "GGUF; give the model's file, and any adapter as safetensors"
        )
    name = values.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise CheckpointError(
            f"{source} has the GGUF architecture {quote(name)}; supported are "
            f"{', '.join(ARCHITECTURES)}. Use the safetensors release of this model"
        )
    return name
