"""Writing any checkpoint as a folder of indexed safetensors, with the files that go with it."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shardload.loader.core.checkpoint import Checkpoint, names_in
from shardload.loader.core.config import JsonObject
from shardload.loader.core.dtypes import ElementType, float_element
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.report import Note
from shardload.loader.formats.companions import is_companion
from shardload.loader.formats.components import (
    INDEX,
    SCHEDULER_CONFIG,
    Pipeline,
    exports_in,
    files_in,
    per_component,
)
from shardload.loader.formats.families import families_of, optional_subfolder
from shardload.loader.formats.weight_files import WEIGHTS_KEY
from shardload.loader.quant.methods import SETTINGS_FILES, dequantized, stated_in
from shardload.loader.storage.sources import open_file, read_optional_json
from shardload.loader.tools.output import atomic_folder, files_under
from shardload.loader.tools.writers import (
    OutputPath,
    counting,
    stored_bytes,
    write_json,
    write_shards,
)

_CHUNK_BYTES = 1 << 20


def copy_companions(
    source: Folder,
    target: OutputPath,
    config: Mapping[str, Any] | None,
    only: Callable[[str], bool] = lambda name: True,
) -> None:
    """Copy the tokenizer, generation settings and licence, and write `config` as config.json."""
    outdated = () if config is None or stated_in(config) else SETTINGS_FILES
    names = [
        name for name in filter(only, source.names()) if is_companion(name) and name not in outdated
    ]
    source.fetch(names)
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        file = open_file(source, name)
        with (target / name).open("xb") as copy:
            for offset in range(0, file.size, _CHUNK_BYTES):
                copy.write(file.read(offset, _CHUNK_BYTES))
    if config is not None:
        write_json(target / "config.json", config)


def copy_subfolders(model: Checkpoint, target: OutputPath) -> None:
    """The configs and tokenizers that the model's family keeps in subfolders."""
    for name in (name for family in families_of(model) for name in family.subfolders):
        if inner := optional_subfolder(model.folder, name):
            copy_companions(inner, target / name, read_optional_json(inner, "config.json"))


def write_folders(
    checkpoint: Checkpoint,
    target: OutputPath,
    write_model: Callable[[Checkpoint, OutputPath], None],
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


def save(
    checkpoint: Checkpoint,
    output: str | os.PathLike[str],
    dtype: torch.dtype | str | None,
    max_shard_bytes: int | None,
    overwrite: bool,
    progress: Callable[[int, int], None] | None,
) -> tuple[list[str], list[Note]]:
    """See `Checkpoint.save`. Also returns the notes, of the checkpoint and of writing it."""
    floats = None if dtype is None or str(dtype).strip().lower() == "auto" else float_element(dtype)
    if floats:  # Casting the scales of a quantized model would change it.
        checkpoint = per_component(checkpoint, dequantized)
    if not checkpoint:
        raise CheckpointError(f"no tensor of {checkpoint.source} is left to write")
    total = sum(stored_bytes(value, floats) for value in checkpoint.values())
    advance = counting(progress, total)

    def write_model(model: Checkpoint, folder: OutputPath) -> None:
        config = model.config or {}
        copy_companions(model.folder, folder, _stating(model.config, floats))
        copy_subfolders(model, folder)
        is_diffusers = "_class_name" in config and "model_type" not in config
        write_shards(
            folder,
            model,
            stem="diffusion_pytorch_model" if is_diffusers else "model",
            max_shard_bytes=max_shard_bytes,
            metadata=model.metadata,
            floats=floats,
            advance=advance,
        )

    inputs, notes = checkpoint.files, [*checkpoint.notes, *_spare_notes(checkpoint)]
    with atomic_folder(
        output, overwrite=overwrite, inputs=inputs, needed_bytes=total, notes=notes
    ) as draft:
        write_folders(checkpoint, draft, write_model)
        files = files_under(draft)
    return files, notes


def _spare_notes(checkpoint: Checkpoint) -> Iterator[Note]:
    """A load can skip such a file. In the output, its tensors are part of the model."""
    for file in checkpoint.spare_files:
        if names := names_in(checkpoint, file):
            cure = f"if the model has no {quote_some(names, 3)}, leave them out with --ignore"
            yield Note("warning", str(file), f"its tensors are written with the model's; {cure}")


def _stating(config: JsonObject | None, floats: ElementType | None) -> JsonObject | None:
    """`config` with the new dtype, under the keys that it uses for one, and with no file's name."""
    if config is None:
        return None
    config = {key: value for key, value in config.items() if key != WEIGHTS_KEY}
    if floats is None:
        return config
    return config | {key: floats.name for key in ("dtype", "torch_dtype") if key in config}
