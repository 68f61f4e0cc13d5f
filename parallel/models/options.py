"""What every architecture is built with."""

from dataclasses import dataclass

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings
from shardload.loader.core.dtypes import PLAIN_FLOATS, float_element
from shardload.loader.core.values import commonest_float
from shardload.parallel.group import ParallelGroup
from shardload.parallel.layer import Placement


@dataclass(frozen=True)
class BuildOptions:
    group: ParallelGroup
    dtype: torch.dtype
    expert_parallel: bool = False

    @property
    def placement(self) -> Placement:
        return {"group": self.group, "dtype": self.dtype, "device": "meta"}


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
