"""Files on this machine's file systems. None is held open between uses."""

from __future__ import annotations

import os
import stat
import unicodedata
import urllib.parse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import read_range
from shardload.loader.sources.options import HubOptions


class Identity(NamedTuple):
    """Tells an unchanged file from one that was replaced or rewritten under the same path."""

    device: int
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> Identity:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True, slots=True, eq=False)
class LocalFile:
    """A file as it was when its header was read."""

    path: Path
    identity: Identity

    @classmethod
    def at(cls, path: Path) -> LocalFile:
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        return cls(path.absolute(), Identity.of(status))

    def __str__(self) -> str:
        return str(self.path)

    def key(self) -> Identity:
        """Without the path: the Hub's snapshots link to one file where it has not changed."""
        return self.identity

    @property
    def size(self) -> int:
        return self.identity.size

    def read(self, offset: int, length: int) -> bytes:
        with self.opened() as descriptor:
            return read_range(descriptor, offset, min(length, self.size - offset))

    @contextmanager
    def opened(self) -> Iterator[int]:
        try:
            # O_NONBLOCK: a pipe that has taken the file's place must not hang the load.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                self._require_unchanged(os.fstat(descriptor))
                os.set_blocking(descriptor, True)
                yield descriptor
                self._require_unchanged(self.path.stat())
            finally:
                os.close(descriptor)
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _require_unchanged(self, status: os.stat_result) -> None:
        if Identity.of(status) != self.identity:
            raise CheckpointError(
                f"{self.path} changed after its header was read; "
                "load again when nothing is writing to it"
            )


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in os.scandir(self.path) if not entry.is_dir())
        except OSError as error:
            raise unreadable(self.path, error) from None

    def subfolder(self, name: str) -> LocalFolder:
        return LocalFolder(self.path / name)

    def fetch(self, names: Sequence[str]) -> None:
        pass

    def file(self, name: str) -> LocalFile:
        return LocalFile.at(self.path / name)


def locate(name: str, options: HubOptions) -> tuple[LocalFolder, str | None] | None:
    for path in _spellings(name):
        if os.path.isdir(path):
            return LocalFolder(path.absolute()), None
        if os.path.lexists(path):
            return LocalFolder(path.absolute().parent), path.name
    return None


def _spellings(typed: str) -> list[Path]:
    """The path as typed, then as shells, file managers and other systems would have meant it."""
    path = typed
    if path.startswith("file://"):
        path = urllib.parse.unquote(path.removeprefix("file://").removeprefix("localhost"))
    forms = [typed, os.path.expanduser(path), os.path.expanduser(path.replace("\\", "/"))]
    forms += [unicodedata.normalize(form, forms[-1]) for form in ("NFC", "NFD")]
    return [Path(form) for form in forms]


def unreadable(path: Path, error: OSError) -> CheckpointError:
    if not isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} cannot be read: {error.strerror or error}")
    cause = "is a link to a file that is missing" if path.is_symlink() else "is missing"
    return CheckpointError(f"{path} {cause}; download or copy it again")
