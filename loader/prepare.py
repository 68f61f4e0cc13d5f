"""The transformations between a checkpoint as it is stored and the weights that a model gets."""

import os
from collections.abc import Sequence

from shardload.loader.checkpoint import Checkpoint
from shardload.loader.errors import UsageError
from shardload.loader.quantized import dequantized

Adapters = Sequence[str | os.PathLike[str]]


def prepare(base: Checkpoint, adapters: Adapters = (), *, dequantize: bool = True) -> Checkpoint:
    """Dequantize, then apply the adapters in order."""
    if adapters:
        raise UsageError("adapters are not supported")
    return dequantized(base) if dequantize else base
