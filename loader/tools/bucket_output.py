"""An output in a bucket, where nothing can be renamed.

Weights go up as they are written. The indexes and configs, which make them a model, are held back
until all else is there. An earlier model stays whole until the new one has been written beside it,
and that copy stays whole until the new one is in place. So there is always one that loads.

One writer at a time holds the folder. It leaves a mark there, and rewrites an object beside it to
show that it lives. A later writer removes the mark only after a long silence.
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
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any, cast

import obstore

from shardload.loader.adapters.dialects import config_names
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.core.files import ByteSource, InMemory
from shardload.loader.core.report import Note
from shardload.loader.core.waiting import stoppable, wait_until
from shardload.loader.formats.components import INDEX
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.storage.bucket import Bucket
from shardload.loader.storage.remote_file import Missing, RemoteFile, Replaced
from shardload.loader.storage.remote_folder import RemoteFolder
from shardload.loader.storage.retry import RetryableError
from shardload.loader.tools.replacing import is_model_folder, own_files, own_folders, rivals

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
_MARK, _HEARTBEAT = "writing", "heartbeat"
_PULSE_SECONDS = 1.0  # Google allows no more writes to one object.
_SILENCE_SECONDS = 15.0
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


class _LostError(CheckpointError):
    """The folder is another writer's now."""


@contextmanager
def bucket_folder(
    bucket: Bucket, key: str, *, overwrite: bool, inputs: Iterable[ByteSource], notes: list[Note]
) -> Iterator[Draft]:
    prefix, own = key and f"{key.rstrip('/')}/", f".partial-{secrets.token_hex(8)}/"
    target = RemoteFolder(bucket, prefix)
    if held := next((file for file in inputs if str(file).startswith(f"{target}/")), None):
        raise UsageError(f"{target} holds the input {held}; give another output")
    _present(bucket, prefix, own, overwrite)  # Before anything is touched.
    with _holding(bucket, prefix, own) as require_alone:
        present = _present(bucket, prefix, own, overwrite)
        leftovers = list(filter(_DRAFT.match, present))
        is_empty = present == leftovers
        draft = Draft(bucket, prefix if is_empty else prefix + own, require_alone)
        try:
            yield draft
            replaced = [] if is_empty else _replaced(target, draft, notes)
            _fill(draft, draft.prefix)
        except BaseException:
            with suppress(CheckpointError):  # The first error says more.
                # Without the mark, the files in the folder itself are another writer's.
                check = require_alone if is_empty else lambda: None
                _delete(bucket, draft.prefix, draft.files, check)
            raise
        try:
            # Until now they may have been all that a failed overwrite left of a model. From now
            # on, a late request to copy from them must find nothing.
            _delete(bucket, prefix, leftovers, require_alone)
            if not is_empty:
                _delete(bucket, prefix, replaced, require_alone)
                _fill(draft, prefix)
        except CheckpointError as error:
            if isinstance(error, _LostError | Missing):  # A successor deletes the draft.
                require_alone()
            raise CheckpointError(
                f"{error}. {target} may be incomplete, but the whole new model is in {draft}; "
                "load it from there, or write it again with --overwrite"
            ) from None
        require_alone()
        _delete(bucket, prefix + own, [] if is_empty else draft.files, lambda: None)


@contextmanager
def _holding(bucket: Bucket, prefix: str, own: str) -> Iterator[Callable[[], None]]:
    """Gives a function that raises once another writer has taken this one for dead."""
    mark, heartbeat, done = prefix + own + _MARK, prefix + own + _HEARTBEAT, threading.Event()
    busy = f"another process is writing to {bucket.name_of(prefix)}; give another output"

    def beat() -> None:
        while not done.wait(_PULSE_SECONDS):
            with suppress(CheckpointError):
                put(bucket, heartbeat, secrets.token_bytes(8))

    def require_alone() -> None:
        if _MARK not in bucket.listing(prefix + own):
            raise _LostError(busy)

    heart = threading.Thread(target=beat, daemon=True)
    put(bucket, heartbeat, b"first")
    try:
        heart.start()
        put(bucket, mark, b"")  # Before looking, so that of two writers one sees the other.
        for other in filter(_DRAFT.match, bucket.listing(prefix)):
            # Of two that begin together, the one with less patience gives way.
            if other != own and _lives(bucket, prefix + other, patience=1 if own > other else 3):
                raise CheckpointError(busy)
        yield require_alone
    finally:
        done.set()
        if heart.is_alive():
            heart.join(_ABORT_SECONDS)
        with suppress(CheckpointError):
            delete(bucket, [mark, heartbeat])


def _lives(bucket: Bucket, draft: str, patience: int) -> bool:
    """Whether its writer gives so many signs of life. A dead one's mark is removed."""
    last, since = None, time.monotonic()
    while {_MARK, _HEARTBEAT} <= bucket.listing(draft).keys():
        if time.monotonic() - since > _SILENCE_SECONDS:
            delete(bucket, [draft + _MARK])
            break
        with suppress(Missing, Replaced):
            if (heartbeat := RemoteFile(bucket.client(draft + _HEARTBEAT)).read(0, 8)) != last:
                last, since, patience = heartbeat, time.monotonic(), patience - 1
        if patience < 0:
            return True
        time.sleep(_PULSE_SECONDS / 4)
    return False


def _fill(draft: Draft, prefix: str) -> None:
    """Put the files under `prefix` that are not there yet."""
    for name in _in_order(draft.files):
        if draft.prefix != prefix:
            draft.require_alone()
            copy(draft.bucket, draft.prefix + name, prefix + name)
        elif held := draft.files[name]:
            draft.require_alone()
            put(draft.bucket, prefix + name, held.getvalue())


def _delete(bucket: Bucket, prefix: str, names: Iterable[str], check: Callable[[], None]) -> None:
    for name in reversed(_in_order(names)):
        check()
        delete(bucket, [prefix + name])


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_stage(name), -name.count("/")))


def _stage(path: str) -> int:
    """Files appear in this order, and go in the opposite one."""
    name = posixpath.basename(path)
    if name in ("config.json", INDEX, *config_names()):
        return _PIPELINES if name == INDEX else _CONFIGS
    if ".index." in name and name.endswith(".json"):
        return _INDEXES
    return _WEIGHTS if name.endswith(weight_suffixes()) else 0


def _present(bucket: Bucket, prefix: str, own: str, overwrite: bool) -> list[str]:
    """What the folder holds, if it may be written to."""
    present = [name for name in bucket.keys_under(prefix) if not name.startswith(own)]
    files, target = [name for name in present if not _DRAFT.match(name)], bucket.name_of(prefix)
    has_model = any(_stage(name) >= _INDEXES for name in present)  # It may be in a draft only.
    if (files or has_model) and not overwrite:
        raise UsageError(f"{target} exists; give a new folder, or replace it with --overwrite")
    # A writer that was killed leaves no config, but its draft.
    if files and files == present and not is_model_folder([n for n in files if "/" not in n]):
        raise UsageError(f"{target} holds no checkpoint, so it is not replaced; give a new folder")
    return present


def _replaced(target: RemoteFolder, draft: Draft, notes: list[Note]) -> set[str]:
    """The files of the earlier model. Others stay."""
    replaced: set[str] = set()
    inner = own_folders(target).intersection(target.subfolders())
    for place in {"", *inner, *map(posixpath.dirname, draft.files)}:
        old, new = target.subfolder(place), draft / place
        own = own_files(old).union(new.names())
        replaced.update(posixpath.join(place, name) for name in own.intersection(old.names()))
        notes += rivals(old, new, [name for name in old.names() if name not in own])
    return replaced
