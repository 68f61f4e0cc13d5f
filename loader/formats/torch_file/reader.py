"""From a torch file to its tensors, through its container and its pickle."""

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.formats.shard import Shard
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC
from shardload.loader.formats.torch_file.containers import LEGACY_MAGIC, read_container
from shardload.loader.formats.torch_file.pickles import Budget, Damaged
from shardload.loader.formats.torch_file.tensors import Unsupported, view_of
from shardload.loader.formats.torch_file.weights import find_weights

_LEGACY_MAGICS = (LEGACY_MAGIC.to_bytes(10, "little"), str(LEGACY_MAGIC).encode())


def is_torch_file(start: bytes) -> bool:
    return start.startswith(ZIP_MAGIC) or any(magic in start[:32] for magic in _LEGACY_MAGICS)


def read_shard(file: ByteSource, start: bytes, key: str | None) -> Shard | None:
    if not is_torch_file(start):
        return None
    budget = Budget(file)
    cure = "download or copy it again"
    try:
        root, locate = read_container(file, start, budget)
        calls, notes = find_weights(root, key, file, budget)
    except Damaged as fault:
        raise CheckpointError(f"{file} is damaged: {fault}; {cure}") from None
    tensors, unreadable = {}, {}
    for name, call in calls.items():
        try:
            tensors[name] = view_of(call, locate)
        except Unsupported as problem:
            unreadable[name] = str(problem)
        except Damaged as fault:
            raise CheckpointError(f"{quote(name)} in {file} is damaged: {fault}; {cure}") from None
    return Shard(file, tensors, notes=notes, unreadable=unreadable)
