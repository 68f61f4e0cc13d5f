"""shardload: a tensor-parallel checkpoint loader for inference."""

import importlib
from typing import TYPE_CHECKING

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.report import LoadReport

if TYPE_CHECKING:
    from shardload.loader.adapters.esft import mark_trainable
    from shardload.loader.adapters.source import Adapter
    from shardload.loader.formats.opening import open_checkpoint
    from shardload.loader.load import load_model
    from shardload.loader.reload import reload
    from shardload.parallel import ParallelGroup
    from shardload.parallel.pretrained import from_pretrained
    from shardload.serving.generation import generate

__all__ = [
    "Adapter",
    "Checkpoint",
    "CheckpointError",
    "LoadReport",
    "ParallelGroup",
    "from_pretrained",
    "generate",
    "load_model",
    "mark_trainable",
    "open_checkpoint",
    "reload",
]

# Imported on first use: most need torch, which takes seconds to import.
_LAZY_NAMES = {
    "Adapter": "shardload.loader.adapters.source",
    "ParallelGroup": "shardload.parallel",
    "from_pretrained": "shardload.parallel.pretrained",
    "generate": "shardload.serving.generation",
    "load_model": "shardload.loader.load",
    "mark_trainable": "shardload.loader.adapters.esft",
    "open_checkpoint": "shardload.loader.formats.opening",
    "reload": "shardload.loader.reload",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_NAMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_NAMES})
