"""Writing any checkpoint as a folder of indexed safetensors."""

import os
from collections.abc import Callable
from pathlib import Path

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import ElementType, float_element
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.formats.pipeline import per_component
from shardload.loader.quantized import dequantized
from shardload.loader.writing.companions import copy_companions, copy_subfolders
from shardload.loader.writing.output import atomic_folder, files_under
from shardload.loader.writing.pipeline import write_folders
from shardload.loader.writing.safetensors import counting, stored_bytes, write_shards


def save(
    checkpoint: Checkpoint,
    output: str | os.PathLike[str],
    dtype: torch.dtype | str | None,
    max_shard_bytes: int | None,
    overwrite: bool,
    progress: Callable[[int, int], None] | None,
) -> list[str]:
    """See `Checkpoint.save`."""
    floats = None if dtype is None or str(dtype).strip().lower() == "auto" else float_element(dtype)
    if floats:  # Casting the scales of a quantized model would change it.
        checkpoint = per_component(checkpoint, dequantized)
    if not checkpoint:
        raise CheckpointError(f"no tensor of {checkpoint.source} is left to write")
    total = sum(stored_bytes(value, floats) for value in checkpoint.values())
    advance = counting(progress, total)

    def write_model(model: Checkpoint, folder: Path) -> None:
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

    inputs = checkpoint.files
    with atomic_folder(output, overwrite=overwrite, inputs=inputs, needed_bytes=total) as draft:
        write_folders(checkpoint, draft, write_model)
        return files_under(draft)


def _stating(config: JsonObject | None, floats: ElementType | None) -> JsonObject | None:
    """`config` with the new dtype, under the keys that it uses for one."""
    if config is None or floats is None:
        return config
    return config | {key: floats.name for key in ("dtype", "torch_dtype") if key in config}
