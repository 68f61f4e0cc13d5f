"""Files of torch.save, read without torch and without running anything that they name."""

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.core.report import Note
from shardload.loader.core.values import Stored
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC
from shardload.loader.formats.torch_file.containers import LEGACY_MAGIC, read_legacy, read_zip
from shardload.loader.formats.torch_file.pickles import Budget, Damaged
from shardload.loader.formats.torch_file.tensors import Unsupported, view_of
from shardload.loader.formats.torch_file.weights import find_weights

SNIFFED_BYTES = 512
"""How much of a file's start tells its format."""

_LEGACY_MAGICS = (LEGACY_MAGIC.to_bytes(10, "little"), str(LEGACY_MAGIC).encode())
_PACKED = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}
_TAR_MAGIC_AT = 257


def read_weights(
    file: ByteSource, start: bytes, key: str | None
) -> tuple[dict[str, Stored], list[Note], dict[str, str]] | None:
    """The weights, what lay beside them, and why each weight that is not plain cannot be read.

    None if `start` is not that of a torch file.
    """
    if start.startswith(ZIP_MAGIC):
        read_container = read_zip
    elif any(magic in start[:32] for magic in _LEGACY_MAGICS):
        read_container = read_legacy
    else:
        _refuse_lookalike(file, start)
        return None
    budget = Budget(file)
    cure = "download or copy it again"
    try:
        root, locate = read_container(file, budget)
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
    return tensors, notes, unreadable


def _refuse_lookalike(file: ByteSource, start: bytes) -> None:
    packing = next((name for magic, name in _PACKED.items() if start.startswith(magic)), None)
    if packing or start[_TAR_MAGIC_AT:].startswith(b"ustar"):
        raise CheckpointError(
            f"{file} is a {packing or 'tar'} archive; unpack it, and give the checkpoint in it"
        )
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise CheckpointError(f"{file} is a plain pickle; write the weights with torch.save")
