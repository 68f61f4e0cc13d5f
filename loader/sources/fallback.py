"""A cached copy that stands in for a server that did not answer, and so may be out of date.

A load takes it with a warning, since a job should start while the server is down. A reload
refuses it: it is asked for the newest weights, and has working ones.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import Folder
from shardload.loader.core.report import Note
from shardload.loader.sources.local import LocalFolder

_allowed = ContextVar("fallback_allowed", default=True)


@dataclass(frozen=True)
class _Fallback(LocalFolder):
    warning: Note

    def subfolder(self, name: str) -> "_Fallback":
        return _Fallback(self.path / name, self.warning)


def fall_back(path: Path, source: str, doubt: str, cure: str) -> Folder:
    if not _allowed.get():
        raise CheckpointError(f"{source} is not reloaded: {doubt}; try again later, or {cure}")
    return _Fallback(path, Note("warning", source, f"{doubt}; it is used all the same"))


def fallback_notes(folder: Folder) -> list[Note]:
    return [folder.warning] if isinstance(folder, _Fallback) else []


@contextmanager
def refusing_fallbacks() -> Iterator[None]:
    before = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(before)
