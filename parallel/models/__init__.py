"""The architectures, by the `model_type` of their config."""

import importlib
from dataclasses import dataclass

import torch
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import PLAIN_FLOATS, float_element
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.settings import Settings, architecture_of
from shardload.loader.core.values import commonest_float
from shardload.parallel.group import ParallelGroup
from shardload.parallel.layer import Placement

# Each module has `build(checkpoint, options)`. Only the one that is needed is imported.
_MODULES = {
    "llama": "decoder",
    "mistral": "decoder",
    "qwen2": "decoder",
    "qwen3": "decoder",
    "mixtral": "decoder",
    "qwen3_moe": "decoder",
    "cosyvoice2": "cosyvoice",
    "t5": "t5",
    "deepseek_v2": "deepseek",
    "FluxPipeline": "flux",
    "FluxTransformer2DModel": "flux",
    "AutoencoderKL": "flux",
    "clip_text_model": "flux",
}


@dataclass(frozen=True)
class BuildOptions:
    group: ParallelGroup
    dtype: torch.dtype
    expert_parallel: bool = False

    @property
    def placement(self) -> Placement:
        return {"group": self.group, "dtype": self.dtype, "device": "meta"}


def build_model(checkpoint: Checkpoint, options: BuildOptions) -> nn.Module:
    """The rank's part of the model, with its parameters on the meta device."""
    if checkpoint.config is None:
        raise CheckpointError(
            f"{checkpoint.source} has no config.json, so its architecture is unknown; put one "
            "beside the weights, or build the model yourself and call load_model"
        )
    kind = architecture_of(checkpoint.config)
    if not isinstance(kind, str) or kind not in _MODULES:
        raise CheckpointError(
            f"the config of {checkpoint.source} has the model_type {quote(kind)}; supported are "
            f"{', '.join(_MODULES)}. For others, build the model yourself and call load_model"
        )
    architecture = importlib.import_module(f"{__name__}.{_MODULES[kind]}")
    model: nn.Module = architecture.build(checkpoint, options)
    return model.eval()


def choose_dtype(checkpoint: Checkpoint, dtype: torch.dtype | str) -> torch.dtype:
    """`auto` is what the config states, else the type that most stored values have."""
    if str(dtype).strip().lower() != "auto":
        return float_element(dtype).dtype
    settings = Settings(checkpoint.config or {})
    stated = str(settings.get("dtype", settings.get("torch_dtype"))).removeprefix("torch.")
    for element in PLAIN_FLOATS:
        if element.name == stated:
            return element.dtype
    return commonest_float(checkpoint.tensors.values()).dtype
