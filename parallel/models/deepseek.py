"""DeepSeek-V2, whose configs have settings that transformers would silently ignore."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import DeepseekV2Config, DeepseekV2ForCausalLM

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings
from shardload.loader.core.report import Note
from shardload.parallel.models import BuildOptions, general, swap
from shardload.parallel.models.config_fields import review_config, review_model_code
from shardload.parallel.models.decoder_config import FULL, read_expert_counts
from shardload.parallel.models.rope import read_rope

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "max_position_embeddings", "n_shared_experts"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
)
_MAX_ROTARY_SIZE = 65536  # Its frequencies take real memory before any shape is checked.


def build(checkpoint: Checkpoint, options: BuildOptions) -> nn.Module:
    config, notes = _read_config(checkpoint.config or {}, checkpoint.source)
    return general.build_configured(DeepseekV2ForCausalLM, config, notes, checkpoint, options)


def _read_config(stated: Mapping[str, Any], source: str) -> tuple[DeepseekV2Config, list[Note]]:
    settings = Settings({**DeepseekV2Config().to_dict(), "rope_parameters": None, **stated})
    checked: dict[str, Any] = {key: settings.size(key) for key in _SIZES}
    for key in ("rms_norm_eps", "routed_scaling_factor"):
        checked[key] = settings.number(key)
    if settings.get("q_lora_rank") is not None:
        checked["q_lora_rank"] = settings.size("q_lora_rank")
    checked["first_k_dense_replace"] = settings.size("first_k_dense_replace", 0, minimum=0)
    checked |= _read_routing(settings, checked["num_hidden_layers"])
    settings.choice("hidden_act", ("silu", "swish"), "silu")

    heads, rotary = checked["num_attention_heads"], checked["qk_rope_head_dim"]
    if stated.get("num_key_value_heads") not in (None, heads):
        settings.reject("num_key_value_heads", "latent attention gives each head its own keys")
    checked["num_key_value_heads"] = heads
    if rotary % 2 or rotary > _MAX_ROTARY_SIZE:
        settings.reject("qk_rope_head_dim", f"it must be even, and at most {_MAX_ROTARY_SIZE}")
    # Only for its checks: transformers ignores the rope settings that it does not know.
    read_rope(settings, FULL, rotary, checked["max_position_embeddings"], 10000.0)
    review_config(settings)
    review_model_code(settings, stated.get("architectures"), "deepseek_v2")
    notes = settings.check(f"the config of {source}")
    config: DeepseekV2Config = swap.transformers_config(
        DeepseekV2Config, {**stated, **checked}, source
    )
    return config, notes


def _read_routing(settings: Settings, layers: int) -> dict[str, Any]:
    # DeepSeek's own model code acts on these three, and transformers' ignores them.
    settings.choice("scoring_func", ("softmax",), "softmax")
    if settings.flag("norm_topk_prob"):
        settings.reject("norm_topk_prob", "transformers' DeepSeek-V2 would ignore it")
    if settings.size("moe_layer_freq", 1) != 1:
        settings.reject("moe_layer_freq", "every layer after the dense ones must have experts")

    count, per_token = read_expert_counts(settings, "n_routed_experts", layers)
    method = settings.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy")
    routing = {"n_routed_experts": count, "num_experts_per_tok": per_token, "topk_method": method}
    if method == "greedy":
        return routing
    groups, used = settings.size("n_group"), settings.size("topk_group")
    if count % groups and not settings.problems:
        settings.reject("n_group", f"it must divide the {count} experts")
    if used > groups and not settings.problems:
        settings.reject("topk_group", f"there are only {groups} groups")
    return routing | {"n_group": groups, "topk_group": used}
