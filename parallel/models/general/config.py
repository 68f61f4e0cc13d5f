"""The class and the config of a model. config.json gives settings, and can name no code."""

from collections.abc import Mapping
from typing import Any

import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from shardload.loader.core.config import Settings
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.report import Note
from shardload.parallel.models.build_errors import blaming_config
from shardload.parallel.models.config_fields import ANOTHER_CONFIG, review_model_code
from shardload.parallel.models.general.hub_code import without_hub_kernels
from shardload.parallel.models.general.releases import review_release
from shardload.parallel.models.library_config import checked_config

_CLASS_NAMES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)


def offered_classes(stated: Mapping[str, Any]) -> list[str]:
    """The names of the classes that can be built for a config. Those that take images are first."""
    kind = str(stated.get("model_type"))
    if offered := [names[kind] for names in _CLASS_NAMES if kind in names]:
        return list(dict.fromkeys(offered))
    # The language model of a composite, saved alone, may be listed only under the composite.
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return [name for name in _named(stated) if name in causal and _is_of_type(name, kind)]


_OTHER_NAMES = {"kimi_k2": "deepseek_v3"}
"""Known to be the same model, even in a config that no longer says so."""


def type_behind(stated: Mapping[str, Any]) -> str | None:
    """The architecture of transformers for which the config's `model_type` is another name.

    The checkpoint's own code must claim to be the class that `architectures` names. That key alone
    proves nothing: a type from a newer transformers may have an older class there.
    """
    kind, code = stated.get("model_type"), stated.get("auto_map")
    if not isinstance(kind, str) or kind in CONFIG_MAPPING:
        return None
    own = code.get("AutoModelForCausalLM") if isinstance(code, Mapping) else None
    name = str(own).rpartition(".")[2]
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    types = (each for each in causal if _named(stated) == [causal[each]] == [name])
    return next((each for each in types if _is_of_type(name, each)), _OTHER_NAMES.get(kind))


def _named(stated: Mapping[str, Any]) -> list[Any]:
    named = stated.get("architectures")
    return named if isinstance(named, list) else []


def read_config(stated: Mapping[str, Any], source: str) -> tuple[Any, Any, list[Note]]:
    """The model's class, its config, and warnings."""
    settings = Settings(stated)
    review_release(settings)
    if settings.get("quantization_config"):
        settings.reject("quantization_config", "these weights cannot be dequantized")
    if settings.get(key := "configuration_files"):
        settings.reject(key, ANOTHER_CONFIG)
    with blaming_config(source):
        kind, model_class = stated["model_type"], _choose_class(stated, source)
        is_listed = kind in CONFIG_MAPPING  # It is a lazy dict, whose `get` finds nothing.
        config_class = CONFIG_MAPPING[kind] if is_listed else model_class.config_class
    known = {name for names in _CLASS_NAMES for name in names.values()}
    # Many a checkpoint has a name that transformers has since changed, which says nothing.
    named = [name for name in _named(stated) if isinstance(name, str) and name in known]
    review_model_code(settings, named, kind, *offered_classes(stated))
    notes = settings.check(f"the config of {source}")
    config = checked_config(config_class, stated, source)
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
