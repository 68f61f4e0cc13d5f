"""Finding the quantized weights of a checkpoint, and putting lazy floats in their place."""

import dataclasses
import re
from collections.abc import Iterable, Mapping

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import PLAIN_FLOATS
from shardload.loader.core.errors import CheckpointError, refuse_if
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import derived
from shardload.loader.core.values import LazyTensor, commonest_float
from shardload.loader.quantized.schemes import method_of, read_schemes, unsupported
from shardload.loader.quantized.weight import FP8, INT8, PARTS, QuantizedWeight

_CONFIG_KEYS = ("quantization_config", "compression_config")  # The second is an early name.
_ACTIVATION_SCALE = re.compile(
    r"(input|output|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub|(\w+_)?activation_scale"
)
# Some releases keep their settings in another file, or nowhere. Their tensors give them away.
_TELLTALES = {
    ".qweight": "GPTQ or AWQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    "_proj_blocks": "MXFP4",
}
_OF_QUANTIZED_LAYERS = ("weight_scale", "_scale_inv", "weight_packed", *_TELLTALES)


def holds_quantized(names: Iterable[str]) -> bool:
    """Whether a model with tensors of these names wants them as they are stored."""
    return any(name.endswith(_OF_QUANTIZED_LAYERS) for name in names)


def quantization_method(config: Mapping[str, object]) -> str | None:
    """What a model's config names, whether or not it is supported."""
    stated = _stated_in(config)
    return method_of(stated) if isinstance(stated, Mapping) else None


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    """Each quantized weight and its scales become one lazy tensor of floats."""
    config = checkpoint.config or {}
    stated = _stated_in(config)
    if stated is None:
        if "model_type" in config:
            _refuse_telltales(checkpoint)
        return checkpoint
    schemes = read_schemes(stated, checkpoint.source)
    weights, rest = _sort_out(checkpoint.tensors)
    # The model's own dtype is that of the tensors that were left alone, such as embeddings.
    element = commonest_float(rest.values())

    tensors, notes, problems = {}, [], []
    for name, value in rest.items():
        if _ACTIVATION_SCALE.fullmatch(name.rpartition(".")[2]):
            notes.append(Note("skipped", name, "activations and the KV cache are not quantized"))
        else:
            tensors[name] = value
    for weight in weights:
        try:
            tensors[weight.name], scheme = weight.dequantized(schemes, element, config)
        except CheckpointError as error:
            problems.append(str(error))
        else:
            notes.append(Note("cast", weight.name, f"dequantized from {scheme}"))
    refuse_if(problems, f"{checkpoint.source} does not match its quantization_config")
    plain = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    return dataclasses.replace(derived(checkpoint, tensors, notes), config=plain)


def _stated_in(config: Mapping[str, object]) -> object:
    return next(filter(None, map(config.get, _CONFIG_KEYS)), None)


def _refuse_telltales(checkpoint: Checkpoint) -> None:
    endings = tuple(_TELLTALES)
    for name in checkpoint:
        if name.endswith(endings):
            scheme = next(scheme for end, scheme in _TELLTALES.items() if name.endswith(end))
            raise unsupported(checkpoint.source, scheme)


def _sort_out(
    tensors: Mapping[str, LazyTensor],
) -> tuple[list[QuantizedWeight], dict[str, LazyTensor]]:
    """The quantized weights, and every other tensor. Any scheme leaves some modules alone."""
    names: dict[str, None] = {}
    for name, value in tensors.items():
        if name.endswith("_packed") and value.element not in PLAIN_FLOATS:
            names[name.removesuffix("_packed")] = None
        elif (
            (value.element in (INT8, *FP8) and len(value.shape) > 1 and "_zero_point" not in name)
            or f"{name}_scale_inv" in tensors
            or (name.endswith("weight") and f"{name}_scale" in tensors)
        ):
            names[name] = None
    rest = dict(tensors)
    weights = [
        QuantizedWeight(name, {end: rest.pop(name + end) for end in PARTS if name + end in rest})
        for name in names
    ]
    return weights, rest
