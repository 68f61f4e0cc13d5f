"""A config object of transformers from a config.json, which gives settings and names no code."""

import inspect
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from shardload.loader.core.config import Settings
from shardload.parallel.models.build_errors import blaming_config

MAX_LAYERS = 1024
_MAX_LABELS = 2**20  # transformers makes up a name for each.

# These choose code, or say how the model was stored or is called. They are dropped at any depth.
_NOT_OF_THE_MODEL = re.compile(
    r"_.*|(attn|experts)_implementation.*|auto_map|custom_pipelines|name_or_path"
    r"|(fusion|kernel|distributed|quantization)_config|base_model_.*_plan"
    r"|(torch_)?dtype|return_dict|output_(attentions|hidden_states)|gradient_checkpointing"
)
# transformers and timm would fetch what these name.
_ELSEWHERE = re.compile(r"backbone|(use_)?pretrained(_backbone|_cfg_overlay)?|checkpoint_path")
_WORD_TABLE = re.compile(r"label2id|vocabulary_map")  # Their keys are not settings.
_LAYER_COUNT = re.compile(r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth")
_DEPTHS = ("num_hidden_layers", "num_layers", "num_decoder_layers")

# No tensor's shape tells that these are wrong. Where a class's default is not positive, it has
# its own meaning for such values, as "off".
_POSITIVE = re.compile(
    r"\w*(_theta|_scalar|softcapping|scaling_factor|_multiplier|logits?_scal(e|ing))"
    r"|(num_(attention|key_value)_|n_|num_)heads?|max_position_embeddings|rotary_emb_base"
)
_EPSILON = re.compile(r"\w*_eps(ilon)?")
_EXPERTS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts")
_EXPERTS_PER_TOKEN = re.compile(r"(num_)?experts_per_tok(en)?|moe_(top_?)?k|top_k_experts")


def transformers_config(
    config_class: type[Any], stated: Mapping[str, Any], source: str, also: Collection[str] = ()
) -> Any:
    """The config that transformers would read, less the keys that choose code, unless in `also`.

    For one, `attn_implementation` can name a kernel that transformers downloads and runs.
    """
    settings = Settings(stated)
    for key in ("quantization_config", "per_layer_config"):
        if settings.get(key) and not config_class().to_dict().get(key):
            settings.reject(key, "this architecture does not support the setting")
    for key in stated.keys() & _DEPTHS:
        settings.size(key, 1)
    settings.check(f"the config of {source}")
    return checked_config(config_class, stated, source, also)


def checked_config(
    config_class: Any, stated: Mapping[str, Any], source: str, also: Collection[str] = ()
) -> Any:
    settings = Settings(stated)
    values = _own_settings(settings, config_class) | {k: stated[k] for k in also if k in stated}
    settings.check(f"the config of {source}")
    with blaming_config(source):
        config = config_class(**values)
        _check_ranges(settings, config)
    settings.check(f"the config of {source}")
    return config


def _check_ranges(outer: Settings, config: Any) -> None:
    """transformers checks types. It has translated older keys by now, and filled in defaults."""
    fields = type(config).__dataclass_fields__
    settings = outer.within({key: value for key, value in vars(config).items() if key in fields})
    numbers = {key: value for key, value in settings.values.items() if type(value) in (int, float)}
    experts = max((numbers[key] for key in filter(_EXPERTS.fullmatch, numbers)), default=0)
    experts += numbers.get("zero_expert_num", 0)  # LongCat has some without weights.
    for key, value in numbers.items():
        default = fields[key].default
        if _POSITIVE.fullmatch(key) and type(default) in (int, float) and default > 0:
            settings.number(key)
        elif math.isnan(value) or (value < 0 and _EPSILON.fullmatch(key)):
            settings.reject(key, "it must be a positive number")
        elif _EXPERTS_PER_TOKEN.fullmatch(key) and experts > 1 and not 1 <= value <= experts:
            settings.reject(key, f"a token must use from 1 to {experts} experts")
    layer_types = settings.get("layer_types")
    slides = "sliding_attention" in layer_types if layer_types else "sliding_window" in numbers
    if slides and "sliding_window" in fields and not numbers.get("sliding_window", 0) > 0:
        settings.reject("sliding_window", "layers with a window need a size of 1 or more")
    _check_rope(settings.within(settings.section("rope_parameters")))
    for inner in vars(config).values():
        if hasattr(inner, "sub_configs"):
            _check_ranges(settings, inner)


def _check_rope(rope: Settings) -> None:
    for key, value in rope.values.items():
        if isinstance(value, Mapping):  # Each type of layer has its own.
            _check_rope(rope.within(value))
        elif key in ("rope_theta", "factor", "attention_factor") and value is not None:
            rope.number(key)


def _own_settings(settings: Settings, config_class: Any) -> dict[str, Any]:
    """A copy of one object of config.json, with only what describes the model.

    Keys that the class does not declare are kept, since it translates older ones itself.
    """
    values = {}
    declared = getattr(config_class, "__dataclass_fields__", {})
    for key, value in settings.values.items():
        if _NOT_OF_THE_MODEL.fullmatch(key) or _hides_a_member(config_class, key):
            continue
        if _names_a_download(key, value):
            settings.reject(key, "a config may not name another model or file to fetch")
        if type(value) is float and value.is_integer() and _is_whole_number(declared.get(key)):
            value = int(value)  # Some JSON writers have one kind of number.
        if type(value) is int and value > MAX_LAYERS and _LAYER_COUNT.fullmatch(key):
            settings.reject(key, f"at most {MAX_LAYERS} layers are built")
        if key == "num_labels" and type(value) is int and value > _MAX_LABELS:
            settings.reject(key, f"at most {_MAX_LABELS:,} labels are built")
        inner_class = getattr(config_class, "sub_configs", {}).get(key)
        is_table = inner_class is None and _WORD_TABLE.fullmatch(key)
        values[key] = value if is_table else _cleaned(settings, value, inner_class)
    return values


def _cleaned(settings: Settings, value: Any, config_class: Any) -> Any:
    from transformers import CONFIG_MAPPING

    if isinstance(value, list):
        return [_cleaned(settings, item, config_class) for item in value]
    if not isinstance(value, Mapping):
        return value
    value = {str(key): item for key, item in value.items()}  # As in JSON; `to_dict` has numbers.
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])  # As transformers writes what JSON has no number for.
    kind = value.get("model_type")
    if not hasattr(config_class, "model_type") and isinstance(kind, str) and kind in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[kind]
    return _own_settings(settings.within(value), config_class)


def _hides_a_member(config_class: Any, key: str) -> bool:
    """transformers makes every key an attribute, even over a method or a table of the class."""
    from transformers import PreTrainedConfig

    if config_class is None or key == "model_type":
        return False
    member = inspect.getattr_static(config_class, key, None)
    is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
    return is_method or str(PreTrainedConfig.__annotations__.get(key)).count("ClassVar") > 0


def _names_a_download(key: str, value: Any) -> bool:
    if key == "architecture":  # timm's names may be "hf-hub:owner/name" or "local-dir:path".
        return isinstance(value, str) and ":" in value
    return bool(value) and _ELSEWHERE.fullmatch(key) is not None


def _is_whole_number(field: Any) -> bool:
    return field is not None and "int" in str(field.type) and "float" not in str(field.type)
