"""A cheap hash that tells, as a best effort, whether ranks see the same checkpoint."""

import hashlib
import json

from shardload._engine import ReadPath
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.files import ByteSource
from shardload.loader.core.keys import floats_in
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.engine.gather import gather
from shardload.loader.sources.folder import is_description
from shardload.loader.sources.local import LocalFile
from shardload.loader.sources.remote.file import RemoteFile
from shardload.loader.system.host_memory import machine_id

SAMPLES_PER_FILE = 64
SAMPLE_BYTES = 4096


def fingerprint(checkpoint: Checkpoint, by_inode: bool = False) -> str:
    """Covers the config, names, shapes, dtypes, scales, and the ETag or samples of each file.

    `by_inode` reads no local file, and so tells the copies of one apart.
    """
    # Keys such as `_name_or_path` say where a copy came from, not what it is.
    config = {k: v for k, v in (checkpoint.config or {}).items() if not k.startswith("_")}
    tensors = sorted(
        f"{name}{t.shape}{t.element.code}{_scales(t)}" for name, t in checkpoint.tensors.items()
    )
    digest = hashlib.sha256(json.dumps([config, tensors], sort_keys=True, default=str).encode())
    for file in _files_in_use(checkpoint):
        if isinstance(file, RemoteFile) and file.pin().etag:
            digest.update(repr(file.pin()).encode())
            continue
        if isinstance(file, LocalFile) and by_inode:
            digest.update(repr((machine_id(), file.identity)).encode())
            continue
        spacing = max(file.size // SAMPLES_PER_FILE // SAMPLE_BYTES, 1) * SAMPLE_BYTES
        offsets = range(0, file.size, spacing)
        samples = [(offset, 0, 1, min(SAMPLE_BYTES, file.size - offset)) for offset in offsets]
        # Directly: a lone page in the cache would keep the load from reading a huge one there.
        digest.update(gather(file, samples, ReadPath.DIRECT))
    return digest.hexdigest()


def _files_in_use(checkpoint: Checkpoint) -> list[ByteSource]:
    """A shard whose tensors are all ignored may be in the cache of one machine only."""
    used = {part.file for value in checkpoint.tensors.values() for part in value.stored_parts()}
    direct = used.issubset(checkpoint.files)  # Else tensors lie within archives.
    return [f for f in checkpoint.files if f in used or not direct or is_description(str(f))]


def _scales(value: LazyTensor) -> list[float]:
    """An adapter's scale and alpha need not come from any file."""
    return [] if isinstance(value, Stored) else list(floats_in(value.key()))
