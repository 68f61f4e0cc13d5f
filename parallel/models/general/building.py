"""From a checkpoint to this rank's part of a model of transformers."""

from typing import Any

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.report import Note
from shardload.loader.planning.model import add_build_notes
from shardload.parallel.models.general.config import read_config
from shardload.parallel.models.general.hub_code import without_hub_kernels
from shardload.parallel.models.general.skeleton import build_skeleton
from shardload.parallel.models.general.splitting import split_model
from shardload.parallel.models.options import BuildOptions
from shardload.parallel.models.stepping import enable_generation
from shardload.parallel.models.swap import blaming_config


def build(checkpoint: Checkpoint, options: BuildOptions) -> nn.Module:
    model_class, config, notes = read_config(checkpoint.config or {}, checkpoint.source)
    return build_configured(model_class, config, notes, checkpoint, options)


def build_configured(
    model_class: Any, config: Any, notes: list[Note], checkpoint: Checkpoint, options: BuildOptions
) -> nn.Module:
    """For an architecture that reads and checks its config itself."""
    with blaming_config(checkpoint.source), without_hub_kernels():
        model = build_skeleton(model_class, config, options.dtype, checkpoint.source)
        enable_generation(model, checkpoint, options.group)
        split_model(model, options)
    add_build_notes(model, notes)
    return model
