"""What a place where bytes lie must offer: files to read by range, and folders of them."""

from __future__ import annotations

import dataclasses
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from shardload.loader.core.errors import CheckpointError

if TYPE_CHECKING:
    from shardload._engine import PrivateMap

Key = tuple[Hashable, ...]


def key_of(item: object) -> Hashable:
    """Of a recipe, or any part of one.

    It is the result of a method `key` where there is one. Dataclasses and containers go by their
    content, and what is unknown equals only itself.
    """
    return _maker_for(item.__class__)(item)  # type: ignore[arg-type]


def floats_in(key: Key) -> Iterator[float]:
    """The scales of a tensor's recipes. Unlike its files' keys, they are equal on all machines."""
    for item in key:
        if type(item) is tuple:
            yield from floats_in(item)
        elif isinstance(item, float):
            yield item


@functools.cache  # A reload compares every tensor, so each class is looked into once.
def _maker_for(kind: type[Any]) -> Callable[[Any], Hashable]:
    if issubclass(kind, int | float | str | range | None):
        return lambda item: item
    if callable(own := getattr(kind, "key", None)):
        return own  # type: ignore[no-any-return]
    if issubclass(kind, tuple | list):
        return lambda items: tuple(map(key_of, items))
    if issubclass(kind, dict):
        return lambda items: tuple(map(key_of, items.items()))
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda item: (kind, *[key_of(getattr(item, name)) for name in names])
    return ByIdentity


class ByIdentity:
    """Holds on to its object, whose id could otherwise pass to another."""

    __slots__ = ("_item",)

    def __init__(self, item: object) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other._item is self._item

    def __hash__(self) -> int:
        return id(self._item)


READ_PATH_VARIABLE = "SHARDLOAD_READ_PATH"
CACHE_VARIABLE = "SHARDLOAD_CACHE"

_LFS_POINTER = b"version https://git-lfs"


Filler = Callable[[int, memoryview], object]
"""Fills a whole buffer with the bytes from an offset on, or raises.

Several threads call it at once, and it must not keep the buffer. If it has a method `stop`, a
job that ends early calls that, and the calls under way should then raise soon.
"""

Access = int | memoryview | Filler
"""A file descriptor, the bytes themselves, or a way to ask for them."""


class ByteSource(ABC):
    """Where stored tensors lie. It is hashable, and `str` names it in messages."""

    __slots__ = ()

    if TYPE_CHECKING:  # A field or a property.

        @property
        def size(self) -> int: ...

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Exactly that range, or as much of it as lies within `size`."""

    @abstractmethod
    def opened(self) -> AbstractContextManager[Access]:
        """How the engine gets the bytes. Raises if they changed, on entry or exit."""

    def key(self) -> Hashable:
        """A reload skips what comes from a source with an equal key, so it includes the version."""
        return ByIdentity(self)

    def read_ahead(self, ranges: Iterable[range]) -> None:  # noqa: B027
        """Hear of short reads to come, where each would be a round trip."""

    def buffer(self) -> tuple[int, int] | None:
        """The address and size of its bytes, if the engine may use those in place of `opened`."""
        return None

    def private_map(self) -> PrivateMap | None:
        """The map that the engine is to read, if not one of its own. `opened` gives the file."""
        return None

    @property
    def memory_when_open(self) -> int:
        """In bytes. The engine keeps few sources open at once that take any."""
        return 0

    @property
    def whole_file(self) -> ByteSource:
        """For a member of an archive, the archive."""
        return self


class Folder(Protocol):
    """`str` names it in messages."""

    @property
    def path(self) -> Path | None:
        """Where fetched files lie on this machine. None if they are read where they are."""

    def names(self) -> list[str]:
        """The files directly inside it, sorted."""

    def subfolder(self, name: str) -> Folder: ...

    def fetch(self, names: Sequence[str]) -> None:
        """Make those of the files that exist ready for `file`, and under any `path`."""

    def file(self, name: str) -> ByteSource:
        """After `fetch`. Raises a `CheckpointError` if it is missing."""


@dataclass(frozen=True, eq=False)
class InMemory(ByteSource):
    """Contiguous memory."""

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


def cache_folder() -> str:
    """Of the disk cache. Empty if there is none."""
    return os.environ.get(CACHE_VARIABLE, "").strip()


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


def refuse_placeholder(file: ByteSource, start: bytes) -> None:
    """Name what failed downloads leave in a file's place, given the file's first bytes."""
    if not start:
        raise CheckpointError(f"{file} is empty; download or copy it again")
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(
            f"{file} is a git-LFS pointer, not the file itself; fetch it with `git lfs pull`"
        )
    if is_web_page(start):
        raise CheckpointError(f"{file} is a web page; download the raw file instead")


def is_web_page(start: bytes) -> bool:
    return start.lstrip().lower().startswith((b"<!doctype html", b"<html"))
