"""Which method a model's config names, and where that config is."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import Folder
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.report import Note
from shardload.loader.core.settings import Settings
from shardload.loader.quantized import gptq, schemes
from shardload.loader.quantized.bitsandbytes import BitsAndBytes
from shardload.loader.quantized.mxfp4 import Mxfp4
from shardload.loader.quantized.stored import Method, unsupported, word
from shardload.loader.quantized.weight import Scaled
from shardload.loader.sources.folder import read_optional_json

METHODS: dict[str, Callable[[Settings, str], Method]] = {
    "fp8": lambda settings, _: Scaled(schemes.fp8(settings)),
    "fbgemm-fp8": lambda settings, _: Scaled(schemes.PLAIN_FP8),
    "compressed-tensors": lambda *given: Scaled(schemes.compressed_tensors(*given)),
    "modelopt": lambda *given: Scaled(schemes.modelopt(*given)),
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "auto-round": gptq.read_auto_round,
    "mxfp4": lambda *_: Mxfp4(),
    "bitsandbytes": lambda *_: BitsAndBytes(),
}
"""By `quant_method`. Each gets the settings, and the checkpoint's name for messages."""
_OTHER_NAMES = {
    "sparseml": "compressed-tensors",
    "modelopt-fp4": "modelopt",
    "modelopt-mixed": "modelopt",
    "bitsandbytes-4bit": "bitsandbytes",
    "bitsandbytes-8bit": "bitsandbytes",
}
# Early releases of some writers left out `quant_method`, and MLX still does.
_BY_SETTING = {
    "quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "desc_act": "gptq",
    "w_bit": "awq",
}
_SPELLINGS = {"gguf": "GGUF", "mlx": "MLX"}
_KEY, _EARLY_KEY = "quantization_config", "compression_config"

SETTINGS_FILES = {
    "hf_quant_config.json": ("modelopt", "weight_scale"),
    "quantize_config.json": ("gptq", ".qweight"),
    "quant_config.json": ("awq", ".qweight"),
}
"""Where writers keep their settings apart, with the method, and how its tensors' names end."""


def quantization_method(config: Mapping[str, object]) -> str | None:
    """What a model's config names, whether or not it is supported."""
    stated = stated_in(config)
    return _method_of(stated) if isinstance(stated, Mapping) else None


def stated_in(config: Mapping[str, Any]) -> object:
    """The settings, or None. A model with several parts may have them in its `text_config`."""
    for section in (config, config.get("text_config")):
        if isinstance(section, Mapping) and (
            stated := section.get(_KEY) or section.get(_EARLY_KEY)
        ):
            return stated
    return None


def without_settings(config: Mapping[str, Any]) -> JsonObject:
    plain = {key: value for key, value in config.items() if key not in (_KEY, _EARLY_KEY)}
    if isinstance(inner := plain.get("text_config"), Mapping):
        plain["text_config"] = without_settings(inner)
    return plain


def with_settings_files(config: JsonObject, folder: Folder, names: Collection[str]) -> JsonObject:
    """`config`, with what the folder's other files add. `names` are those of the tensors."""
    present = folder.names()
    for file, (method, ending) in SETTINGS_FILES.items():
        if file not in present or not any(name.endswith(ending) for name in names):
            continue
        stated = stated_in(config)
        if stated is None:
            apart = read_optional_json(folder, file) or {}
            inner = apart.pop("quantization") if isinstance(apart.get("quantization"), dict) else {}
            return config | {_KEY: {"quant_method": method} | apart | inner}
        if method == quantization_method(config) == "gptq" and isinstance(stated, dict):
            # Older releases of transformers copy the settings without this one.
            version = (read_optional_json(folder, file) or {}).get(key := "checkpoint_format")
            if version and stated.get(key) is None:
                return config | {_KEY: stated | {key: version}}
            if version and word(version) != word(stated[key]):
                raise CheckpointError(
                    f"the {key} of {folder} is {quote(stated[key])} in config.json and "
                    f"{quote(version)} in {file}; correct the one that is wrong"
                )
    return config


def read_method(stated: object, source: str) -> tuple[Method, list[Note]]:
    """With warnings about the settings."""
    origin = f"the quantization_config of {source}"
    if not isinstance(stated, Mapping):
        raise CheckpointError(f"{origin} must be an object, not {quote(stated)}")
    name, settings = _method_of(stated), Settings(stated)
    if not (read := METHODS.get(_OTHER_NAMES.get(word(name), word(name)))):
        raise unsupported(source, _SPELLINGS.get(name) or f"the quant_method {quote(name)}")
    method = read(settings, source)
    return method, settings.check(origin)


def _method_of(stated: Mapping[str, Any]) -> str:
    if method := stated.get("quant_method"):
        return str(method).strip().lower()
    fallback = "mlx" if {"bits", "group_size"} <= stated.keys() else "unstated"
    return next((method for key, method in _BY_SETTING.items() if key in stated), fallback)
