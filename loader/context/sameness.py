"""What the ranks of a load compare beside their tensors."""

import hashlib
from typing import Any

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import Folder, read_whole
from shardload.loader.core.limits import MAX_INDEX_BYTES
from shardload.loader.formats.pipeline import Pipeline, files_in
from shardload.loader.sources.folder import is_description, open_file, read_optional_json

OWN_ARGUMENTS = {"model", "source", "adapters", "options", "group", "allow_values", "progress"}
"""These may differ: a model and its sources are compared by their content. A new one may not."""

_GENERATION_CONFIG = "generation_config.json"


def terms_of(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Any]:
    terms: dict[str, Any] = {
        "config.json": _settings(checkpoint.config),
        "the kind of the sharded layers": _layer_kinds(model),
    }
    if hasattr(model, "text_limits") or hasattr(model, "generation_config"):
        try:
            stated = read_optional_json(checkpoint.folder, _GENERATION_CONFIG)
            terms[_GENERATION_CONFIG] = _settings(stated)
        except CheckpointError:  # Whatever uses the file refuses it.
            terms[_GENERATION_CONFIG] = "unreadable"
    if isinstance(checkpoint, Pipeline):  # Each rank runs its tokenizers.
        terms |= {n: _digests(checkpoint.folder.subfolder(n)) for n in checkpoint.weightless}
    return terms


def _settings(config: dict[str, Any] | None) -> dict[str, Any] | None:
    """Without the keys that say where a copy came from, rather than what it is."""
    if config is None:
        return None
    return {
        k: v for k, v in config.items() if not k.startswith("_") and k != "transformers_version"
    }


def _layer_kinds(model: nn.Module) -> set[str]:
    """For a model that the caller built, whose options no load has seen."""
    return {
        f"{type(layer).__name__}({parameter.dtype}{', expert_parallel' * by_expert})"
        for layer in model.modules()
        if "parallel_group" in vars(layer)
        for by_expert in [bool(vars(layer).get("expert_parallel"))]
        for parameter in layer.parameters(recurse=False)
    }


def _digests(folder: Folder) -> dict[str, str]:
    names = [name for name in files_in(folder) if is_description(name) and name[0] != "."]
    contents = (read_whole(open_file(folder, name), MAX_INDEX_BYTES) for name in names)
    digests = (hashlib.sha256(content).hexdigest()[:12] for content in contents)
    return dict(zip(names, digests, strict=True))
