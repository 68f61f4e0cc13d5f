"""What a family can say about its checkpoints, and how the other rooms ask.

A family is one project that stores its models in its own way. The entries are in
families/registry.py. Their functions are `deferred`, so only those that a checkpoint needs load.
"""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import Folder
from shardload.loader.core.jsonfile import JsonObject

_REGISTRY = "shardload.loader.families.registry:FAMILIES"


@dataclass(frozen=True)
class BarePipeline:
    """A pipeline that may come without its model_index.json."""

    claims: Callable[[Folder], bool]
    index: JsonObject
    """What that file would say."""
    infer_config: Callable[[str, Mapping[str, JsonObject | None]], JsonObject | None]
    """For a component that has neither weights nor a config, from the configs of the others."""


@dataclass(frozen=True)
class Family:
    claims: Callable[[Checkpoint], bool]
    """Every checkpoint is asked, so this looks up a few names and imports nothing."""
    on_open: Callable[[Checkpoint], Checkpoint] | None = None
    """Turns the files of one model into the checkpoint that the user gets."""
    complete_config: Callable[[Checkpoint], Checkpoint] | None = None
    """For a component of a pipeline whose config names no class."""
    translate_adapter: Callable[[Checkpoint, Any], Any] | None = None
    """The dialect of adapters for its models, as `Dialect.translate` in adapters/dialects.py."""
    check_writable: Callable[[Checkpoint], None] | None = None
    """Raises if a folder written from this model would be wrong."""
    weight_files: tuple[str, ...] = ()
    """What it calls a model's own file, in a folder that has others."""
    subfolders: tuple[str, ...] = ()
    """Those with a config or a tokenizer that must be written along with the model."""
    stored_head_unties: bool = False
    """Whether a head of its own unties it from the embedding, with the config left as it is."""
    bare_pipeline: BarePipeline | None = None


def all_families() -> Sequence[Family]:
    families: Sequence[Family] = pkgutil.resolve_name(_REGISTRY)
    return families


def families_of(checkpoint: Checkpoint) -> list[Family]:
    return [family for family in all_families() if family.claims(checkpoint)]


def bare_pipelines() -> list[BarePipeline]:
    return [family.bare_pipeline for family in all_families() if family.bare_pipeline]


def opened_by_families(checkpoint: Checkpoint) -> Checkpoint:
    """Each family sees what those before it have made."""
    for family in all_families():
        if family.on_open and family.claims(checkpoint):
            checkpoint = family.on_open(checkpoint)
    return checkpoint


def optional_subfolder(folder: Folder, name: str) -> Folder | None:
    """None if it is missing or empty."""
    subfolder = folder.subfolder(name)
    try:
        return subfolder if subfolder.names() else None
    except CheckpointError:
        return None
