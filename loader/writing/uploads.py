"""Changing the objects of a bucket. A file goes up while it is written, in bounded memory."""

import functools
import io
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import obstore

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.waiting import stoppable, wait_until
from shardload.loader.sources.remote.bucket import Bucket
from shardload.loader.sources.remote.file import RemoteFile
from shardload.loader.sources.retry import RetryableError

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
