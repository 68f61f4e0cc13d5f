"""A tiny random model of any architecture of transformers, made by shrinking its default config."""

import copy
import inspect
import itertools
import re

import torch
import transformers
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from shrinking_hints import hints

CLASS_NAMES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
PROMPT = [5, 131, 17, 96, 44, 171, 9, 63, 150]
NEW_TOKENS = 4
VOCABULARY, HIDDEN, HEADS, HEAD, LAYERS = 256, 64, 4, 16, 2
MAX_VALUES = 30_000_000

# The first pattern that matches a whole key decides. Three ranks divide none of these sizes.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(.*_)?(key_value|kv)_heads|num_query_groups": 2,
    r"(mamba_)?(n|num)_groups|n_group": 2,
    r"topk_group": 1,
    r"mamba_(n|num)_heads": 8,
    r"(.*_)?(n|num|attention)_heads?|num_.*heads": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r"(.*_)?head_(dim|size)|mamba_(d_head|headdim)|d_kv|d_head|kv_channels|dim_head": HEAD,
    r"(.*_)?lora_rank": 32,
    r"(num_)?experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k": 2,
    r"(n|(moe_)?num)_shared_experts?": 1,
    r"zero_expert_num": 2,
    r"(.*_)?(n|num)_(\w+_)?experts": 8,
    r".*(moe|expert).*_(size|dim)": 40,
    r"(.*_)?(intermediate|ffn?|ffn_hidden|mlp|inner)_(size|dim)(_mlp)?": 80,
    r"d_ff|dff|d_inner|n_inner": 80,
    r"hidden_size_per_layer_input|laurel_rank|(.*_)?state_size|mamba_d_state|time_step_rank": 8,
    r"(.*_)?(hidden|embed|embedding|emb|output|projection|proj|input)_(size|dim)": HIDDEN,
    r"d_model|n_embd|dim|d_embed|lru_width|width": HIDDEN,
    r"vision_output_dim": HIDDEN,
    r"mamba_d_ssm": 2 * HIDDEN,
    r"(mamba_)?chunk_size": 8,
    r"sliding_window(_size)?|attention_(chunk|window)_size": 6,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
}
_LAYER_COUNT = r"(.*_)?(n|num)_(hidden_|decoder_|encoder_|global_)?(layers?|blocks)"
_LAYER_COUNT += r"|depth|(en|de)coder_layers|layers"
_TOKEN = r".*token_(id|index)"


class CannotShrink(Exception):
    """transformers itself cannot build, run or save the tiny model."""


def shrunk_config(model_type):
    config_class = CONFIG_MAPPING[model_type]
    values = _shrunk(config_class(), {})
    if "is_decoder" in values:
        values["is_decoder"] = True
    return config_class(**_merged(values, hints(model_type)))


def _merged(values, changes):
    for key, value in changes.items():
        nested = key.endswith(("_config", "_parameters")) and isinstance(values.get(key), dict)
        values[key] = _merged(values[key], value) if nested and value else copy.deepcopy(value)
    return values


def _shrunk(config, tokens):
    values = config.to_dict()
    values.pop("per_layer_config", None)
    counts = [v for k, v in values.items() if type(v) is int and re.fullmatch(_LAYER_COUNT, k)]
    layers = values.get("num_hidden_layers", max(counts, default=0))
    kept = _layers_to_keep(values, layers)
    for key, value in list(values.items()):
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(inner := vars(config).get(key), PreTrainedConfig):
            values[key] = _shrunk(inner, tokens)
        elif re.fullmatch(_TOKEN, key):
            values[key] = _small_token(value, tokens)
        elif type(value) is int and re.fullmatch(_LAYER_COUNT, key):
            values[key] = min(value, len(kept))
        elif type(value) is int and size and value > 0:
            values[key] = min(value, size)
        elif isinstance(value, list) and len(value) == layers > 2:
            values[key] = [min(value[i], size) if size else value[i] for i in kept]
        elif isinstance(value, list) and size and all(type(item) is int for item in value):
            values[key] = [min(item, size) for item in value]
    for key, size in {"head_dim": HEAD, "num_key_value_heads": 2}.items():
        if values.get(key, size) is None:
            values[key] = size
    if values.get("kv_lora_rank"):  # Latent attention has keys for each head.
        values["num_key_value_heads"] = HEADS
        rotary = values["qk_rope_head_dim"]
        if vars(config).get("head_dim") == config.qk_rope_head_dim:
            values["head_dim"] = rotary
        if "qk_head_dim" in values:
            values["qk_head_dim"] = rotary + values["qk_nope_head_dim"]
    if type(values.get("image_size")) is int and type(values.get("patch_size")) is int:
        values["image_size"] = min(values["image_size"], 4 * values["patch_size"])
    rope = values.get("rope_parameters") or {}
    if "mrope_section" in {*rope, *(config.ignore_keys_at_rope_validation or ())}:
        pairs = (
            int(values.get("qk_rope_head_dim") or HEAD * rope.get("partial_rotary_factor", 1)) // 2
        )
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return values


def _layers_to_keep(values, count):
    """One layer of each kind, so that a hybrid stays one."""
    lists = [v for v in values.values() if isinstance(v, list) and len(v) == count > 2]
    lists = [
        v
        for v in lists
        if all(isinstance(item, str | bool) for item in v) or set(map(str, v)) <= {"0", "1"}
    ]
    kept = {column.index(kind) for column in lists for kind in set(column)}
    spare = (layer for layer in range(count) if layer not in kept)
    return sorted({*kept, *itertools.islice(spare, max(LAYERS - len(kept), 0))})


def _small_token(value, tokens):
    if isinstance(value, list):
        return [_small_token(item, tokens) for item in value]
    if type(value) is not int or value < 4:
        return value
    return tokens.setdefault(value, 200 + len(tokens))


def shrunk_model(model_type, task="causal", seed=0):
    """Every weight is random, so that a norm, a bias or a sink in the wrong place would show."""
    model_class = getattr(transformers, CLASS_NAMES[task][model_type])
    config = shrunk_config(model_type)
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    eager = {"experts_implementation": "eager"}  # The plain loop, which takes any width.
    with torch.device("meta"):
        values = model_class._from_config(copy.deepcopy(config), **eager).num_parameters()
    if values > MAX_VALUES:
        raise CannotShrink(f"it still has {values:,} parameters")
    torch.manual_seed(seed)
    model = model_class._from_config(config, dtype=torch.float32, **eager).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                spread = weight.shape[-1] ** -0.5 if weight.dim() in (2, 3) else 0.1
                weight.nan_to_num_(0, 0, 0).clamp_(-10, 10)
                weight.add_(torch.randn_like(weight), alpha=min(spread, 0.15))
        for name, buffer in model.state_dict().items():
            if name.endswith("_bias"):
                buffer.add_(torch.randn_like(buffer), alpha=0.1)
    return model


def greedy_tokens(model):
    """What transformers generates, with no settings but the framing tokens."""
    framing = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
    own = model.generation_config
    model.generation_config = GenerationConfig(**{key: getattr(own, key) for key in framing})
    try:
        ids = torch.tensor([PROMPT])
        mask = {"attention_mask": torch.ones_like(ids)} if _takes(model, "attention_mask") else {}
        tokens = model.generate(input_ids=ids, **mask, max_new_tokens=NEW_TOKENS, do_sample=False)
    finally:
        model.generation_config = own
    return tokens[0, -NEW_TOKENS:].tolist()


def image_inputs(model):
    """A prompt with a random image, in the first of the usual layouts that the model takes."""
    vision = getattr(model.config, "vision_config", None)
    token = getattr(model.config, "image_token_id", None)
    if vision is None or token is None or not hasattr(model, "get_image_features"):
        return None
    for image in _image_layouts(model, vision):
        try:
            output = model.get_image_features(**image, **_feature_settings(model))
            features = (
                output.last_hidden_state if output.pooler_output is None else output.pooler_output
            )
            features = features if torch.is_tensor(features) else torch.cat(list(features))
            count = features.numel() // features.shape[-1]
            ids = torch.tensor([[*PROMPT[:2], *[token] * count, *PROMPT[2:]]])
            inputs = {"input_ids": ids, **image}
            if _takes(model, "mm_token_type_ids"):
                inputs["mm_token_type_ids"] = (ids == token).int()
            model(**inputs, use_cache=False)
        except Exception:
            continue
        return inputs
    return None


def _feature_settings(model):
    key = "vision_feature_select_strategy"
    needed = key in inspect.signature(model.get_image_features).parameters
    return {key: getattr(model.config, key, "default")} if needed else {}


def _image_layouts(model, vision):
    patch, side = getattr(vision, "patch_size", None), getattr(vision, "image_size", None)
    if _takes(model, "image_grid_thw") and type(patch) is int:
        grid = torch.tensor([[1, 4, 4]])
        for frames in (2, 1):
            yield {"pixel_values": torch.randn(16, 3 * frames * patch**2), "image_grid_thw": grid}
        yield {"pixel_values": torch.randn(16, 3, patch, patch), "image_grid_thw": grid}
    elif _takes(model, "image_position_ids") and type(patch) is int:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6))
        yield {"pixel_values": torch.rand(1, 36, 3 * patch**2), "image_position_ids": places[None]}
    elif side:
        sides = [side, side] if type(side) is int else list(side)
        sizes = {"image_sizes": torch.tensor([sides])} if _takes(model, "image_sizes") else {}
        yield {"pixel_values": torch.randn(1, 3, *sides)}
        yield {"pixel_values": torch.randn(1, 3, *sides), **sizes}
        yield {"pixel_values": torch.randn(1, 2, 3, *sides), **sizes}
        yield {"pixel_values": torch.randn(1, 1, 3, *sides)}


def _takes(model, argument):
    return argument in inspect.signature(model.forward).parameters
