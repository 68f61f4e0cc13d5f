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
import queue
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any, cast

import obstore

from shardload.loader.core.errors import CheckpointError, UsageError, quote_some
from shardload.loader.core.files import ByteSource, InMemory
from shardload.loader.core.waiting import stoppable, wait_until
from shardload.loader.formats.components import INDEX
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.storage.bucket import Bucket
from shardload.loader.storage.remote_file import RemoteFile
from shardload.loader.storage.remote_folder import RemoteFolder
from shardload.loader.storage.retry import RetryableError
from shardload.loader.tools.replacing import is_model_folder, own_files, own_folders

PART_BYTES = 16 << 20
MAX_COPY_BYTES = 5 << 30
"""S3 copies no more than this within itself."""

_SMALL_BYTES = 1 << 20
_PARTS_AT_ONCE = 8
_POLL_SECONDS = 0.1
_ABORT_SECONDS = 3.0
_COPY_SECONDS = 600.0


def put(bucket: Bucket, key: str, data: bytes) -> None:
    def request() -> None:
        store = bucket.store if len(data) < _SMALL_BYTES else bucket.upload_store
        obstore.put(store, key, data, use_multipart=False)

    bucket.ask(key, request)


def delete(bucket: Bucket, keys: Sequence[str]) -> None:
    """One after the other, so that their order holds."""

    def delete_one(key: str) -> None:
        with suppress(FileNotFoundError):
            obstore.delete(bucket.store, key)

    for key in keys:
        bucket.ask(key, functools.partial(delete_one, key))


def copy(bucket: Bucket, source: str, key: str) -> None:
    file = RemoteFile(bucket.client(source))
    if file.size <= MAX_COPY_BYTES:
        bucket.ask(key, lambda: obstore.copy(bucket.upload_store, source, key))

        def is_whole() -> bool:  # Azure answers before it has copied, and shows an empty object.
            return bucket.ask(key, lambda: obstore.head(bucket.store, key))["size"] == file.size

        if not wait_until(is_whole, _COPY_SECONDS):
            raise CheckpointError(f"the store did not finish copying to {bucket.name_of(key)}")
        return
    with Upload(bucket, key) as upload:
        for offset in range(0, file.size, PART_BYTES):
            upload.write(file.read(offset, PART_BYTES))


class Upload(io.RawIOBase):
    """A `with` block. The object appears when it ends, unless that is by an exception."""

    def __init__(
        self, bucket: Bucket, key: str, last_check: Callable[[], None] = lambda: None
    ) -> None:
        self._bucket, self._key, self._last_check = bucket, key, last_check
        self._pending, self._position = bytearray(), 0
        self._parts: queue.Queue[bytearray | None] = queue.Queue(1)
        self._sender = threading.Thread(target=self._send, daemon=True)
        self._abandoned = threading.Event()
        self._failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any, /) -> int:
        view = memoryview(data)
        self._pending += view
        self._position += view.nbytes
        if len(self._pending) >= PART_BYTES:
            if self._sender.ident is None:
                self._sender.start()
            self._hand_over(self._pending)
            self._pending = bytearray()
        return view.nbytes

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self._finish()
        finally:
            self._abandoned.set()
            if self._sender.is_alive():  # It tells the store to drop the parts, which cost money.
                self._sender.join(_ABORT_SECONDS)

    def _finish(self) -> None:
        self._last_check()
        if self._sender.ident is None:
            put(self._bucket, self._key, bytes(self._pending))
            return
        self._hand_over(self._pending)
        self._hand_over(None)
        stoppable(self._sender.join)
        self._raise_any_failure()

    def _hand_over(self, part: bytearray | None) -> None:
        while True:
            self._raise_any_failure()
            with suppress(queue.Full):
                return self._parts.put(part, timeout=_POLL_SECONDS)

    def _raise_any_failure(self) -> None:
        if isinstance(self._failure, RetryableError):
            name = self._bucket.name_of(self._key)
            raise CheckpointError(f"{name} cannot be written: {self._failure}; try again later")
        if self._failure:
            raise self._failure

    def _send(self) -> None:
        try:
            with self._bucket.explained(self._key):
                obstore.put(
                    self._bucket.upload_store,
                    self._key,
                    self._coming_parts(),
                    chunk_size=PART_BYTES,
                    max_concurrency=_PARTS_AT_ONCE,
                )
        except BaseException as error:
            self._failure = error

    def _coming_parts(self) -> Iterator[bytes]:
        while not self._abandoned.is_set():
            with suppress(queue.Empty):
                if (part := self._parts.get(timeout=_POLL_SECONDS)) is None:
                    return
                yield bytes(part)
        raise InterruptedError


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
        return held or cast(IO[bytes], Upload(self.bucket, key, self.require_alone))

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
    put(bucket, mark, b"")
    try:
        delete(bucket, [prefix + n for n in leftovers if _DRAFT.sub("", n, 1) == _MARK])
        require_alone()
        yield draft
        require_alone()
        _fill(draft, draft.prefix)
    except BaseException:
        with suppress(CheckpointError):  # The first error says more.
            # Without the mark, the files in the folder itself are another writer's.
            if replaced or _has_mark(target, own):
                _delete(bucket, draft.prefix, draft.files)
                delete(bucket, [mark])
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
            put(draft.bucket, prefix + name, held.getvalue())
        elif draft.prefix != prefix:
            copy(draft.bucket, draft.prefix + name, prefix + name)


def _delete(bucket: Bucket, prefix: str, names: Iterable[str]) -> None:
    delete(bucket, [prefix + name for name in reversed(_in_order(names))])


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
