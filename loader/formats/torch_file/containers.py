"""The two layouts of torch.save. Each gives the saved object, and a way to find its storages."""

import functools
import zlib
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote, quote_some
from shardload.loader.core.files import ByteSource
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC, Archive
from shardload.loader.formats.torch_file.pickles import (
    MAX_PICKLE_BYTES,
    Budget,
    Damaged,
    EndedEarly,
    Persistent,
    Pickle,
    read_pickle,
)
from shardload.loader.formats.torch_file.tensors import Locate, Storage, Unsupported, storage_of

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

_LEGACY_VERSION = 1001
_COUNT_BYTES = 8
_FIRST_WINDOW_BYTES = 1 << 18


def read_container(file: ByteSource, start: bytes, budget: Budget) -> tuple[Any, Locate]:
    return (read_zip if start.startswith(ZIP_MAGIC) else _read_legacy)(file, budget)


def read_zip(file: ByteSource, budget: Budget) -> tuple[Any, Locate]:
    archive = Archive(file)
    pickles = [name for name in archive.members if f"/{name}".endswith("/data.pkl")]
    if len(pickles) != 1:
        raise CheckpointError(
            f"{file} is a zip of {quote_some(archive.members, 4)}, not one file of torch.save; "
            "unpack it, and give the checkpoint in it"
        )
    top = pickles[0].removesuffix("data.pkl")
    if f"{top}constants.pkl" in archive.members:
        raise CheckpointError(f"{file} is a TorchScript program; save its state_dict() instead")
    if f"{top}byteorder" in archive.members:
        _require_little_endian(file, archive.read(f"{top}byteorder", 64).strip() == b"little")
    data = archive.read(pickles[0], MAX_PICKLE_BYTES)
    if archive.members[pickles[0]].CRC not in (0, zlib.crc32(data)):  # torch may leave it at 0.
        raise Damaged("its pickle does not match its checksum")

    @functools.cache
    def locate(storage: Storage) -> tuple[ByteSource, int]:
        name = f"{top}data/{storage.key}"
        if name not in archive.members:
            raise Damaged(f"its storage {quote(name)} is missing")
        if (size := archive.members[name].file_size) != storage.nbytes:
            raise Damaged(f"its storage {quote(name)} has {size:,} bytes, not {storage.nbytes:,}")
        return archive.locate(name)

    return read_pickle(data, 0, budget).value, locate


def _read_legacy(file: ByteSource, budget: Budget) -> tuple[Any, Locate]:
    """Five pickles, then for each storage its element count and its bytes."""
    magic, version, system, content, keys = _leading_pickles(file, budget)
    if (magic.value, version.value) != (LEGACY_MAGIC, _LEGACY_VERSION):
        raise Damaged("it has an unknown version of the format before torch 1.6")
    if not isinstance(system.value, dict) or not isinstance(keys.value, list):
        raise Damaged("its header is invalid")
    _require_little_endian(file, system.value.get("little_endian") is True)
    storages: dict[str, Storage] = {}
    for reference in content.references:
        match reference:
            case Persistent(("storage", *_)):  # Others hold the source code of a module's class.
                try:
                    storage = storage_of(reference)
                except Unsupported as problem:
                    raise CheckpointError(f"a tensor of {file} {problem}") from None
                storages.setdefault(storage.key, storage)
    starts, position = {}, keys.end
    for key in keys.value:
        if not isinstance(key, str) or key not in storages:
            raise Damaged("it lists a storage that nothing uses")
        starts[key] = position + _COUNT_BYTES
        position = starts[key] + storages[key].nbytes
    if position > file.size:
        raise Damaged(f"it is truncated, with {file.size:,} of {position:,} bytes")

    @functools.cache
    def locate(storage: Storage) -> tuple[ByteSource, int]:
        if storage.key not in starts or storage.nbytes != storages[storage.key].nbytes:
            raise Damaged(f"its storage {quote(storage.key)} is missing")
        start = starts[storage.key]
        count = int.from_bytes(file.read(start - _COUNT_BYTES, _COUNT_BYTES), "little")
        if count * storages[storage.key].element.size != storage.nbytes:
            raise Damaged(f"its storage {quote(storage.key)} has another size than declared")
        return file, start

    return content.value, locate


def _leading_pickles(file: ByteSource, budget: Budget) -> list[Pickle]:
    """Nothing says where they end, so a growing part of the file is tried."""
    pickles: list[Pickle] = []
    data = file.read(0, _FIRST_WINDOW_BYTES)
    while len(pickles) < 5:
        try:
            pickles.append(read_pickle(data, pickles[-1].end if pickles else 0, budget))
        except EndedEarly:
            if len(data) >= file.size:
                raise
            if len(data) >= MAX_PICKLE_BYTES:
                raise CheckpointError(
                    f"the pickle of {file} passes the limit of {MAX_PICKLE_BYTES:,} bytes"
                ) from None
            data = file.read(0, min(4 * len(data), MAX_PICKLE_BYTES))
    return pickles


def _require_little_endian(file: ByteSource, is_little: bool) -> None:
    if not is_little:
        raise CheckpointError(f"{file} is big-endian; load it with torch and save it again")
