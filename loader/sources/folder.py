"""Reading from a folder of any source."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource, Folder, read_whole
from shardload.loader.core.jsonfile import JsonObject, read_json
from shardload.loader.core.limits import MAX_INDEX_BYTES
from shardload.loader.sources.local import LocalFile

_MEMORY_FOLDER = "/dev/shm"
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


def subfolders_of(folder: Folder) -> list[str]:
    """Their names, sorted. A source without a `path` has none, unless it has `subfolders`."""
    if folder.path is not None:
        return sorted(path.name for path in folder.path.glob("*") if os.path.isdir(path))
    return sorted(getattr(folder, "subfolders", list)())


def name_within(folder: Folder, file: ByteSource) -> str:
    return str(Path(str(file)).relative_to(folder.path or str(folder)))


@contextmanager
def as_path(folder: Folder, names: Sequence[str]) -> Iterator[Path]:
    """A path with those of the small files that exist, for a library that reads only paths."""
    folder.fetch(names)
    files = {name: folder.file(name) for name in set(names).intersection(folder.names())}
    places = {file.path if isinstance(file, LocalFile) else None for file in files.values()}
    if folder.path is not None and places == {folder.path.absolute() / name for name in files}:
        yield folder.path
        return
    with in_memory({name: read_whole(f, MAX_INDEX_BYTES) for name, f in files.items()}) as path:
        yield path


@contextmanager
def in_memory(files: Mapping[str, bytes]) -> Iterator[Path]:
    """A folder of links to this process's memory. It needs no room on any disk."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(_temporary_folder()))
        for name, data in files.items():
            memory = stack.enter_context(open(os.memfd_create("shardload"), "wb"))
            memory.write(data)
            memory.flush()
            (folder / Path(name).name).symlink_to(f"/proc/self/fd/{memory.fileno()}")
        yield folder


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    for place in (_MEMORY_FOLDER, None):
        with suppress(OSError):
            return tempfile.TemporaryDirectory(dir=place)
    raise CheckpointError(
        f"no temporary folder can be made, not even in {_MEMORY_FOLDER}; "
        "set TMPDIR to a folder that you may write to"
    )
