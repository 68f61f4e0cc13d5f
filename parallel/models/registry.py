"""The architectures, by the `model_type` of their config."""

import importlib

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import architecture_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.report import Note
from shardload.loader.plan.model import add_build_notes
from shardload.parallel.models.build_errors import blaming_machine, naming_the_setting
from shardload.parallel.models.fallback import fallback_warning
from shardload.parallel.models.options import BuildOptions

ARCHITECTURES = {
    "llama": "shardload.parallel.models.decoder",
    "mistral": "shardload.parallel.models.decoder",
    "qwen2": "shardload.parallel.models.decoder",
    "qwen3": "shardload.parallel.models.decoder",
    "mixtral": "shardload.parallel.models.decoder",
    "qwen3_moe": "shardload.parallel.models.decoder",
    "cosyvoice2": "shardload.parallel.models.cosyvoice",
    "t5": "shardload.parallel.models.t5",
    "deepseek_v2": "shardload.parallel.models.deepseek",
    "FluxPipeline": "shardload.parallel.models.flux_pipeline",
    "FluxTransformer2DModel": "shardload.parallel.models.flux",
    "AutoencoderKL": "shardload.parallel.models.flux",
    "clip_text_model": "shardload.parallel.models.flux",
}
"""For each `model_type`, a module with `build(checkpoint, options)`. Only that one is imported.

`build` returns a module with its parameters on the meta device, which may define any member of
`Loadable`.
"""

_GENERAL = "shardload.parallel.models.general"
"""Builds the other models of transformers."""


def build_model(checkpoint: Checkpoint, options: BuildOptions) -> nn.Module:
    """The rank's part of the model, with its parameters on the meta device."""
    with naming_the_setting(
        checkpoint.config or {}, lambda config: _build(checkpoint.with_config(config), options)
    ):
        return _build(checkpoint, options)


def _build(checkpoint: Checkpoint, options: BuildOptions) -> nn.Module:
    if checkpoint.config is None:
        raise CheckpointError(
            f"{checkpoint.source} has no config.json, so its architecture is unknown; put one "
            "beside the weights, name the model with --config (config= in Python), "
            "or build it yourself and call load_model"
        )
    kind = architecture_of(checkpoint.config)
    fallback = fallback_warning(checkpoint)
    name = _GENERAL if fallback else ARCHITECTURES.get(str(kind), _GENERAL)
    with blaming_machine():
        architecture = importlib.import_module(name)
    if name == _GENERAL and not architecture.offered_classes(checkpoint.config):
        if known := architecture.type_behind(checkpoint.config):
            config = checkpoint.config | {"model_type": known}
            built = _build(checkpoint.with_config(config), options)
            reason = f"{quote(kind)} is taken as another name for {known}"
            add_build_notes(built, [Note("renamed", "model_type", reason)])
            return built
        raise CheckpointError(
            f"the config of {checkpoint.source} has the model_type {quote(kind)}; supported are "
            f"{', '.join(ARCHITECTURES)}, and the causal and image-text models of the installed "
            "transformers. No code from a checkpoint runs, so upgrade transformers, or build the "
            "model yourself and call load_model"
        )
    model: nn.Module = architecture.build(checkpoint, options)
    add_build_notes(model, [fallback] if fallback else [])
    return model.eval()
