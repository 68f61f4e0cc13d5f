"""A folder on a server. Its files are read where they lie."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.waiting import in_parallel
from shardload.loader.sources.remote.file import RemoteFile
from shardload.loader.sources.remote.link import Link, Missing

REQUESTS_AT_ONCE = 32


class Site(Protocol):
    """A bucket, a web server or a repository. A key is a file's path, with no leading slash."""

    def name_of(self, key: str) -> str: ...

    def link(self, key: str) -> Link: ...

    def listing(self, prefix: str) -> list[str]:
        """The names of the files directly under `prefix`, which is empty or ends in a slash."""


class RemoteFolder:
    """It is listed once, and has one `RemoteFile` for each name, so its versions stay the same."""

    path = None

    def __init__(self, site: Site, prefix: str) -> None:
        self.site, self.prefix = site, prefix
        self._names: list[str] | None = None
        self._files: dict[str, RemoteFile] = {}
        self._folders: dict[str, RemoteFolder] = {}

    def __str__(self) -> str:
        return self.site.name_of(self.prefix)

    __repr__ = __str__

    def names(self) -> list[str]:
        if self._names is None:
            self._names = sorted(self.site.listing(self.prefix))
        return list(self._names)

    def subfolder(self, name: str) -> "RemoteFolder":
        return self._folders.setdefault(name, RemoteFolder(self.site, f"{self._key(name)}/"))

    def fetch(self, names: Sequence[str]) -> None:
        """Get the first block of each. One that is missing fails when it is used."""

        def begin(name: str) -> None:
            with suppress(Missing):
                self.file(name)

        listed = set(self.names())
        in_parallel(begin, [n for n in names if n in listed or "/" in n], REQUESTS_AT_ONCE)

    def file(self, name: str) -> RemoteFile:
        file = self._files.setdefault(name, RemoteFile(self.site.link(self._key(name))))
        file.pin()
        return file

    def _key(self, name: str) -> str:
        if {"", ".", ".."}.intersection(name.replace("\\", "/").split("/")):
            raise CheckpointError(f"{quote(name)} does not lie inside {self}")
        return self.prefix + name
