"""Writing any checkpoint as a folder of indexed safetensors, with the files that go with it."""

from __future__ import annotations

import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardload.loader.adapters.dialects import config_names
from shardload.loader.adapters.source import PEFT_FILES, refuse_unapplied_adapter
from shardload.loader.core.checkpoint import Checkpoint, names_in
from shardload.loader.core.config import JsonObject
from shardload.loader.core.dtypes import ElementType, float_element
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.report import Note
from shardload.loader.formats.companions import CONFIG
from shardload.loader.formats.components import (
    INDEX,
    SCHEDULER_CONFIG,
    Pipeline,
    exports_in,
    files_in,
    per_component,
)
from shardload.loader.formats.families import families_of, in_usual_form, optional_subfolder
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.formats.weight_files import WEIGHTS_KEY, has_model_stem
from shardload.loader.quant.methods import (
    SETTINGS_FILES,
    dequantized,
    is_activation_scale,
    stated_in,
)
from shardload.loader.storage.sources import open_file
from shardload.loader.tools.carrying import Carried, carried
from shardload.loader.tools.digests import SUMS_NAME
from shardload.loader.tools.output import atomic_folder, files_under
from shardload.loader.tools.writers import (
    OutputPath,
    counting,
    stored_bytes,
    write_file,
    write_json,
    write_shards,
)

if TYPE_CHECKING:
    import torch

_CHUNK_BYTES = 1 << 20


def _companions_of(model: Checkpoint, also: Sequence[str] = ()) -> Carried:
    """With those that its family keeps in subfolders, whose weights are not the model's."""
    files = carried(model.folder, also)
    for name in (name for family in families_of(model) for name in family.subfolders):
        if inner := optional_subfolder(model.folder, name):
            own = carried(inner) | ({CONFIG: (inner, CONFIG)} if CONFIG in inner.names() else {})
            files |= {f"{name}/{path}": file for path, file in own.items()}
    outdated = {posixpath.basename(str(file)) for file in model.files}  # Its code may name them.
    if model.config and not (stated_in(model.config) or any(map(is_activation_scale, model))):
        outdated.update([*SETTINGS_FILES, "quantization_config.json"])  # They describe no tensor.
    return {path: file for path, file in files.items() if path not in outdated}


def copy_files(files: Carried, target: OutputPath, config: Mapping[str, Any] | None) -> None:
    """Also writes `config` as config.json."""
    for path, (folder, name) in files.items():
        file = open_file(folder, name)
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        with (target / path).open("xb") as copy:
            for offset in range(0, file.size, _CHUNK_BYTES):
                copy.write(file.read(offset, _CHUNK_BYTES))
    if config is not None:
        write_json(target / CONFIG, config)


def left_behind(folder: Folder, written: list[str]) -> Iterator[Note]:
    """Opening has listed the weights that are not the model's."""
    for name in sorted(set(folder.names()).difference(written, [SUMS_NAME])):
        if not (name.startswith(".") or name.endswith(weight_suffixes()) or ".index." in name):
            yield Note("ignored_file", name, "not copied, since the model does not name it")


def write_folders(
    checkpoint: Checkpoint,
    target: OutputPath,
    write_model: Callable[[Checkpoint, Carried, OutputPath], None],
) -> None:
    """`write_model` writes one model, with its config and companions, into a folder that exists."""
    if exports := exports_in(checkpoint):
        name, _, difference = exports[0]
        text = f"{checkpoint.source} is {name}, but the output is not: {difference}"
        warnings.warn(text, stacklevel=2)
    if not isinstance(checkpoint, Pipeline):
        _check_writable(checkpoint)
        write_model(checkpoint, _companions_of(checkpoint), target)
        return
    components = checkpoint.components()
    refuse_if(
        [quote(name) for name in checkpoint if name.partition(".")[0] not in components],
        f"these names of {checkpoint.source} start with no component, so they have no folder",
    )
    for component in components.values():
        _check_writable(component)
    shared = carried(checkpoint.folder).items()
    own = {path: file for path, file in shared if path.partition("/")[0] not in checkpoint.classes}
    copy_files(own, target, None)
    write_json(target / INDEX, checkpoint.index())
    for name in checkpoint.weightless:
        folder = checkpoint.folder.subfolder(name)
        files = carried(folder, _code_of(checkpoint, name)) if files_in(folder) else {}
        if config := checkpoint.configs.get(name):  # It may have been inferred.
            files.pop(SCHEDULER_CONFIG, None)
            (target / name).mkdir()
            write_json(target / name / SCHEDULER_CONFIG, config)
        copy_files(files, target / name, None)
    for name, component in components.items():
        (target / name).mkdir()
        write_model(component, _companions_of(component, _code_of(checkpoint, name)), target / name)


def _code_of(pipeline: Pipeline, component: str) -> list[str]:
    """Where the index names no library for it, it names a file in the component's folder."""
    return [f"{(pipeline.config or {})[component][0]}.py"]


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
    checkpoint = in_usual_form(checkpoint)
    if not _adapter_configs(checkpoint):
        try:
            refuse_unapplied_adapter(checkpoint, [])
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. Only `shardload merge` writes the two as one"
            ) from None
    floats = None if dtype is None or str(dtype).strip().lower() == "auto" else float_element(dtype)
    if floats:  # Casting the scales of a quantized model would change it.
        checkpoint = per_component(checkpoint, dequantized)
    if not checkpoint:
        raise CheckpointError(f"no tensor of {checkpoint.source} is left to write")
    total = sum(stored_bytes(value, floats) for value in checkpoint.values())
    advance = counting(progress, total)

    def write_model(model: Checkpoint, companions: Carried, folder: OutputPath) -> None:
        config, adapter = model.config or {}, _adapter_configs(model)
        companions |= {name: (model.folder, name) for name in adapter}
        copy_files(companions, folder, _stating(model.config, floats))
        if adapter:  # PEFT reads no shards.
            path = folder / PEFT_FILES[0]
            write_file(path, model, metadata=model.metadata, floats=floats, advance=advance)
            return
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
    return files, [*notes, *left_behind(checkpoint.folder, files)]


def _adapter_configs(model: Checkpoint) -> list[str]:
    """Those beside it, if it is an adapter."""
    names = [posixpath.basename(str(file)) for file in model.files]
    if set(names) <= set(PEFT_FILES) or not (model.config or any(map(has_model_stem, names))):
        return [name for name in config_names() if name in model.folder.names()]
    return []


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
