"""The digests that a checkpoint's files are known to have had."""

import functools
import hashlib
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardload.loader.core.config import decoded
from shardload.loader.core.errors import MAX_CONFIG_BYTES, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder, read_whole
from shardload.loader.formats.companions import without_borrowed
from shardload.loader.formats.components import files_in
from shardload.loader.storage.local import LocalFile, LocalFolder
from shardload.loader.storage.remote_file import RemoteFile
from shardload.loader.storage.sources import name_within, open_file


class Tree:
    """A folder that has no path on this machine counts as the root of a file system."""

    def __init__(self, folder: Folder) -> None:
        self._top, self.is_local = without_borrowed(folder), folder.path is not None
        self.root = folder.path or Path("/")

    def path_of(self, file: ByteSource) -> Path:
        return (
            file.path if isinstance(file, LocalFile) else self.root / name_within(self._top, file)
        )

    def paths_in(self, folder: Path) -> list[Path]:
        return [folder / name for name in files_in(self._folder(folder))]

    def has(self, path: Path) -> bool:
        return os.path.lexists(path) if self.is_local else path in self.paths_in(path.parent)

    def file(self, path: Path) -> ByteSource:
        return open_file(self._folder(path.parent), path.name)

    def _folder(self, path: Path) -> Folder:
        if self.is_local:
            return LocalFolder(path)
        return functools.reduce(
            lambda outer, name: outer.subfolder(name), path.parts[1:], self._top
        )


SUMS_NAME = "SHA256SUMS"

_HEX = r"(?P<digest>[0-9a-fA-F]{64})"
_SUM_LINES = (
    re.compile(rf"\\?{_HEX}[ \t]+\*?(?P<name>.+)"),  # sha256sum and shasum
    re.compile(rf"\\?SHA(?:2-)?256 ?\((?P<name>.+)\) ?= ?{_HEX}"),  # BSD, OpenSSL and --tag
)
_ETAG = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
_MAX_LINKS = 40


class Digest(NamedTuple):
    value: str
    origin: str
    """Where it is stated, for messages."""
    cure: str = "download or copy it again"

    def new_hash(self, size: int) -> "hashlib._Hash":
        """The Hub names large files by their SHA-256, and small ones as git does."""
        if len(self.value) == 64:
            return hashlib.sha256()
        return hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)


def read_sums(tree: Tree, folder: Path) -> dict[str, Digest]:
    """What the folder's SHA256SUMS lists, by `path_key`. The names in it are never opened."""
    if not tree.has(folder / SUMS_NAME):
        return {}
    file = tree.file(folder / SUMS_NAME)
    sums: dict[str, Digest] = {}
    problems = []
    lines = map(str.strip, decoded(read_whole(file, MAX_CONFIG_BYTES)).splitlines())
    for number, line in enumerate(lines, 1):
        if not line or line.startswith("#"):
            continue
        found = next(filter(None, (form.fullmatch(line) for form in _SUM_LINES)), None)
        if found is None:
            problems.append(f"line {number} is not a SHA-256 and a file name: {quote(line)}")
            continue
        digest = Digest(found["digest"].lower(), SUMS_NAME)
        if sums.setdefault(path_key(folder / found["name"].replace("\\", "/")), digest) != digest:
            problems.append(f"line {number} gives {quote(found['name'])} a second digest")
    refuse_if(problems, f"{file} cannot be used; write it with `sha256sum *`")
    return sums


def path_key(path: Path) -> str:
    """Equal for the spellings of one path."""
    return unicodedata.normalize("NFC", os.path.normpath(path))


def hub_digest(tree: Tree, path: Path) -> Digest | None:
    """The cache links each file to `models--*/blobs/<digest>`, which may be a link itself."""
    if not tree.is_local:
        file = tree.file(path)
        stated = file.client.digest if isinstance(file, RemoteFile) else ""
        return Digest(stated, "the Hub", "try again") if _ETAG.fullmatch(stated) else None
    with suppress(OSError):  # At the first path that is not a link.
        for _ in range(_MAX_LINKS):
            path = path.parent / path.readlink()
            blobs = path.parent.resolve()
            in_cache = blobs.name == "blobs" and blobs.parent.name.startswith("models--")
            if in_cache and _ETAG.fullmatch(path.name):
                return Digest(
                    path.name, "the Hub cache", f"delete {blobs / path.name} and load again"
                )
    return None
