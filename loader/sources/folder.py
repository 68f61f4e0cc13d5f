"""Reading from a folder of any source."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shardload.loader.core.errors import UsageError
from shardload.loader.core.files import ByteSource, Folder, read_whole
from shardload.loader.core.jsonfile import JsonObject, read_json
from shardload.loader.core.limits import MAX_INDEX_BYTES
from shardload.loader.sources.local import LocalFile

_DESCRIPTION_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".jinja", ".model")


def is_description(name: str) -> bool:
    """Whether it is a config, an index or part of a tokenizer, rather than a file of tensors."""
    return name.lower().endswith(_DESCRIPTION_SUFFIXES)


def is_on_disk(folder: Folder, name: str) -> bool:
    return folder.path is not None and os.path.exists(folder.path / name)


def open_file(folder: Folder, name: str) -> ByteSource:
    folder.fetch([name])
    return folder.file(name)


def read_optional_json(folder: Folder, name: str) -> JsonObject | None:
    return read_json(open_file(folder, name)) if name in folder.names() else None


def require_path(folder: Folder, job: str) -> Path:
    """For a job that works only on this machine's file systems."""
    if folder.path is None:
        raise UsageError(f"{job} needs the files of {folder} on this machine; copy them here")
    return folder.path


@contextmanager
def on_disk(folder: Folder, names: Sequence[str]) -> Iterator[Path]:
    """A path with those of the small files that exist, for a library that reads only paths."""
    folder.fetch(names)
    files = {name: folder.file(name) for name in set(names).intersection(folder.names())}
    if folder.path is not None and all(isinstance(file, LocalFile) for file in files.values()):
        yield folder.path
        return
    with tempfile.TemporaryDirectory() as copy:
        for name, file in files.items():
            Path(copy, Path(name).name).write_bytes(read_whole(file, MAX_INDEX_BYTES))
        yield Path(copy)
