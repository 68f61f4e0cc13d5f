"""A folder on a server. Its files are read where they lie."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.waiting import REQUESTS_AT_ONCE, in_parallel
from shardload.loader.sources.folder import is_description
from shardload.loader.sources.remote.file import RemoteFile
from shardload.loader.sources.remote.probing import probe
from shardload.loader.sources.remote.range_client import (
    Denied,
    Missing,
    RangeClient,
    Replaced,
    Unlistable,
)


class RemoteStore(Protocol):
    """A bucket, a web server or a repository. A key is a file's path, with no leading slash."""

    def name_of(self, key: str) -> str: ...

    def client(self, key: str) -> RangeClient: ...

    def listing(self, prefix: str) -> dict[str, str | None] | None:
        """What lies directly under `prefix`, with any ETags. Folders end in a slash.

        None if it cannot tell.
        """


class RemoteFolder:
    """Its files as they were at one time: a config must not meet the weights of a later save.

    It is listed once, and has one `RemoteFile` for each name.
    """

    path = None

    def __init__(self, store: RemoteStore, prefix: str, named: str | None = None) -> None:
        """`named` is a file to look for, beside the usual ones, if there is no listing."""
        self.store, self.prefix, self._named = store, prefix, named
        self._entries: dict[str, str | None] | None = None
        self._is_inner = False
        self._files: dict[str, RemoteFile] = {}
        self._folders: dict[str, RemoteFolder] = {}

    def __str__(self) -> str:
        return self.store.name_of(self.prefix)

    __repr__ = __str__

    def names(self) -> list[str]:
        return [name for name in self._listed() if not name.endswith("/")]

    def subfolders(self) -> list[str]:
        return [name[:-1] for name in self._listed() if name.endswith("/")]

    def subfolder(self, name: str) -> "RemoteFolder":
        if not name:
            return self
        inner = RemoteFolder(self.store, f"{self._key(name)}/")
        inner._is_inner = True
        return self._folders.setdefault(name, inner)

    def fetch(self, names: Sequence[str]) -> None:
        """Get the first block of each. One that is missing fails when it is used."""

        def begin(name: str) -> None:
            with suppress(Missing):
                self.file(name)

        listed = set(self.names())
        in_parallel(begin, [n for n in names if n in listed or "/" in n], REQUESTS_AT_ONCE)

    def file(self, name: str) -> RemoteFile:
        file = self._files.setdefault(name, RemoteFile(self.store.client(self._key(name))))
        self._require_as_listed(name, file)
        return file

    def _require_as_listed(self, name: str, file: RemoteFile) -> None:
        etag, entries = file.pin().etag, self._entries or {}
        if etag and (listed := entries.get(name)) and listed.strip('"') != etag.strip('"'):
            # Some stores list other ETags than they serve, so only a second listing can tell.
            if (self.store.listing(self.prefix) or {}).get(name) != listed:
                raise Replaced(file)
            entries[name] = None

    def _listed(self) -> dict[str, str | None]:
        if self._entries is None:
            entries, refusal = None, None
            try:
                entries = self.store.listing(self.prefix)
            except Denied as denied:  # The right to read may come without the right to list.
                refusal = denied
            try:
                entries = self._probed() if entries is None else entries
            except Denied as denied:
                if not self._is_inner:  # There, it is how such a server says that nothing exists.
                    raise refusal or denied from None
            if not entries and isinstance(refusal, Unlistable):
                raise refusal
            self._entries = dict(sorted((entries or {}).items()))
        return self._entries

    def _probed(self) -> dict[str, str | None]:
        """Weights are checked as they are read, but a config is kept from its first reply."""
        names = probe(self.file, self._named)
        small = [self._files[name] for name in names if is_description(name)]
        in_parallel(RemoteFile.require_unchanged, small, REQUESTS_AT_ONCE)
        return dict.fromkeys(names)

    def _key(self, name: str) -> str:
        if {"", ".", ".."}.intersection(name.replace("\\", "/").split("/")):
            raise CheckpointError(f"{quote(name)} does not lie inside {self}")
        return self.prefix + name
