"""The settings in a GGUF header, as the config.json of transformers.

Each function here adds one group of settings to a config. What a file states is honoured or
refused. Where it states nothing, the value is the one that llama.cpp assumes.
"""

from collections.abc import Sequence

from gguf import ExpertGatingFuncType as Gating

from shardload.loader.core.config import JsonObject
from shardload.loader.formats.gguf import rope
from shardload.loader.formats.gguf.settings import MAX_LAYERS, HeaderSettings

_EMBEDDING = "token_embd.weight"
_WIDTH, _EXPERT_WIDTH = "feed_forward_length", "expert_feed_forward_length"
_KV_HEADS = "attention.head_count_kv"
_KEY_SIZE, _VALUE_SIZE = "attention.key_length", "attention.value_length"
WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SECTIONS, TEMPERATURE = "rope.dimension_sections", "attention.temperature_scale"
_LOCAL_THETA = "rope.freq_base_swa"
_GATING, _GROUPS = "expert_gating_func", "expert_group_count"
_FULL, _SLIDING = "full_attention", "sliding_attention"

# llama.cpp acts on these in every architecture. They are refused, unless a function has read them.
_NEUTRAL: dict[str, list[object]] = {
    "attention.causal": [True],
    _GROUPS: [0, 1],
    "rope.section_order": ["tyxz"],
}
_HARMLESS = {
    *("vocab_size", "pooling_type", "tensor_data_layout", "rope.scaling.finetuned"),
    *("attention.layer_norm_epsilon", "expert_group_used_count", "full_attention_interval"),
}


def common(header: HeaderSettings, config: JsonObject) -> None:
    if _EMBEDDING not in header.tensors:
        header.problems.append(f"the tensor '{_EMBEDDING}' is missing")
    config |= {
        "vocab_size": header.tensors[_EMBEDDING].shape[0] if _EMBEDDING in header.tensors else 0,
        "num_hidden_layers": _layers(header),
        "hidden_size": header.size("embedding_length"),
        "max_position_embeddings": header.size("context_length"),
        "num_attention_heads": header.size("attention.head_count"),
        "rms_norm_eps": header.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        # A config class has defaults for these, which may lie outside this vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _layers(header: HeaderSettings) -> int:
    """Those for multi-token prediction come last, and count as blocks."""
    blocks = header.size("block_count")
    if blocks > MAX_LAYERS:
        header.reject("block_count", f"at most {MAX_LAYERS} layers are built")
        return 1
    layers = max(blocks - header.size("nextn_predict_layers", 0, minimum=0), 1)
    prefixes = tuple(f"blk.{layer}." for layer in range(layers, blocks))
    extra = [name for name in header.tensors if name.startswith(prefixes)]
    if extra and not any(".nextn." in name for name in extra):
        return blocks  # The converter has dropped them, and has kept the setting.
    header.skipped |= dict.fromkeys(extra, "a layer for multi-token prediction")
    return layers


def review_the_rest(header: HeaderSettings) -> None:
    for key in sorted(header.values.keys() - header.read - _HARMLESS):
        if key in _NEUTRAL:
            if header.get(key) not in _NEUTRAL[key]:
                header.reject(key, "this setting is not supported")
        elif header.get(key):
            header.warn(key, f"it is ignored, as llama.cpp ignores it for {header.name}")


def dense(header: HeaderSettings, config: JsonObject) -> None:
    config["intermediate_size"] = header.size(_WIDTH)


def attention(header: HeaderSettings, config: JsonObject, partial: bool = False) -> None:
    """`partial` says whether the model can rotate only a part of each head."""
    heads = config["num_attention_heads"]
    size = header.size(_KEY_SIZE, max(config["hidden_size"] // heads, 2))
    config |= {"num_key_value_heads": header.size(_KV_HEADS, heads), "head_dim": size}
    for key in (_VALUE_SIZE, *[rope.ROTARY_SIZE] * (not partial)):
        header.require(key, size, f"it must be the size of a head, {size}")
    rotary = header.size(rope.ROTARY_SIZE, size)
    if rotary > size and not header.problems:
        header.reject(rope.ROTARY_SIZE, f"a head has only {size} values")
    if partial:
        config["partial_rotary_factor"] = rope.share_of(rotary, size)
    _rotation(header, config, rotary)


def _rotation(header: HeaderSettings, config: JsonObject, size: int) -> None:
    if size % 2:
        header.problems.append(f"rotary embeddings need an even size, not {size}")
    theta, length = header.number(rope.THETA, 10000.0), config["max_position_embeddings"]
    config |= {"rope_theta": theta, "rope_scaling": rope.read_scaling(header, size, theta, length)}


def _rope_parameters(config: JsonObject) -> JsonObject:
    """Takes the older keys out of the config, for a class that would put its defaults first."""
    scaling = config.pop("rope_scaling") or {"rope_type": "default"}
    keys = sorted(config.keys() & {"rope_theta", "partial_rotary_factor"})
    return {**scaling, **{key: config.pop(key) for key in keys}}


def window(header: HeaderSettings, config: JsonObject) -> None:
    config["sliding_window"] = header.size(WINDOW, 0, minimum=0) or None


def _layer_types(
    header: HeaderSettings, config: JsonObject, key: str, period: int | None, other: str = _SLIDING
) -> None:
    """`key` marks the layers of the `other` type, or says that every so many is a full one."""
    layers = config["num_hidden_layers"]
    marks: Sequence[int]
    if period is None or header.array(key) is not None:
        marks = header.by_layer(key, layers)
    else:
        period = header.size(key, period, minimum=0)
        marks = [not period or (layer + 1) % period for layer in range(layers)]
    config["layer_types"] = [other if mark else _FULL for mark in marks]


def _sliding_heads(header: HeaderSettings, size: int) -> None:
    for key in (_KEY_SIZE, _VALUE_SIZE, rope.ROTARY_SIZE):
        header.require(f"{key}_swa", size, f"it must be the size of a head, {size}")


def alternating(header: HeaderSettings, config: JsonObject, default: int | None = None) -> None:
    """Every other layer has a window, and all rotate alike."""
    config["sliding_window"] = header.size(WINDOW, default)
    _layer_types(header, config, _PATTERN, 2)
    _sliding_heads(header, config["head_dim"])
    header.require(_LOCAL_THETA, config["rope_theta"], f"it must equal {rope.THETA}")
    config["rope_parameters"] = _rope_parameters(config)


def experts(header: HeaderSettings, config: JsonObject, count: str = "num_local_experts") -> None:
    config[count] = header.size("expert_count")
    config["num_experts_per_tok"] = header.size("expert_used_count")
    header.require(_GATING, header.get(_GATING) and Gating.SOFTMAX, "only softmax is supported")


def qwen_experts(header: HeaderSettings, config: JsonObject, shared: bool = False) -> None:
    """Older files state only the width of the shared expert, as that of the MLP."""
    experts(header, config, "num_experts")
    width = header.size(_WIDTH, 0, minimum=0)
    usual = width // config["num_experts_per_tok"] or None
    config["moe_intermediate_size"] = header.size(_EXPERT_WIDTH, usual)
    if shared:
        key = "expert_shared_feed_forward_length"
        config["shared_expert_intermediate_size"] = header.size(key, width or None)


def has_sigmoid_gates(header: HeaderSettings) -> bool:
    # The first files of GLM-4.7-Flash do not say, and llama.cpp knows them by these sizes.
    rows = header.tensors[_EMBEDDING].shape[0] if _EMBEDDING in header.tensors else 0
    is_glm = header.name == "glm4moe" or (header.get("block_count") in (47, 48) and rows == 154880)
    return bool((header.get(_GATING) or (Gating.SIGMOID if is_glm else None)) == Gating.SIGMOID)


def routed_experts(header: HeaderSettings, config: JsonObject) -> None:
    """As DeepSeek has them: after some dense layers, in groups, and beside shared ones."""
    groups = header.size(_GROUPS, 1, minimum=0) or 1
    scale = "expert_weights_scale"
    config |= {
        "n_routed_experts": header.size("expert_count"),
        "num_experts_per_tok": header.size("expert_used_count"),
        "moe_intermediate_size": header.size(_EXPERT_WIDTH),
        "n_shared_experts": header.size("expert_shared_count"),
        "first_k_dense_replace": header.size("leading_dense_block_count", 0, minimum=0),
        "routed_scaling_factor": header.number(scale) if header.get(scale) else 1.0,
        "norm_topk_prob": header.flag("expert_weights_norm"),
        "n_group": groups,
        "topk_group": header.size("expert_group_used_count") if groups > 1 else 1,
    }
    if has_sigmoid_gates(header):
        config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
        config["num_nextn_predict_layers"] = 0
        return
    if header.name == "glm4moe" or header.get(_GATING, 0) not in (0, Gating.SOFTMAX):
        header.reject(_GATING, "this way to choose experts is not supported")
    config["topk_method"] = "group_limited_greedy" if groups > 1 else "greedy"


def latent_attention(header: HeaderSettings, config: JsonObject) -> None:
    """Newer files describe it as one large KV head, and have the real sizes under other keys."""
    suffix = "_mla" if header.get(f"{_KEY_SIZE}_mla") else ""
    header.read |= {_KV_HEADS, _KEY_SIZE, _VALUE_SIZE}
    rotary = header.size(rope.ROTARY_SIZE)
    config |= {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": header.size("attention.q_lora_rank", 0, minimum=0) or None,
        "kv_lora_rank": header.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": header.size(_KEY_SIZE + suffix, minimum=rotary + 1) - rotary,
        "v_head_dim": header.size(_VALUE_SIZE + suffix),
    }
    header.require(TEMPERATURE, 0, "this setting is not supported with latent attention")
    _rotation(header, config, rotary)
    if (scaling := config["rope_scaling"]) and scaling["rope_type"] == "yarn":
        scale = round(10 * header.number(rope.LOG_MULTIPLIER), 6)
        scaling |= {"mscale": scale, "mscale_all_dim": scale}


def _gemma(config: JsonObject, layers_of_27b: int) -> None:
    """A file does not state the scale of attention, which differs in the largest model."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    per_head = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = per_head if is_27b else config["head_dim"]


def _cap(header: HeaderSettings, config: JsonObject, key: str, default: float = 0) -> None:
    config[key] = header.number(key, default) if header.get(key, default) else None


def gemma2(header: HeaderSettings, config: JsonObject) -> None:
    _gemma(config, 46)
    alternating(header, config, 4096)
    _cap(header, config, "attn_logit_softcapping", 50)
    _cap(header, config, "final_logit_softcapping", 30)


def _two_rotations(header: HeaderSettings, config: JsonObject) -> None:
    local = {"rope_type": "default", "rope_theta": header.number(_LOCAL_THETA, 10000.0)}
    config["rope_parameters"] = {_FULL: _rope_parameters(config), _SLIDING: local}
    _cap(header, config, "final_logit_softcapping")


def gemma3(header: HeaderSettings, config: JsonObject) -> None:
    _gemma(config, 62)
    _two_rotations(header, config)
    _sliding_heads(header, config["head_dim"])
    if header.get(WINDOW):
        window(header, config)
        _layer_types(header, config, _PATTERN, 6)
    else:
        config["layer_types"] = [_FULL] * config["num_hidden_layers"]


def gemma4(header: HeaderSettings, config: JsonObject) -> None:
    """Its layers differ in their heads and widths, and the last ones may reuse keys and values."""
    layers = config["num_hidden_layers"]
    _layer_types(header, config, _PATTERN, None)
    types = config["layer_types"]
    if types[-1] != _FULL:
        header.reject(_PATTERN, "the last layer must have full attention")
        return
    full, local = header.size(_KEY_SIZE), header.size(f"{_KEY_SIZE}_swa")
    for key in (_VALUE_SIZE, rope.ROTARY_SIZE):
        header.require(key, full, f"it must be the size of a head, {full}")
    _sliding_heads(header, local)
    _rotation(header, config, full)
    _two_rotations(header, config)

    kv_heads = header.by_layer(_KV_HEADS, layers, config["num_attention_heads"])
    widths = header.by_layer(_WIDTH, layers)
    heads_of = dict(zip(types, kv_heads, strict=True))
    header.layer_sizes |= {
        "head_dim": [full if kind == _FULL else local for kind in types],
        "num_key_value_heads": kv_heads,
        "intermediate_size": widths,
    }
    config |= {
        "sliding_window": header.size(WINDOW),
        "head_dim": local,
        "global_head_dim": full,
        "num_key_value_heads": heads_of.get(_SLIDING, heads_of[_FULL]),
        "num_global_key_value_heads": heads_of[_FULL],
        "attention_k_eq_v": not any(
            f"blk.{types.index(_FULL)}.{name}.weight" in header.tensors
            for name in ("attn_v", "attn_qkv")
        ),
        "num_kv_shared_layers": header.size("attention.shared_kv_layers", 0, minimum=0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": header.size("embedding_length_per_layer_input", minimum=0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    if header.get("expert_count"):
        experts(header, config, "num_experts")
        config["top_k_experts"] = config.pop("num_experts_per_tok")
        config |= {"enable_moe_block": True, "moe_intermediate_size": header.size(_EXPERT_WIDTH)}


def phi3(header: HeaderSettings, config: JsonObject) -> None:
    length = config["max_position_embeddings"]
    config["original_max_position_embeddings"] = header.size(rope.LENGTH, length)
    # Its config class would read "yarn" as LongRoPE.
    if (scaling := config["rope_scaling"]) and scaling["rope_type"] != "longrope":
        header.problems.append("Phi-3's rotary frequencies can be scaled only by LongRoPE")
    config["rope_parameters"] = _rope_parameters(config)


def qwen35(header: HeaderSettings, config: JsonObject) -> None:
    """Most of its layers have linear attention, which GGUF describes as a state-space model."""
    listed = "attention.recurrent_layers"
    key = listed if header.array(listed) else "full_attention_interval"
    _layer_types(header, config, key, 4, "linear_attention")
    keys, values = header.size("ssm.group_count"), header.size("ssm.time_step_rank")
    if values % keys:
        header.reject("ssm.time_step_rank", f"it must be a multiple of the {keys} key heads")
    config |= {
        "linear_conv_kernel_dim": header.size("ssm.conv_kernel"),
        "linear_key_head_dim": header.size("ssm.state_size"),
        "linear_value_head_dim": header.size("ssm.inner_size", minimum=values) // values,
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
    }
    sections = {"mrope_section": header.by_layer(SECTIONS, 3), "mrope_interleaved": True}
    config["rope_parameters"] = _rope_parameters(config) | sections


def has_sections(header: HeaderSettings) -> bool:
    return all((header.array(SECTIONS) or [0])[:2])


def text_positions(header: HeaderSettings, config: JsonObject) -> None:
    """The sections are for the axes of images. In text, all have the token's position."""
    header.read.add(SECTIONS)


def gpt_oss(header: HeaderSettings, config: JsonObject) -> None:
    header.read.add(_WIDTH)
    config["intermediate_size"] = header.size(_EXPERT_WIDTH)


def granite(header: HeaderSettings, config: JsonObject) -> None:
    usual = {"attention": config["head_dim"] ** -0.5, "embedding": 1.0, "residual": 1.0}
    for name, default in usual.items():
        key = "attention.scale" if name == "attention" else f"{name}_scale"
        config[f"{name}_multiplier"] = header.number(key) if header.get(key) else default
    config["logits_scaling"] = header.number("logit_scale")
    # For Granite, llama.cpp reads this key as whether there are rotary embeddings.
    header.require("rope.scaling.finetuned", True, "Granite without rotation is not supported")
    # The dense models of Granite 4 state those of their hybrid class too.
    header.read |= {key for key in header.values if key.startswith(("ssm.", "expert_shared_"))}


def mistral3(header: HeaderSettings, config: JsonObject) -> None:
    scaling = config["rope_scaling"]
    if header.get(rope.LOG_MULTIPLIER) and scaling and scaling["rope_type"] == "yarn":
        scaling |= {"mscale": 1.0, "mscale_all_dim": header.number(rope.LOG_MULTIPLIER)}


def ministral3(header: HeaderSettings, config: JsonObject) -> None:
    length = header.size(rope.LENGTH, config["max_position_embeddings"])
    config["rope_parameters"] = _rope_parameters(config) | {
        "llama_4_scaling_beta": header.number(TEMPERATURE),
        "original_max_position_embeddings": length,
    }
