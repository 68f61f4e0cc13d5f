"""The settings in a GGUF header, as the config.json of transformers."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardload.loader.core.config import JsonObject, Settings
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.formats.gguf.header import TensorInfo

ROPE_TABLE = "rope_freqs.weight"
"""A divisor for each frequency. It is all that a file keeps of Llama 3's scaling."""

_TYPE, _FACTOR, _OLD_FACTOR = "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"
_LENGTH = "rope.scaling.original_context_length"
_BETAS = {f"rope.scaling.yarn_{name}": name for name in ("beta_fast", "beta_slow")}
SCALING_KEYS = (_TYPE, _FACTOR, _OLD_FACTOR, _LENGTH, *_BETAS)

_LLAMA3_RAMP = (8192, 1.0, 4.0)
_TOLERANCE = 1e-4

_Ramp = tuple[int, float, float]
"""The original length, and the turns within it between which scaling fades out."""


def read_scaling(
    header: Settings, table: TensorInfo | None, head_size: int, theta: float, length: int
) -> JsonObject | None:
    stated = _stated_scaling(header, length)
    if table is None or header.problems:
        return stated
    if table.type != "F32" or table.shape != (head_size // 2,):
        header.problems.append(
            f"'{ROPE_TABLE}' is {table.type} {list(table.shape)}; it must be F32 [{head_size // 2}]"
        )
        return None
    data = table.stored.file.read(table.stored.offset, table.stored.nbytes)
    divisors = [divisor for (divisor,) in struct.iter_unpack("<f", data)]
    if set(divisors) == {1}:
        return stated
    if stated or (scaling := _llama3_scaling(divisors, theta)) is None:
        header.problems.append(
            f"'{ROPE_TABLE}' scales the rotary frequencies; only the way of Llama 3 is supported"
        )
        return None
    return scaling


def _stated_scaling(header: Settings, length: int) -> JsonObject | None:
    kind = header.choice(_TYPE, ("none", "linear", "yarn"), "linear")
    key = _FACTOR if _FACTOR in header.values else _OLD_FACTOR
    if kind == "none" or header.get(key, 0) in (0, 1):  # llama.cpp reads 0 as "not scaled".
        return None
    scaling = {"rope_type": kind, "factor": header.number(key)}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = header.size(_LENGTH, length)
        scaling |= {name: header.number(key) for key, name in _BETAS.items() if header.get(key)}
    return scaling


def _llama3_scaling(divisors: Sequence[float], theta: float) -> JsonObject | None:
    """The settings that give this table, if there are any."""
    factor = divisors[-1]
    if theta <= 1 or factor <= 1 or not all(1 <= divisor < math.inf for divisor in divisors):
        return None
    rates = [theta ** (-pair / len(divisors)) / math.tau for pair in range(len(divisors))]
    # The share of each frequency that is left unscaled. Along the ramp it is linear in the rate.
    kept = [(factor / divisor - 1) / (factor - 1) for divisor in divisors]
    points = zip(rates, kept, strict=True)
    ramp = [(rate, share) for rate, share in points if _TOLERANCE < share < 1 - _TOLERANCE]
    for length, low, high in (_LLAMA3_RAMP, *_ramps_through(ramp)):
        shares = (min(max((length * rate - low) / (high - low), 0), 1) for rate in rates)
        rebuilt = (factor / (1 + share * (factor - 1)) for share in shares)
        pairs = zip(rebuilt, divisors, strict=True)
        if all(math.isclose(ours, theirs, rel_tol=_TOLERANCE) for ours, theirs in pairs):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": length,
            }
    return None


def _ramps_through(points: Sequence[tuple[float, float]]) -> list[_Ramp]:
    """A table fixes only the ratios of the three, so the length is chosen to make `low` about 1."""
    if len(points) < 2:
        return []
    (fast, most), (slow, least) = points[0], points[-1]
    if most <= least:
        return []
    width = (fast - slow) / (most - least)
    start = slow - least * width
    if not 2**-30 < start < 1:
        return []
    length = round(1 / start)
    low, high = round(length * start, 5), round(length * (start + width), 5)
    return [(length, low, high)] if low < high else []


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
    *(_KV_HEADS, _HEAD_SIZE, _EPSILON, _THETA, *_OF_HEAD_SIZE, *SCALING_KEYS),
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
        "rope_scaling": read_scaling(
            header, tensors.get(ROPE_TABLE), head_size, theta, config["max_position_embeddings"]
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
