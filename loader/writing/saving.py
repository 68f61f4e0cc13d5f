"""Writing any checkpoint as a folder of indexed safetensors."""

import os
from collections.abc import Callable, Iterator

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import ElementType, float_element
from shardload.loader.core.errors import CheckpointError, quote_some
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import names_in
from shardload.loader.formats.layout import WEIGHTS_KEY
from shardload.loader.formats.pipeline import per_component
from shardload.loader.quantized import dequantized
from shardload.loader.writing.companions import copy_companions, copy_subfolders
from shardload.loader.writing.output import atomic_folder, files_under
from shardload.loader.writing.pipeline import write_folders
from shardload.loader.writing.safetensors import counting, stored_bytes, write_shards
from shardload.loader.writing.targets import Target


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

    def write_model(model: Checkpoint, folder: Target) -> None:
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
