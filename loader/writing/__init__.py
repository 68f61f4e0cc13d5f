"""Writing checkpoints: in bounded memory, and whole or not at all."""

import os
from collections.abc import Callable

import torch

from shardload.loader.checkpoint import Checkpoint
from shardload.loader.dtypes import ElementType, float_element
from shardload.loader.errors import CheckpointError
from shardload.loader.jsonfile import JsonObject
from shardload.loader.quantized import dequantized
from shardload.loader.writing.companions import copy_companions
from shardload.loader.writing.output import atomic_folder
from shardload.loader.writing.safetensors import stored_bytes, write_shards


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
    if floats:
        checkpoint = dequantized(checkpoint)  # Casting its scales instead would change the model.
    if not checkpoint:
        raise CheckpointError(f"no tensor of {checkpoint.source} is left to write")
    total, done = sum(stored_bytes(value, floats) for value in checkpoint.values()), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, total)

    inputs = checkpoint.files
    with atomic_folder(output, overwrite=overwrite, inputs=inputs, needed_bytes=total) as draft:
        copy_companions(checkpoint.folder, draft, _stating(checkpoint.config, floats))
        write_shards(
            draft,
            checkpoint,
            max_shard_bytes=max_shard_bytes,
            metadata=checkpoint.metadata,
            floats=floats,
            advance=advance,
        )
        return sorted(str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file())


def _stating(config: JsonObject | None, floats: ElementType | None) -> JsonObject | None:
    """`config` with the new dtype, under the keys that it uses for one."""
    if config is None or floats is None:
        return config
    return config | {key: floats.name for key in ("dtype", "torch_dtype") if key in config}
