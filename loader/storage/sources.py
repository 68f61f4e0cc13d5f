"""Which source a name such as a path or a Hub id belongs to, and reading from its folder.

A source is a module with `locate(name, options)`, and an entry in `SOURCES`. `locate` gives a
`Folder` (core/files.py) with the file in it that the name leads to, if it leads to one. It gives
None to leave the name to the sources after it.
"""

import importlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from shardload.loader.core.config import JsonObject, read_json
from shardload.loader.core.errors import MAX_INDEX_BYTES, CheckpointError, UsageError, quote
from shardload.loader.core.files import ByteSource, Folder, read_whole
from shardload.loader.core.host import memory_file
from shardload.loader.core.report import Note
from shardload.loader.storage.local import LocalFile, LocalFolder
from shardload.loader.storage.paths import BUCKET_SCHEME, HubOptions, is_address

_allowed = ContextVar("fallback_allowed", default=True)


@dataclass(frozen=True)
class _Fallback(LocalFolder):
    """A cached copy that is used when its server does not answer, and so may be out of date.

    A load takes it with a warning, since a job should start while the server is down. A reload
    refuses it: it is asked for the newest weights, and has working ones.
    """

    warning: Note

    def subfolder(self, name: str) -> "_Fallback":
        return _Fallback(self.path / name, self.warning)


def fall_back(path: Path, source: str, warning: str, cure: str) -> Folder:
    if not _allowed.get():
        raise CheckpointError(f"{source} is not reloaded: {warning}; try again later, or {cure}")
    return _Fallback(path, Note("warning", source, f"{warning}; it is used all the same"))


def fallback_notes(folder: Folder) -> list[Note]:
    return [folder.warning] if isinstance(folder, _Fallback) else []


@contextmanager
def refusing_fallbacks() -> Iterator[None]:
    before = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(before)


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
    if folder.path is not None and not hasattr(folder, "subfolders"):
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
    """A folder of links to this process's memory. It needs no disk space."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(_temporary_folder()))
        for name, data in files.items():
            memory = stack.enter_context(open(memory_file("shardload"), "wb"))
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


_LOCAL = "shardload.loader.storage.local"
_FILE_NAME = r".*\.(safetensors|json|bin|pt|pth|ckpt|tar|gguf)$"

SOURCES = {
    _LOCAL: r"(?s).+",
    # A mistyped file name is not sent to the Hub. But GGUF models are named by their file.
    "shardload.loader.storage.hub": (
        rf"(?a)(?!{_FILE_NAME})(https://huggingface\.co/)?\w[\w.-]*(/\w[\w.-]*)?/?"
        r"|(https://huggingface\.co/)?(\w[\w.-]*/){2}(\w[^/]*/)*\w[^/]*\.gguf(\?download=true)?"
        r"|hf://.*"
    ),
    "shardload.loader.storage.remote_folder": rf"(?s)({BUCKET_SCHEME}|(?i:https?)://).*",
}
"""Each module, and the names for which it is imported and asked. They are asked in this order."""


class _Source(Protocol):
    def locate(self, name: str, options: HubOptions) -> tuple[Folder, str | None] | None: ...


def locate(source: str | os.PathLike[str], options: HubOptions) -> tuple[Folder, str | None]:
    """The folder that `source` names, and the file in it if it names one."""
    if unknown := options.keys() - HubOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    typed = os.fspath(source)
    unquoted = typed.strip().strip("'\"")
    if not unquoted:
        raise UsageError("the source is empty; give a folder, a file or a Hub id")
    for module in SOURCES if isinstance(source, str) else [_LOCAL]:
        for name in dict.fromkeys((typed, unquoted)):
            if re.fullmatch(SOURCES[module], name):
                place: _Source = importlib.import_module(module)
                if found := place.locate(name, options):
                    return found
    cause = "is an address that no source reads" if is_address(typed) else "does not exist"
    if is_address(typed) and not isinstance(source, str):
        raise UsageError(f"{quote(typed)} is an address; give it as a string, not as a Path")
    raise CheckpointError(f"{quote(typed)} {cause}; give a folder, a file or a Hub id")


def file_at(place: str | os.PathLike[str]) -> ByteSource:
    """One file, by its path or its address."""
    if not is_address(os.fspath(place)):
        return LocalFile.at(Path(os.path.expanduser(place)))
    folder, name = locate(place, {})
    if name is None:
        raise UsageError(f"{folder} is a folder; give the address of a file")
    return open_file(folder, name)
