"""What llama.cpp's converter makes of a model of transformers, and tiny models to give it.

conda-forge's llama.cpp has no converter. `make test-gguf` shows that this one is right: llama.cpp
computes the logits of the original models from its files.
"""

import copy
import math

import gguf
import torch

import shardload
from support import randomise, reference_logits

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
    **{name: name for name in ("qwen2", "qwen3", "gemma2", "phi3", "glm4", "granite")},
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "glm4_moe": "glm4moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "granitemoe": "granitemoe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "vocab_size": "vocab_size",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), "expert_used_count"),
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
LENGTH = "original_max_position_embeddings"


def _sizes_of_heads(key, value, rotary, suffix=""):
    names = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {name + suffix: size for name, size in zip(names, (key, value, rotary), strict=True)}


def _rope(config):
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def settings_of(config):
    """The header's keys for a config of transformers, without the architecture's prefix."""
    name, stated, rope = ARCHITECTURES[config.model_type], config.to_dict(), _rope(config)
    settings = {key: stated[ours] for ours, key in _KEYS.items() if stated.get(ours) is not None}
    head = stated.get("head_dim") or config.hidden_size // config.num_attention_heads
    settings |= _sizes_of_heads(head, head, int(head * rope.get("partial_rotary_factor", 1)))
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if local := config.rope_parameters.get("sliding_attention"):
        settings["rope.freq_base_swa"] = float(local["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings[_KEYS[LENGTH]] = rope[LENGTH]
    if rope["rope_type"] == "longrope":
        ratio = math.log(config.max_position_embeddings / stated[LENGTH], stated[LENGTH])
        settings["rope.scaling.attn_factor"] = math.sqrt(1 + ratio)
    if "mrope_section" in rope:
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if name in ("deepseek2", "glm4moe"):
        settings["expert_weights_norm"] = config.norm_topk_prob
        settings["expert_gating_func"] = 1 if config.model_type == "deepseek_v2" else 2
    if name == "deepseek2":
        rank, rotary = config.kv_lora_rank, config.qk_rope_head_dim
        settings |= _sizes_of_heads(rank + rotary, rank, rotary) | {
            "attention.head_count_kv": 1,
            "attention.key_length_mla": config.qk_nope_head_dim + rotary,
            "attention.value_length_mla": config.v_head_dim,
            "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"],
        }
    elif name == "mistral3":
        settings["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        settings["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    elif name == "gpt-oss":
        settings["expert_feed_forward_length"] = config.intermediate_size
    elif name.startswith("qwen35"):
        settings["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        settings["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    elif name == "gemma4":
        layers = [config.per_layer_config[n] for n in range(config.num_hidden_layers)]
        first_wide = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
        settings |= _sizes_of_heads(*[layers[-1].head_dim] * 3)
        settings |= _sizes_of_heads(head, head, head, "_swa") | {
            "attention.sliding_window_pattern": ["sliding" in kind for kind in config.layer_types],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "feed_forward_length": [
                config.intermediate_size * (1 + (n >= first_wide)) for n in range(len(layers))
            ],
        }
    return settings


_OTHER_NAMES = {
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.weight": "ffn_gate_inp.weight",
    "per_expert_scale": "ffn_down_exps.scale",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
}


def _tiled(config, name, value):
    """Value heads go from the order of their key heads to taking those in turn."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    heads = [key * values // keys + turn for turn in range(values // keys) for key in range(keys)]
    dim = int("out_proj" in name)
    first = 2 * keys * config.linear_key_head_dim * ("qkv" in name or "conv" in name)
    rest = torch.arange(first, value.shape[dim]).view(values, -1)[heads].flatten()
    return value.index_select(dim, torch.cat([torch.arange(first), rest]))


def _converted(config, name, value, names):
    kind = ARCHITECTURES[config.model_type]
    layer = f"blk.{name.split('.')[2]}." if ".layers." in name else ""
    if kind == "gpt-oss" and ".experts." in name and value.dim() == 3:
        value = value.mT
    if "experts.gate_up_proj" in name:
        role = "bias" if name.endswith("bias") else "weight"
        if kind == "gemma4":
            return {f"{layer}ffn_gate_up_exps.weight": value}
        gate, up = (value[:, ::2], value[:, 1::2]) if kind == "gpt-oss" else value.chunk(2, 1)
        return {f"{layer}ffn_gate_exps.{role}": gate, f"{layer}ffn_up_exps.{role}": up}
    if "kv_b_proj" in name:
        heads = value.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        return {f"{layer}attn_k_b.weight": keys.mT, f"{layer}attn_v_b.weight": values}
    if "linear_attn" in name and "norm" not in name:
        value = _tiled(config, name, -value.exp() if "A_log" in name else value.squeeze())
    elif name.endswith("norm.weight") and "linear_attn" not in name:
        value = value + (kind in ("gemma2", "gemma3", "qwen35", "qwen35moe"))
    elif kind in ("llama", "granite", "granitemoe", "mistral3"):
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        if count := heads.get(name.split(".")[-2]):
            value = value.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
    other = next((layer + new for old, new in _OTHER_NAMES.items() if name.endswith(old)), None)
    return {other or names.get_name(name, try_suffixes=(".weight", ".bias")): value}


def tensors_of(model):
    """Float32 arrays under GGUF's names. The package's own table gives most of those."""
    config, rope, tensors = model.config, _rope(model.config), {}
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    kind = numbers[ARCHITECTURES[config.model_type]]
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, value in model.state_dict().items():
        if not (name == "lm_head.weight" and config.tie_word_embeddings):
            tensors |= _converted(config, name, value.float(), names)
    if rope["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = torch.where(plain / scaled < 1.00001, 1, plain / scaled)
    elif rope["rope_type"] == "proportional":
        rates = model.model.rotary_emb.full_attention_inv_freq
        tensors["rope_freqs.weight"] = torch.where(rates > 0, 1, 1e30)
    elif rope["rope_type"] == "longrope":
        for each in ("long", "short"):
            tensors[f"rope_factors_{each}.weight"] = torch.tensor(rope[f"{each}_factor"])
    return {name: value.contiguous().numpy() for name, value in tensors.items()}


# Rows are whole blocks of 32, and no size is a default of llama.cpp or of transformers.
_SIZES = {
    "vocab_size": 37,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    "max_position_embeddings": 256,
}
_THETA = {"rope_theta": 300.0}
_YARN = {**_THETA, "rope_type": "yarn", "factor": 4.0, LENGTH: 64}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN_EXPERTS = {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 32}
_ROUTED = {
    **_EXPERTS,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_LATENT = {
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "num_key_value_heads": 6,
    "head_dim": 8,
    "rope_parameters": {**_YARN, "mscale": 0.7, "mscale_all_dim": 0.7},
}
_QWEN35 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {**_THETA, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_GEMMA4 = {"sliding_window": 4, "global_head_dim": 32, "final_logit_softcapping": 5.0}
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
_TWO_TYPES = ["sliding_attention", "full_attention"]
FAMILIES = {
    "gemma2": {
        "sliding_window": 4,
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma3_text": {
        "sliding_window": 4,
        "query_pre_attn_scalar": 16,
        "num_hidden_layers": 6,
        "rope_parameters": {
            "full_attention": {**_THETA, "rope_type": "linear", "factor": 8.0},
            "sliding_attention": {"rope_theta": 50.0, "rope_type": "default"},
        },
    },
    "gemma4_text": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": _TWO_TYPES * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 37,
        "use_double_wide_mlp": True,
    },
    "gemma4_text with experts": {
        **_GEMMA4,
        "layer_types": _TWO_TYPES,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "phi3": {
        LENGTH: 8,
        "rope_parameters": {
            **_THETA,
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [2.0, 3.0] * 3,
        },
    },
    "qwen2_moe": _QWEN_EXPERTS,
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": {**_QWEN35, **_QWEN_EXPERTS},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 4,
        "rope_parameters": _YARN,
    },
    "deepseek_v2": {**_LATENT, **_ROUTED},
    "deepseek_v3": {**_LATENT, **_ROUTED, "n_group": 4, "topk_group": 2},
    "glm4": {"rope_parameters": _THETA},
    "glm4_moe": {**_ROUTED, "use_qk_norm": True, "attention_bias": True},
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, "num_local_experts": 4, "num_experts_per_tok": 2},
    "ministral3": {
        "rope_parameters": {
            **_YARN,
            LENGTH: 8,
            "factor": 32.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        }
    },
}
"""The architectures of the general path. Each name starts with the `model_type`."""


def general_logits(group, source, **options):
    """For `ranks.run`."""
    model = shardload.from_pretrained(source, group=group, device="cpu", dtype="float32", **options)
    return reference_logits(model)


def family_model(family, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = copy.deepcopy(_SIZES | FAMILIES.get(family, {}) | changes)
    config = AutoConfig.for_model(family.split()[0], **settings)
    model = randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if name.endswith(("layer_scalar", "correction_bias", "scale")):
                value.copy_(torch.linspace(0.6, 0.9, value.numel()))
            elif value.dim() > 1:
                value /= 2  # Or the softmax of attention would magnify every rounding.
    return model
