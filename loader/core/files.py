"""Sources of byte ranges. None is held open between uses."""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from shardload.loader.core.errors import CheckpointError

READ_PATH_VARIABLE = "SHARDLOAD_READ_PATH"

_LFS_POINTER = b"version https://git-lfs"


Filler = Callable[[int, memoryview], object]
"""Fills a whole buffer with the bytes from an offset on, or raises.

Several threads call it at once, and it must not keep the buffer.
"""

Access = int | memoryview | Filler
"""A file descriptor, the bytes themselves, or a way to ask for them."""


class ByteSource(Protocol):
    """Where stored tensors lie. It is hashable, and `str` names it in messages."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes:
        """Exactly that range, or as much of it as lies within `size`."""

    def opened(self) -> AbstractContextManager[Access]:
        """How the engine gets the bytes. Raises if they changed, on entry or exit."""


@dataclass(frozen=True, eq=False)
class InMemory:
    """A `ByteSource` over contiguous memory."""

    name: str
    memory: memoryview

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return self.memory.nbytes

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self.memory.cast("B")[offset : offset + length])

    def opened(self) -> AbstractContextManager[memoryview]:
        return nullcontext(self.memory)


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


def read_whole(file: ByteSource, max_bytes: int) -> bytes:
    if file.size > max_bytes:
        raise CheckpointError(f"{file} has {file.size:,} bytes; the limit is {max_bytes:,}")
    return file.read(0, file.size)


@contextmanager
def range_reader(file: ByteSource) -> Iterator[Callable[[int, int], bytes]]:
    """`file.read` for many calls, between which the file stays open."""
    with file.opened() as access:
        yield functools.partial(read_range, access) if isinstance(access, int) else file.read


def read_range(descriptor: int, offset: int, length: int) -> bytes:
    """`os.pread` that goes on after a short read. Only the end of the file stops it."""
    parts = []
    while length > 0 and (part := os.pread(descriptor, length, offset)):
        parts.append(part)
        offset, length = offset + len(part), length - len(part)
    return b"".join(parts)


def unreadable(path: Path, error: OSError) -> CheckpointError:
    if not isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} cannot be read: {error.strerror or error}")
    cause = "is a link to a file that is missing" if path.is_symlink() else "is missing"
    return CheckpointError(f"{path} {cause}; download or copy it again")


def refuse_placeholder(file: ByteSource, start: bytes) -> None:
    """Name what failed downloads leave in a file's place, given the file's first bytes."""
    if not start:
        raise CheckpointError(f"{file} is empty; download or copy it again")
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{file} is a git-LFS pointer, not the file itself; fetch it with `git lfs pull`"
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise CheckpointError(f"{file} is a web page; download the raw file instead")
