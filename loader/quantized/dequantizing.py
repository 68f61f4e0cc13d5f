"""Finding the quantized weights of a checkpoint, and putting lazy floats in their place."""

import dataclasses
import re
from collections.abc import Iterable

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import derived
from shardload.loader.core.values import Computed, commonest_float
from shardload.loader.core.views import transpose
from shardload.loader.quantized.methods import read_method, stated_in, without_settings
from shardload.loader.quantized.stored import Tensors, bytes_of

_ACTIVATION_SCALE = re.compile(
    r"(input|output|q|k|v|kv|prob)_((global_)?scale|zero_point)|input_scale_ub"
    r"|(\w+_)?activation_scale"
)
# Where the settings are lost, the tensors give the method away.
_TELLTALES = {
    ".qweight": "GPTQ or AWQ",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    "_proj_blocks": "MXFP4",
    ".weight_scale_2": "NVFP4",
}
_OF_QUANTIZED_LAYERS = ("weight_scale", "_scale_inv", "weight_packed", *_TELLTALES)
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
    method, notes = read_method(stated, checkpoint.source)
    weights = method.weights(checkpoint.tensors)
    if not weights:
        reason = "it has a quantization_config, but none of its tensors is quantized in that way"
        notes.append(Note("warning", checkpoint.source, reason))
    taken = {weight.stem + part for weight in weights for part in weight.parts}
    rest = {name: value for name, value in checkpoint.tensors.items() if name not in taken}
    # The model's own dtype is that of the tensors that were left alone, such as embeddings.
    element = commonest_float(rest.values())

    is_turned = method.replaces_layers and config.get("model_type") in _WITH_CONV1D
    tensors, problems = {}, []
    for name, value in rest.items():
        if is_activation_scale(name):
            notes.append(Note("skipped", name, "activations and the KV cache are not quantized"))
        else:
            tensors[name] = value
    for weight in weights:
        try:
            if weight.name in tensors:
                raise CheckpointError(f"{quote(weight.name)} is stored both quantized and not")
            value, scheme = method.decode(weight, element, config)
        except CheckpointError as error:
            problems.append(" ".join(str(error).split()))
        else:
            is_conv1d = is_turned and len(value.shape) == 2 and _CONV1D.search(weight.name)
            tensors[weight.name] = transpose(value) if is_conv1d else value
            notes.append(Note("cast", weight.name, f"dequantized from {scheme}"))
    refuse_if(problems, f"{checkpoint.source} does not match its quantization_config")
    return dataclasses.replace(derived(checkpoint, tensors, notes), config=without_settings(config))


def _refuse_telltales(checkpoint: Checkpoint) -> None:
    endings = tuple(_TELLTALES)
    for name in checkpoint:
        if name.endswith(endings):
            scheme = next(scheme for end, scheme in _TELLTALES.items() if name.endswith(end))
            raise CheckpointError(
                f"{checkpoint.source} looks quantized with {scheme}, since it has {quote(name)}, "
                "but its config.json has no quantization_config; get the config that was "
                "published with these weights"
            )
