"""Files on this machine's file systems. None is held open between uses."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardload._engine import birth_ns
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource, read_range
from shardload.loader.storage.paths import HubOptions, is_address, spellings


class Identity(NamedTuple):
    """Tells an unchanged file from one that was replaced or rewritten under the same path."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """Archives restore the time above, and inodes are used again. This one cannot be set."""

    @classmethod
    def of(cls, status: os.stat_result) -> Identity:
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(status.st_dev, status.st_ino, status.st_size, *times)


@dataclass(frozen=True, slots=True, eq=False)
class LocalFile(ByteSource):
    """A file as it was when its header was read."""

    path: Path
    identity: Identity
    born_ns: int | None = None

    @classmethod
    def at(cls, path: Path) -> LocalFile:
        try:
            status = path.stat()
        except OSError as error:
            raise unreadable(path, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        return cls(path.absolute(), Identity.of(status), birth_ns(path))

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
        now = Identity.of(status)
        # chmod and link move the change time too. Unlike a new file, they leave the time of birth.
        if now != self.identity and (
            now._replace(changed_ns=self.identity.changed_ns) != self.identity
            or birth_ns(self.path) != self.born_ns
        ):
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
            return sorted(entry.name for entry in os.scandir(self.path) if not _is_dir(entry))
        except OSError as error:
            raise unreadable(self.path, error) from None

    def subfolder(self, name: str) -> LocalFolder:
        return LocalFolder(self.path / name)

    def fetch(self, names: Sequence[str]) -> None:
        pass

    def file(self, name: str) -> LocalFile:
        return LocalFile.at(self.path / name)


def _is_dir(entry: os.DirEntry[str]) -> bool:
    """A link that cannot be followed counts as a file, and is an error only if it is needed."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def locate(name: str, options: HubOptions) -> tuple[LocalFolder, str | None] | None:
    paths = [] if is_address(name) else spellings(name)
    for path in paths:
        if os.path.isdir(path):
            return LocalFolder(path.absolute()), None
        if os.path.lexists(path):
            return LocalFolder(path.absolute().parent), path.name
    for path in paths:
        # Where the working directory is closed to us, a relative name may still be a Hub id.
        if path.is_absolute() or os.path.exists("."):
            refuse_if_forbidden(path)
    return None


def refuse_if_forbidden(path: Path) -> None:
    """What lies in a folder that we may not enter would else seem not to exist."""
    with suppress(OSError, ValueError):
        try:
            path.stat()
        except PermissionError as error:
            raise unreadable(path, error) from None


def unreadable(path: Path, error: OSError) -> CheckpointError:
    if isinstance(error, PermissionError):
        cure = "check the permissions of it and of the folders above it"
        return CheckpointError(f"{path} cannot be read: permission denied; {cure}")
    if not isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} cannot be read: {error.strerror or error}")
    cause = "is a link to a file that is missing" if os.path.islink(path) else "is missing"
    return CheckpointError(f"{path} {cause}; download or copy it again")
