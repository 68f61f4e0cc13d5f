"""A model in an object store, for an engine that reads its config and tokenizer from a folder.

The folder gets the model's metadata: its small files, the headers of its safetensors files, from
which engines learn the dtype and the quantized layers, and the names of its torch files. No reader
takes any of these for weights.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.waiting import in_parallel
from shardload.loader.formats.weight_files import path_inside
from shardload.loader.storage.paths import BUCKET_SCHEME
from shardload.loader.storage.sources import locate

ADDRESSES = "addresses"
"""The loader's option that leads from each such folder back to its model."""

MAX_FILE_BYTES = 256 << 20
_SMALL_FILE = re.compile(r"[^.].*\.(json|jinja|txt|py|tiktoken|model(\.v\d+)?|spm|vocab|codes)")
_REQUESTS_AT_ONCE = 16


def is_in_store(name: object) -> bool:
    return isinstance(name, str) and bool(re.match(BUCKET_SCHEME, name))


def cache_metadata(address: str) -> str:
    """The path of a folder that has the metadata of the model at `address`."""
    folder, named = locate(address, {})
    if named:
        raise UsageError(f"{quote(address)} is a file; give the folder that has its config.json")
    wanted = list(_files(folder))

    def fetch(entry: tuple[str, bool]) -> bytes:
        name, is_weights = entry
        if is_weights and not name.endswith(".safetensors"):
            return b""
        return _content(folder.file(name), header_only=is_weights)

    contents = in_parallel(fetch, wanted, _REQUESTS_AT_ONCE)
    # Engines key their compiled code by this path. Another version of the files gets another.
    digest = hashlib.sha256(address.rstrip("/").encode())
    for (name, _), content in zip(wanted, contents, strict=True):
        digest.update(f"\0{name}\0{len(content)}\0".encode() + content)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    label = re.sub(r"[^\w-]", "_", address.rstrip("/").rpartition("/")[2])[:64]
    cached = cache / "shardload/outlines" / f"{label}-{digest.hexdigest()[:24]}"
    try:
        cached.mkdir(0o700, parents=True, exist_ok=True)
        for (name, _), content in zip(wanted, contents, strict=True):
            (cached / name).parent.mkdir(parents=True, exist_ok=True)
            draft = cached / f".{os.urandom(8).hex()}"  # Several servers may be starting.
            draft.write_bytes(content)
            draft.replace(cached / name)
    except OSError as error:
        raise CheckpointError(
            f"cannot keep the config and the tokenizer of {address} in {cached}: "
            f"{error.strerror}; set XDG_CACHE_HOME to a folder that can be written"
        ) from None
    return str(cached)


def _files(folder: Folder) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is of weights that the plugin will read."""
    names = [name for name in folder.names() if path_inside(folder, name) == name]
    for name in names:
        is_weights = name.endswith((".safetensors", ".bin", ".pt"))
        if is_weights or _SMALL_FILE.fullmatch(name):
            yield name, is_weights
    # Engines read the pooling heads of sentence-transformers by themselves.
    for path in _module_folders(folder) if "modules.json" in names else ():
        inner = (f"{path}/{name}" for name in folder.subfolder(path).names())
        yield from ((name, False) for name in inner if path_inside(folder, name) == name)


def _module_folders(folder: Folder) -> list[str]:
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        modules = json.loads(_content(folder.file("modules.json")))
        paths = {path_inside(folder, m["path"]) for m in modules if "Transformer" not in m["type"]}
        return sorted(filter(None, paths))
    return []  # The engine reports what is wrong with the file.


def _content(file: ByteSource, header_only: bool = False) -> bytes:
    size = file.size
    if header_only and size >= 8:
        size = min(size, 8 + int.from_bytes(file.read(0, 8), "little"))
    if size > MAX_FILE_BYTES:
        part = "a header" if header_only else "a size"
        raise CheckpointError(
            f"{file} has {part} of {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}; "
            "if it is not part of the model, move it out of the folder"
        )
    return bytes(file.read(0, size))
