"""An output in a bucket, where nothing can be renamed.

Weights go up as they are written. The indexes and configs, which make them a model, are held back
until all else is there. An earlier model stays whole until the new one has been written beside it,
and that copy stays whole until the new one is in place. So there is always one that loads.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import posixpath
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, cast

from shardload.loader.core.errors import CheckpointError, UsageError, quote_some
from shardload.loader.core.files import ByteSource, InMemory
from shardload.loader.formats.pipeline import INDEX
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.sources.remote.bucket import Bucket
from shardload.loader.sources.remote.file import RemoteFile
from shardload.loader.sources.remote.folder import RemoteFolder
from shardload.loader.writing import uploads
from shardload.loader.writing.replacing import is_model_folder, own_files, own_folders

_DRAFT = re.compile(r"\.partial-[0-9a-f]{16}/")
_MARK = "writing"
_WEIGHTS, _INDEXES, _CONFIGS, _PIPELINES = 1, 2, 3, 4


@dataclass(frozen=True)
class Draft:
    """A `Target`, and a `Folder` from which what was written can be read back."""

    bucket: Bucket
    prefix: str
    require_alone: Callable[[], None]
    inside: str = ""
    files: dict[str, io.BytesIO | None] = field(default_factory=dict, compare=False)
    """All that the output has, with the content of those that are held back."""
    path = None

    def __str__(self) -> str:
        return self.bucket.name_of(self.prefix + self.inside)

    def __truediv__(self, name: str) -> Draft:
        return dataclasses.replace(self, inside=posixpath.join(self.inside, name))

    subfolder = __truediv__

    @property
    def name(self) -> str:
        return posixpath.basename(self.inside)

    @property
    def parent(self) -> Draft:
        return dataclasses.replace(self, inside=posixpath.dirname(self.inside))

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        """A bucket has no folders."""

    def open(self, mode: str) -> IO[bytes]:
        held = self.files[self.inside] = _Held() if _stage(self.inside) > _WEIGHTS else None
        # A writer that was taken for dead must not put a file among those of its successor.
        key = self.prefix + self.inside
        return held or cast(IO[bytes], uploads.Upload(self.bucket, key, self.require_alone))

    def names(self) -> list[str]:
        places = map(posixpath.split, self.files)
        return sorted(name for folder, name in places if folder == self.inside)

    def fetch(self, names: Sequence[str]) -> None:
        pass

    def file(self, name: str) -> ByteSource:
        place = self / name
        if held := self.files.get(place.inside):
            return InMemory(str(place), memoryview(held.getvalue()))
        return RemoteFile(self.bucket.client(self.prefix + place.inside))


class _Held(io.BytesIO):
    def close(self) -> None:
        """Its content is needed later."""


@contextmanager
def bucket_folder(
    bucket: Bucket, key: str, *, overwrite: bool, inputs: Iterable[ByteSource]
) -> Iterator[Draft]:
    prefix = key and f"{key.rstrip('/')}/"
    target, before = RemoteFolder(bucket, prefix), bucket.keys_under(prefix)
    replaced = _replaced(target, before, overwrite, inputs)
    # The mark keeps a second writer out. With `overwrite`, it is taken for a killed writer's.
    own = f".partial-{secrets.token_hex(8)}/"
    mark, require_alone = prefix + own + _MARK, functools.partial(_require_alone, target, own)
    draft = Draft(bucket, prefix + own if replaced else prefix, require_alone)
    # These go only after a success: they may be all that a failed overwrite has left of a model.
    leftovers = [name for name in before if _DRAFT.match(name)]
    uploads.put(bucket, mark, b"")
    try:
        uploads.delete(bucket, [prefix + n for n in leftovers if _DRAFT.sub("", n, 1) == _MARK])
        require_alone()
        yield draft
        require_alone()
        _fill(draft, draft.prefix)
    except BaseException:
        with suppress(CheckpointError):  # The first error says more.
            # Without the mark, the files in the folder itself are another writer's.
            if replaced or _has_mark(target, own):
                _delete(bucket, draft.prefix, draft.files)
                uploads.delete(bucket, [mark])
        raise
    try:
        if replaced:
            _delete(bucket, prefix, replaced)
            _fill(draft, prefix)
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. {target} may be incomplete, but the whole new model is in {draft}; "
            "load it from there, or write it again with --overwrite"
        ) from None
    _delete(bucket, prefix + own, bucket.keys_under(prefix + own))
    _delete(bucket, prefix, leftovers)


def _fill(draft: Draft, prefix: str) -> None:
    """Put the files under `prefix` that are not there yet."""
    for name in _in_order(draft.files):
        if held := draft.files[name]:
            uploads.put(draft.bucket, prefix + name, held.getvalue())
        elif draft.prefix != prefix:
            uploads.copy(draft.bucket, draft.prefix + name, prefix + name)


def _delete(bucket: Bucket, prefix: str, names: Iterable[str]) -> None:
    uploads.delete(bucket, [prefix + name for name in reversed(_in_order(names))])


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_stage(name), -name.count("/")))


def _stage(path: str) -> int:
    """Files appear in this order, and go in the opposite one."""
    name = posixpath.basename(path)
    if name in ("config.json", INDEX):
        return _PIPELINES if name == INDEX else _CONFIGS
    if ".index." in name and name.endswith(".json"):
        return _INDEXES
    return _WEIGHTS if name.endswith(weight_suffixes()) else 0


def _replaced(
    target: RemoteFolder, present: list[str], overwrite: bool, inputs: Iterable[ByteSource]
) -> list[str]:
    """The files of the earlier model. Others stay."""
    if present and not overwrite:
        raise UsageError(f"{target} exists; give a new folder, or replace it with --overwrite")
    if held := next((file for file in inputs if str(file).startswith(f"{target}/")), None):
        raise UsageError(f"{target} holds the input {held}; give another output")
    if all(map(_DRAFT.match, present)):
        return []
    inner = sorted(own_folders(target).intersection(target.subfolders()))
    folders = {"": target} | {f"{name}/": target.subfolder(name) for name in inner}
    own, rivals = [], []
    for place, folder in folders.items():
        names = own_files(folder).intersection(folder.names())
        own += [place + name for name in sorted(names)]
        rivals += [place + n for n in folder.names() if n not in names and _stage(n) == _WEIGHTS]
    # A writer that was killed leaves no config, but its mark.
    was_cut_short = any(_DRAFT.match(f"{name}/") for name in target.subfolders())
    if not (is_model_folder(target.names()) or was_cut_short):
        raise UsageError(f"{target} holds no checkpoint, so it is not replaced; give a new folder")
    if rivals:
        raise UsageError(
            f"{target} also holds {quote_some(rivals)}, which a load could take for the new "
            "model's; give another output, or move those files away"
        )
    return own


def _require_alone(target: RemoteFolder, own: str) -> None:
    entries = target.store.listing(target.prefix) or ()
    if [name for name in entries if _DRAFT.match(name) and _has_mark(target, name)] != [own]:
        raise CheckpointError(f"another process is writing to {target}; give another output")


def _has_mark(target: RemoteFolder, draft: str) -> bool:
    return _MARK in (target.store.listing(target.prefix + draft) or ())
