"""The names that a model will have, for adapters, which apply before the model is built."""

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import architecture_of
from shardload.loader.plan.model import in_layout_of
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models.options import BuildOptions
from shardload.parallel.models.registry import ARCHITECTURES, build_model


def in_model_layout(checkpoint: Checkpoint) -> Checkpoint:
    """Only a model tells transformers' conversions, so this builds one without weights."""
    if checkpoint.config is None:
        return checkpoint
    if str(architecture_of(checkpoint.config)) in ARCHITECTURES and not any(
        name.endswith("experts.down_proj") for name in checkpoint
    ):
        return checkpoint  # Those take the file's names. Only stacks may have to be transposed.
    model = build_model(checkpoint, BuildOptions(ParallelGroup(0, 1), torch.float32))
    return in_layout_of(model, checkpoint)
