"""The files of a checkpoint by path, wherever they lie, since lists of digests name paths."""

import functools
import os
from pathlib import Path

from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.formats.described import without_borrowed
from shardload.loader.formats.pipeline import files_in
from shardload.loader.sources.folder import name_within, open_file
from shardload.loader.sources.local import LocalFile, LocalFolder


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
