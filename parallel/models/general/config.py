"""The class and the config of a model. config.json gives settings, and can name no code."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.report import Note
from shardload.loader.core.settings import Settings
from shardload.parallel.models.config_fields import ANOTHER_CONFIG
from shardload.parallel.models.general.hub_code import without_hub_kernels
from shardload.parallel.models.swap import MAX_LAYERS, blaming_config

_CLASS_NAMES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)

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


def offered_classes(stated: Mapping[str, Any]) -> list[str]:
    """The names of the classes that can be built for a config. Those that take images are first."""
    kind = str(stated.get("model_type"))
    if offered := [names[kind] for names in _CLASS_NAMES if kind in names]:
        return list(dict.fromkeys(offered))
    # The language model of a composite, saved alone, may be listed only under the composite.
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return [name for name in _named(stated) if name in causal and _is_of_type(name, kind)]


def _named(stated: Mapping[str, Any]) -> list[Any]:
    named = stated.get("architectures")
    return named if isinstance(named, list) else []


def read_config(stated: Mapping[str, Any], source: str) -> tuple[Any, Any, list[Note]]:
    """The model's class, its config, and warnings."""
    settings = Settings(stated)
    if settings.get("quantization_config"):
        settings.reject("quantization_config", "these weights cannot be dequantized")
    if settings.get(key := "configuration_files"):
        settings.reject(key, ANOTHER_CONFIG)
    with blaming_config(source):
        kind, model_class = stated["model_type"], _choose_class(stated, source)
        is_listed = kind in CONFIG_MAPPING  # It is a lazy dict, whose `get` finds nothing.
        config_class = CONFIG_MAPPING[kind] if is_listed else model_class.config_class
    values = _own_settings(settings, config_class)
    if isinstance(code := stated.get("auto_map"), Mapping) and "AutoModelForCausalLM" in code:
        runs = f"the model runs as transformers' {model_class.__name__}"
        settings.doubt("auto_map", f"a checkpoint's own code is never used, so {runs}")
    notes = settings.check(f"the config of {source}")
    with blaming_config(source):
        config = config_class(**values)
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()  # The language model of a composite, saved alone.
    return model_class, config, notes


def _choose_class(stated: Mapping[str, Any], source: str) -> Any:
    """What `architectures` names. Without it, a model that can take images takes them."""
    kind, named, offered = stated["model_type"], _named(stated), offered_classes(stated)
    chosen = next((name for name in offered if name in named), None)
    trunks = modeling_auto.MODEL_MAPPING_NAMES.get(kind, ())
    for name in () if chosen else named:
        # A trunk may well get a tied head, and a name that transformers lacks says nothing.
        if name in dir(transformers) and name not in trunks and _is_of_type(name, kind):
            raise CheckpointError(
                f"{source} holds a {quote(name)}, but of that architecture from_pretrained builds "
                f"only {' and '.join(offered)}; build it yourself and call load_model"
            )
    return _imported(chosen or offered[0])


def _imported(class_name: str) -> Any:
    with without_hub_kernels():
        return getattr(transformers, class_name)


def _is_of_type(class_name: str, kind: str) -> bool:
    config_class = getattr(_imported(class_name), "config_class", None)
    return getattr(config_class, "model_type", None) == kind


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
        inner_class = getattr(config_class, "sub_configs", {}).get(key)
        is_table = inner_class is None and _WORD_TABLE.fullmatch(key)
        values[key] = value if is_table else _cleaned(settings, value, inner_class)
    return values


def _cleaned(settings: Settings, value: Any, config_class: Any) -> Any:
    if isinstance(value, list):
        return [_cleaned(settings, item, config_class) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])  # As transformers writes what JSON has no number for.
    kind = value.get("model_type")
    if not hasattr(config_class, "model_type") and isinstance(kind, str) and kind in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[kind]
    return _own_settings(settings.within(value), config_class)


def _hides_a_member(config_class: Any, key: str) -> bool:
    """transformers makes every key an attribute, even over a method or a table of the class."""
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
