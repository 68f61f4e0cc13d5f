"""From a checkpoint to this rank's part of a model of transformers."""

import threading
from typing import Any

import torch
from torch import nn
from transformers import initialization

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.report import Note
from shardload.loader.plan.model import add_build_notes
from shardload.parallel.models.build_errors import blaming_config
from shardload.parallel.models.general.config import read_config
from shardload.parallel.models.general.hub_code import without_hub_kernels
from shardload.parallel.models.general.splitting import split_model
from shardload.parallel.models.options import BuildOptions
from shardload.parallel.models.skeleton import build_on_meta
from shardload.parallel.models.split_methods import guard_methods
from shardload.parallel.models.stepping import enable_generation

_DEFAULT_DTYPE = threading.Lock()  # transformers sets it for the whole process while it builds.


def build(checkpoint: Checkpoint, options: BuildOptions) -> nn.Module:
    model_class, config, notes = read_config(checkpoint.config or {}, checkpoint.source)
    return build_configured(model_class, config, notes, checkpoint, options)


def build_configured(
    model_class: Any, config: Any, notes: list[Note], checkpoint: Checkpoint, options: BuildOptions
) -> nn.Module:
    """For an architecture that reads and checks its config itself."""

    def construct() -> nn.Module:
        with _DEFAULT_DTYPE, torch.device("meta"), initialization.meta_device_safe_creation_ops():
            model: nn.Module = model_class._from_config(config, dtype=options.dtype)
        return model

    with blaming_config(checkpoint.source), without_hub_kernels():
        model = build_on_meta(construct, options.dtype, checkpoint.source).eval()
        enable_generation(model, checkpoint, options.group)
        split_model(model, options)
    guard_methods(model, options.group)
    add_build_notes(model, notes)
    return model
