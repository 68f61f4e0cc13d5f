"""Mistral's own format, params.json and consolidated files, as the same model of transformers.

The settings mean what they do in mistral-inference and in vLLM, which Mistral publishes them for.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint, derived, rename
from shardload.loader.core.config import Fields, JsonObject, Settings
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor
from shardload.loader.core.views import regroup
from shardload.loader.formats.families import MISTRAL_PARAMS
from shardload.loader.quant.methods import stated_in
from shardload.loader.storage.sources import read_optional_json

_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
_LATENT = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_BESIDE_SHARED_EXPERTS = {
    "num_experts": "n_routed_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "expert_hidden_dim": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
}
_OF_THE_VISION_ENCODER = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_channels", "image_size", "patch_size"),
)
_LENGTH = "original_max_position_embeddings"
_CURE = "give the config.json of the model's release for transformers, with --config"


def _fields(*honoured: str, **idle: object) -> Fields:
    """`idle` has the settings that are not implemented, each with its value that does nothing."""
    neutral = {key: [value] for key, value in idle.items()}
    return Fields(honoured, neutral=neutral, unknown=f"this setting is not supported; {_CURE}")


_OF_THE_MODEL = _fields(
    *_SIZES,
    *_LATENT,
    *("head_dim", "q_lora_rank", "norm_eps", "rope_theta", "tied_embeddings", "dtype", "moe"),
    *("max_position_embeddings", "max_seq_len", "sliding_window", "_sliding_window", "yarn"),
    *("llama_4_scaling", "vision_encoder", "quantization", "quantization_config"),
    "max_batch_size",
    model_type="transformer",
    activation="silu",
    causal=True,
    model_parallel=1,
)
_PLACEMENT = ("expert_parallel", "expert_model_parallel")  # Of the job that trained it.
_IDLE_ROUTING = {"route_every_n": 1, "renorm_strategy": "WEIGHTS"}
_IDLE_ROUTING |= {"num_expert_groups": 1, "num_expert_groups_per_tok": 1}
_OF_MIXTRAL = _fields(
    "num_experts", "num_experts_per_tok", *_PLACEMENT, routed_scale=1, **_IDLE_ROUTING
)
_OF_SHARED_EXPERTS = _fields(
    *_BESIDE_SHARED_EXPERTS, "first_k_dense_replace", "routed_scale", *_PLACEMENT, **_IDLE_ROUTING
)
_OF_YARN = _fields("factor", _LENGTH, "alpha", "beta", "apply_scale")
_OF_VISION = _fields(
    *_OF_THE_VISION_ENCODER,
    *("rope_theta", "adapter_bias", "mm_projector_id", "spatial_merge_size"),
    *("add_pre_mm_projector_layer_norm", "image_token_id"),
    *("image_break_token_id", "image_end_token_id", "max_image_size"),  # For the processor.
)
_OF_FP8 = _fields(
    *("qformat_weight", "qscheme_weight", "block_size_out", "block_size_in"),
    # The tensors show these, or they are about activations.
    *("use_ue8m0_for_qscales", "quantize_kv_a", "qscheme_act", "qdynamic_act"),
)

_LAYER = r"^(layers\.\d+)\."
_NAMES = [
    (r"\.qscale_weight$", ".weight_scale_inv"),
    (r"\.qscale_act$", ".activation_scale"),
    (r"\.attention\.w([qkvo])\.", r".attention.\1_proj."),
    (r"\.attention\.w(q_a|q_b|kv_b)\.", r".attention.\1_proj."),
    (r"\.attention\.wkv_a_with_mqa\.", ".attention.kv_a_proj_with_mqa."),
    (r"\.attention\.(q|kv)_a_norm\.", r".attention.\1_a_layernorm."),
    (rf"{_LAYER}feed_forward\.(?=experts\.|gate\.)", r"\1.block_sparse_moe."),
    (rf"{_LAYER}(?=(shared_)?experts\.|gate\.)", r"\1.mlp."),
    (rf"{_LAYER}feed_forward\.", r"\1.mlp."),
    (r"(\.(?:mlp|feed_forward)\b.*)\.w1\.", r"\1.gate_proj."),
    (r"(\.(?:mlp|feed_forward)\b.*)\.w2\.", r"\1.down_proj."),
    (r"(\.(?:mlp|feed_forward)\b.*)\.w3\.", r"\1.up_proj."),
    (rf"{_LAYER}attention\.", r"\1.self_attn."),
    (rf"{_LAYER}attention_norm\.", r"\1.input_layernorm."),
    (rf"{_LAYER}ffn_norm\.", r"\1.post_attention_layernorm."),
    (r"^(?=layers\.|norm\.)", "model."),
    (r"^tok_embeddings\.", "model.embed_tokens."),
    (r"^output\.", "lm_head."),
]
"""Each applies to what those before it have made. The results are the names that transformers
saves."""
_NAMES_WITH_VISION = [
    *_NAMES,
    (r"^(?=model\.|lm_head\.)", "language_model."),
    (r"^vision_encoder\.", "vision_tower."),
    (r"^vision_language_adapter\.w_in\.", "multi_modal_projector.linear_1."),
    (r"^vision_language_adapter\.w_out\.", "multi_modal_projector.linear_2."),
    (r"^pre_mm_projector_norm\.", "multi_modal_projector.norm."),
    (r"^(?=patch_merger\.)", "multi_modal_projector."),
]
_ROTATED = re.compile(r"((vision_encoder\.)?.*\.attention\.w[qk])\.\w+")
_WITH_THESE_NAMES = ("mistral", "ministral", "ministral3", "mixtral", "mistral4", "llama")
_WITH_THESE_NAMES_AND_VISION = ("mistral3", "llava")


def as_transformers(checkpoint: Checkpoint) -> Checkpoint:
    """A config.json decides what is built, so that both of a release's formats give one model."""
    stated = read_optional_json(checkpoint.folder, MISTRAL_PARAMS) or {}
    config = checkpoint.config
    if "hidden_dim" not in stated or (  # Meta's file of that name lacks it.
        config and config.get("model_type") not in _WITH_THESE_NAMES + _WITH_THESE_NAMES_AND_VISION
    ):
        return checkpoint
    params = Settings(stated)
    config = config or _read_config(params)
    if not stated_in(config) and (quantization := _read_quantization(params)):
        config = {**config, "quantization_config": quantization}
    vision = params.within(params.section("vision_encoder"))
    text_head = _head_size(params, "dim", "n_heads")
    vision_head = _head_size(vision, "hidden_size", "num_attention_heads") if vision.values else 2
    params.check(f"the {MISTRAL_PARAMS} of {checkpoint.source}")

    tensors, problems = dict(checkpoint.tensors), []
    is_latent = any(map(params.get, _LATENT))  # There transformers rotates neighbours too.
    for name in checkpoint:
        if (found := _ROTATED.fullmatch(name)) and (found[2] or not is_latent):
            head = vision_head if found[2] else text_head
            if (value := _in_halves(checkpoint, name, found[1], head)) is None:
                problems.append(f"{quote(name)} {list(tensors[name].shape)}")
            else:
                tensors[name] = value
    refuse_if(
        problems,
        f"the rows of these tensors of {checkpoint.source} cannot be reordered by head; check "
        f"the head sizes in its {MISTRAL_PARAMS}, or use the model's release for transformers",
    )
    table = [(re.compile(old), new) for old, new in _NAMES_WITH_VISION]
    table = table if vision.values else table[: len(_NAMES)]

    def new_name(name: str) -> str:
        for pattern, replacement in table:
            name = pattern.sub(replacement, name)
        return name

    renamed = rename(derived(checkpoint, tensors), new_name)
    note = Note("renamed", "*", "Mistral's names and rotary pairs are read as transformers'")
    return dataclasses.replace(derived(checkpoint, renamed.tensors, [note]), config=config)


def _head_size(settings: Settings, width: str, heads: str) -> int:
    return settings.size("head_dim", max(settings.size(width) // settings.size(heads), 1))


def _in_halves(checkpoint: Checkpoint, name: str, module: str, head: int) -> LazyTensor | None:
    """Mistral rotates neighbouring rows together, and transformers the two halves of a head.

    Codes and scales are reordered before they are decoded, so that the weight can stay packed.
    """
    value = checkpoint[name]
    codes = checkpoint.get(f"{module}.weight", checkpoint.get(f"{module}.weight_packed"))
    if value.numel() <= 1 or name.endswith(("_shape", "_g_idx", ".pre_quant_scale")):
        return value
    # bitsandbytes stores a whole matrix as one column.
    rows = codes.shape[0] if codes is not None and codes.shape[1:] > (1,) else 0
    if not rows or rows % head or head % 2:
        return None
    if value.shape[0] == rows:
        return regroup(value, 0, (-1, head // 2, 2), (0, 2, 1))
    spans_whole_heads = rows % (value.shape[0] * head) == 0
    return value if spans_whole_heads and not name.endswith("_zero_point") else None


def _read_config(params: Settings) -> JsonObject:
    params.review(_OF_THE_MODEL)
    config: JsonObject = {ours: params.size(theirs) for theirs, ours in _SIZES.items()}
    length = params.size("max_position_embeddings", params.size("max_seq_len", 131072))
    shared = {"tie_word_embeddings": params.flag("tied_embeddings"), "dtype": params.get("dtype")}
    config |= shared | {"max_position_embeddings": length, "bos_token_id": 1, "eos_token_id": 2}
    config |= {"rms_norm_eps": params.number("norm_eps"), "pad_token_id": None}
    config |= _read_windows(params, config["num_hidden_layers"])
    is_latent = any(map(params.get, _LATENT))
    config["rope_parameters"] = _read_rope(params, bool(config["sliding_window"]), is_latent)
    config |= _read_latent(params) if is_latent else _read_plain(params, "layer_types" in config)
    if vision := params.section("vision_encoder"):
        return _read_vision(params.within(vision)) | shared | {"text_config": config}
    return config


def _read_windows(params: Settings, layers: int) -> JsonObject:
    """A list is a pattern that the layers repeat, with null for full attention."""
    key = "_sliding_window" if params.get("_sliding_window") else "sliding_window"
    stated = params.get(key)
    pattern = [
        None if each is None else params.within({key: _as_number(each)}).size(key)
        for each in (stated if isinstance(stated, list) and stated else [stated])
    ]
    sizes = set(pattern) - {None}
    if len(sizes) > 1 or layers % len(pattern) or layers > 1024:
        params.reject(key, f"it must be one size, or a pattern of one size for {layers} layers")
    elif sizes and None in pattern:
        types = ["sliding_attention" if each else "full_attention" for each in pattern]
        return {"sliding_window": sizes.pop(), "layer_types": types * (layers // len(types))}
    return {"sliding_window": pattern[0]}


def _as_number(value: Any) -> Any:
    """Some releases have the window in quotes."""
    return int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value


def _read_rope(params: Settings, has_window: bool, is_latent: bool) -> JsonObject:
    # Only the first releases state no base: Mistral 7B v0.1, with a window, and Mixtral 8x7B.
    theta = params.number("rope_theta", 1e4 if has_window else 1e6)
    rope: JsonObject = {"rope_type": "default", "rope_theta": theta}
    if (yarn := params.within(params.section("yarn"))).values:
        yarn.review(_OF_YARN)
        rope |= {"rope_type": "yarn", "factor": yarn.number("factor"), _LENGTH: yarn.size(_LENGTH)}
        rope |= {"beta_fast": yarn.number("beta", 32), "beta_slow": yarn.number("alpha", 1)}
        if not yarn.flag("apply_scale", True):
            rope["attention_factor"] = 1.0
        elif is_latent:  # The scale is on the whole head, and not only on its rotated part.
            rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    if (scaling := params.within(params.section("llama_4_scaling"))).values:
        scaling.review(_fields("beta", _LENGTH))
        rope["llama_4_scaling_beta"] = scaling.number("beta", positive=False)
        if rope.setdefault(_LENGTH, scaling.size(_LENGTH)) != scaling.size(_LENGTH):
            params.reject("llama_4_scaling", f"its {_LENGTH} must be that of yarn")
    elif is_latent:
        rope = {"llama_4_scaling_beta": 0.0, _LENGTH: 1} | rope
    return rope


def _read_plain(params: Settings, has_pattern: bool) -> JsonObject:
    """transformers has one architecture for each addition to Mistral 7B, and none for two."""
    config: JsonObject = {"head_dim": _head_size(params, "dim", "n_heads")}
    additions = {
        "mixtral": params.get("moe"),
        "ministral": has_pattern,
        "ministral3": params.get("llama_4_scaling"),
    }
    kind, *others = [kind for kind, is_used in additions.items() if is_used] or ["mistral"]
    if others:
        params.problems.append(
            "only one of moe, llama_4_scaling and a pattern of sliding windows is supported"
        )
    if (moe := params.within(params.section("moe"))).values:
        moe.review(_OF_MIXTRAL)
        config["num_local_experts"] = moe.size("num_experts")
        config["num_experts_per_tok"] = moe.size("num_experts_per_tok")
    return config | {"model_type": kind}


def _read_latent(params: Settings) -> JsonObject:
    """Mistral Large 3 and Small 4: DeepSeek's attention, and experts beside shared ones."""
    for key in filter(params.get, ("sliding_window", "_sliding_window")):
        params.reject(key, "latent attention with a window is not supported")
    moe = params.within(params.section("moe"))
    moe.review(_OF_SHARED_EXPERTS)
    return {
        "model_type": "mistral4",
        **{key: params.size(key) for key in _LATENT},
        "q_lora_rank": params.size("q_lora_rank") if params.get("q_lora_rank") else None,
        **{ours: moe.size(theirs) for theirs, ours in _BESIDE_SHARED_EXPERTS.items()},
        "first_k_dense_replace": moe.size("first_k_dense_replace", 0, minimum=0),
        "routed_scaling_factor": moe.number("routed_scale", 1),
    }


def _read_vision(vision: Settings) -> JsonObject:
    vision.review(_OF_VISION)
    encoder: JsonObject = {key: vision.size(key) for key in _OF_THE_VISION_ENCODER}
    encoder |= {"model_type": "pixtral", "hidden_act": "silu"}
    config = {
        "vision_config": encoder | {"rope_theta": vision.number("rope_theta", 1e4)},
        "vision_feature_layer": -1,
        "image_token_index": vision.size("image_token_id", 10, minimum=0),
        "multimodal_projector_bias": vision.flag("adapter_bias", True),
    }
    merges = vision.choice("mm_projector_id", ("", "patch_merge"), "") == "patch_merge"
    if vision.flag(key := "add_pre_mm_projector_layer_norm") != merges:
        vision.reject(key, "that norm is supported only together with patch_merge")
    size = vision.size("spatial_merge_size", 1)
    if merges:
        return config | {"model_type": "mistral3", "spatial_merge_size": size}
    if size != 1:
        vision.reject("spatial_merge_size", "only patch_merge merges patches")
    return config | {"model_type": "llava", "vision_feature_select_strategy": "full"}


def _read_quantization(params: Settings) -> Mapping[str, Any]:
    """Empty for floats. Exporters such as llm-compressor put their usual settings here."""
    stated = params.within(params.section("quantization") or params.section("quantization_config"))
    if not stated.values or stated.get("quant_method"):
        return stated.values
    stated.review(_OF_FP8)
    stated.choice("qformat_weight", ("fp8_e4m3",), "")
    is_static = stated.get("qscheme_act", "TENSOR") == "TENSOR" and not stated.get("qdynamic_act")
    in_blocks = stated.choice("qscheme_weight", ("TENSOR", "BLOCK"), "TENSOR") == "BLOCK"
    block = [stated.size(key) for key in ("block_size_out", "block_size_in") if in_blocks]
    return {
        "quant_method": "fp8",
        "activation_scheme": "static" if is_static else "dynamic",
        "weight_block_size": block or None,
    }
