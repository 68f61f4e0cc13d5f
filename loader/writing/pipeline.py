"""Laying a checkpoint out in folders: one for a model, or one for each component of a pipeline."""

import warnings
from collections.abc import Callable

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.formats.family import families_of
from shardload.loader.formats.pipeline import (
    INDEX,
    SCHEDULER_CONFIG,
    Pipeline,
    exports_in,
    files_in,
)
from shardload.loader.writing.companions import copy_companions
from shardload.loader.writing.safetensors import write_json
from shardload.loader.writing.targets import Target


def write_folders(
    checkpoint: Checkpoint, target: Target, write_model: Callable[[Checkpoint, Target], None]
) -> None:
    """`write_model` writes one model, with its config, into a folder that exists."""
    if exports := exports_in(checkpoint):
        name, _, difference = exports[0]
        text = f"{checkpoint.source} is {name}, but the output is not: {difference}"
        warnings.warn(text, stacklevel=2)
    if not isinstance(checkpoint, Pipeline):
        _check_writable(checkpoint)
        write_model(checkpoint, target)
        return
    components = checkpoint.components()
    refuse_if(
        [quote(name) for name in checkpoint if name.partition(".")[0] not in components],
        f"these names of {checkpoint.source} start with no component, so they have no folder",
    )
    for component in components.values():
        _check_writable(component)
    copy_companions(checkpoint.folder, target, None)
    write_json(target / INDEX, checkpoint.index())
    for name in checkpoint.weightless:
        if config := checkpoint.configs.get(name):  # It may have been inferred.
            (target / name).mkdir()
            write_json(target / name / SCHEDULER_CONFIG, config)
        elif files_in(folder := checkpoint.folder.subfolder(name)):
            copy_companions(folder, target / name, None)
    for name, component in components.items():
        (target / name).mkdir()
        write_model(component, target / name)


def _check_writable(model: Checkpoint) -> None:
    for family in families_of(model):
        if family.check_writable:
            family.check_writable(model)
