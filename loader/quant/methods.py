"""Finding the quantized weights of a checkpoint, and putting lazy floats in their place."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.config import JsonObject, Settings
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.interpreter import deferred
from shardload.loader.core.report import Note, notes_for
from shardload.loader.core.values import Computed, commonest_float
from shardload.loader.core.views import transpose
from shardload.loader.quant.stored import Method, Tensors, bytes_of, unsupported, word
from shardload.loader.storage.sources import read_optional_json

_QUANT = "shardload.loader.quant"
METHODS: dict[str, Callable[[Settings, str], Method]] = {
    "fp8": deferred(f"{_QUANT}.schemes:read_fp8"),
    "mxfp8": deferred(f"{_QUANT}.schemes:read_mxfp8"),
    "fbgemm-fp8": deferred(f"{_QUANT}.schemes:read_fbgemm"),
    "compressed-tensors": deferred(f"{_QUANT}.schemes:read_compressed_tensors"),
    "modelopt": deferred(f"{_QUANT}.schemes:read_modelopt"),
    "gptq": deferred(f"{_QUANT}.gptq:read_gptq"),
    "awq": deferred(f"{_QUANT}.gptq:read_awq"),
    "auto-round": deferred(f"{_QUANT}.gptq:read_auto_round"),
    "mxfp4": deferred(f"{_QUANT}.mxfp4:read_mxfp4"),
    "bitsandbytes": deferred(f"{_QUANT}.bitsandbytes:read_bitsandbytes"),
}
"""By `quant_method`. Each gets the settings, and the checkpoint's name for messages."""
_OTHER_NAMES = {
    other: method
    for method, others in {
        "fp8": "deepseek-v4-fp8",
        "compressed-tensors": "sparseml",
        "modelopt": "modelopt-fp4 modelopt-fp8 modelopt-int8 modelopt-mixed modelopt-mxfp8",
        # An engine's name for its kernel. Marlin's own order of the codes is a `checkpoint_format`.
        "gptq": "auto-gptq gptq-marlin",
        "awq": "auto-awq awq-marlin",
        "auto-round": "intel/auto-round",
        "mxfp4": "gpt-oss-mxfp4",
        "bitsandbytes": "bitsandbytes-4bit bitsandbytes-8bit",
    }.items()
    for other in others.split()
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

NOTHING_QUANTIZED = "it has a quantization_config, but none of its tensors is quantized in that way"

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
        if stated is not None and method != _kind_of(quantization_method(config)):
            continue
        apart = read_optional_json(folder, file) or {}
        apart |= apart.pop("quantization") if isinstance(apart.get("quantization"), dict) else {}
        if not isinstance(stated, Mapping):
            return config | {_KEY: {"quant_method": method} | apart}
        ours, theirs = (each.get("checkpoint_format") for each in (stated, apart))
        if ours and theirs and word(ours) != word(theirs):
            raise CheckpointError(
                f"the checkpoint_format of {folder} is {quote(ours)} in config.json and "
                f"{quote(theirs)} in {file}; correct the one that is wrong"
            )
        # transformers copies only the settings that it knows into config.json.
        if lacking := {key: value for key, value in apart.items() if stated.get(key) is None}:
            return config | {_KEY: {**stated, **lacking}}
    return config


def read_method(stated: object, source: str) -> Method:
    from shardload.loader.quant.known_keys import KEYS, refused_keys

    origin = f"the quantization_config of {source}"
    if not isinstance(stated, Mapping):
        raise CheckpointError(f"{origin} must be an object, not {quote(stated)}")
    name, settings = _method_of(stated), Settings(stated)
    if (kind := _kind_of(name)) not in METHODS:
        raise unsupported(source, _SPELLINGS.get(name) or f"the quant_method {quote(name)}")
    method = METHODS[kind](settings, source)
    settings.problems += refused_keys(stated, KEYS[kind])
    settings.check(origin)
    return method


def _kind_of(method: str | None) -> str:
    return _OTHER_NAMES.get(word(method), word(method))


def _method_of(stated: Mapping[str, Any]) -> str:
    if method := stated.get("quant_method") or stated.get("method"):
        return str(method).strip().lower()
    fallback = "mlx" if {"bits", "group_size"} <= stated.keys() else "unstated"
    return next((method for key, method in _BY_SETTING.items() if key in stated), fallback)


_ACTIVATION_SCALE = re.compile(
    r"(input|output|q|k|v|kv|prob)_((global_)?scale|zero_point)|input_scale_ub"
    r"|(\w+_)?activation_scale|\w+_proj_input_(global_)?scale|qscale_act"
)
# Where the settings are lost, the tensors give the method away.
_TELLTALES = {
    ".qweight": "GPTQ or AWQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    "_proj_blocks": "MXFP4",
    ".weight_scale_2": "NVFP4",
}
_OF_MODELSLIM = "_proj.weight_offset"
"""That quantizer never writes a quantization_config."""
_OF_QUANTIZED_LAYERS = ("weight_scale", "_scale_inv", "weight_packed", *_TELLTALES)
_INPUT_SCALES = (".scales", ".pre_quant_scale")
_WITH_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt")  # Their layers hold [inputs, outputs].
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")


def holds_quantized(names: Iterable[str]) -> bool:
    """Whether a model with tensors of these names wants them as they are stored."""
    return any(name.endswith(_OF_QUANTIZED_LAYERS) for name in names)


def is_activation_scale(name: str) -> bool:
    return bool(_ACTIVATION_SCALE.fullmatch(name.rpartition(".")[2]))


def is_blank_bias(tensors: Tensors, name: str) -> bool:
    """AutoGPTQ saves zeros as the bias of a layer that has none. This reads them."""
    module, _, last = name.rpartition(".")
    weight, bias = tensors.get(f"{module}.weight"), tensors[name]
    is_bias = last == "bias" and isinstance(weight, Computed) and bias.shape == weight.shape[:1]
    return is_bias and not any(bytes_of(bias))


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    """Each quantized weight and its scales become one lazy tensor of floats."""
    config = checkpoint.config or {}
    stated = stated_in(config)
    if stated is None:
        if "model_type" in config:
            _refuse_telltales(checkpoint)
        return checkpoint
    from shardload.loader.quant.kinds import Decoding, alike_experts

    method, notes = read_method(stated, checkpoint.source), []
    rest, layers = alike_experts(method, checkpoint.tensors)
    weights = method.weights(rest)
    if not (weights or layers) and checkpoint.files:  # Tensors in memory only borrow the config.
        notes.append(Note("warning", checkpoint.source, NOTHING_QUANTIZED))
    for weight in weights:
        for part in weight.parts:
            rest.pop(weight.name_of(part), None)
    # The model's own dtype is that of the tensors that were left alone, such as embeddings.
    element = commonest_float(rest.values())

    is_turned = method.replaces_layers and config.get("model_type") in _WITH_CONV1D
    tensors, problems = {}, []
    for name, value in rest.items():
        if is_activation_scale(name):
            notes.append(Note("skipped", name, "activations and the KV cache are not quantized"))
        else:
            tensors[name] = value
    decoding = Decoding(lambda weight: method.decode(weight, element, config))
    for alike in layers:
        names, found = alike.names, decoding.all(alike)
        if is_turned or not found or any(map(rest.__contains__, names)):
            weights += method.weights(alike.stored())
        else:
            tensors.update(zip(names, found[0], strict=True))
            notes += notes_for("cast", names, f"dequantized from {found[1]}")
    for weight in weights:
        try:
            if weight.name in tensors:
                raise CheckpointError(f"{quote(weight.name)} is stored both quantized and not")
            value, scheme = decoding.one(weight)
        except CheckpointError as error:
            problems.append(" ".join(str(error).split()))
        else:
            is_conv1d = is_turned and len(value.shape) == 2 and _CONV1D.search(weight.name)
            tensors[weight.name] = transpose(value) if is_conv1d else value
            notes.append(Note("cast", weight.name, f"dequantized from {scheme}"))
    if scaled := [name for name in rest if name.endswith(_INPUT_SCALES)]:
        from shardload.loader.quant.input_scales import fold_input_scales

        notes += fold_input_scales(tensors, scaled)
    refuse_if(problems, f"{checkpoint.source} does not match its quantization_config")
    return dataclasses.replace(derived(checkpoint, tensors, notes), config=without_settings(config))


def _refuse_telltales(checkpoint: Checkpoint) -> None:
    endings = (*_TELLTALES, _OF_MODELSLIM)
    for name in checkpoint:
        if name.endswith(endings):
            if name.endswith(_OF_MODELSLIM):
                raise unsupported(checkpoint.source, "Ascend's ModelSlim")
            scheme = next(scheme for end, scheme in _TELLTALES.items() if name.endswith(end))
            raise CheckpointError(
                f"{checkpoint.source} looks quantized with {scheme}, since it has {quote(name)}, "
                "but its config.json has no quantization_config; get the config that was "
                "published with these weights"
            )
