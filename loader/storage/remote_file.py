"""A file on a server. Every read is checked to come from the version that the first one met."""

import bisect
import functools
import hashlib
import re
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from shardload.loader.core import trace
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource, cache_folder
from shardload.loader.core.waiting import REQUESTS_AT_ONCE, in_parallel, stoppable
from shardload.loader.storage.retry import STORE, RetryableError, RetryLimits, retry

STALL_SECONDS = 20.0
"""A connection that is silent for so long is given up, and the request is repeated."""
CHUNK_BYTES = 1 << 20

Need = tuple[ByteSource, int, int]
"""A file, a start and a stop."""

Write = Callable[[int, memoryview], None]
"""Takes an offset in the file, and the bytes there. It must not keep them."""


def is_remote(file: ByteSource) -> bool:
    return isinstance(file, RemoteFile)


class Version(NamedTuple):
    size: int
    etag: str | None = None
    modified: str | None = None
    """The Last-Modified of a server whose ETag is missing or says nothing."""

    @classmethod
    def stated(cls, size: int, etag: str | None, modified: str | None) -> "Version":
        return cls(size, etag, modified if etag and _PLACEHOLDER.fullmatch(etag) else None)


class RangeResponse(NamedTuple):
    version: Version
    start: int
    stop: int
    """The range that the server says it is sending."""
    chunks: Iterator[memoryview]
    """Each is valid until the next is asked for. They may end early."""


class RangeClient(ABC):
    """`str` names the file, without secrets."""

    digest = ""
    """Of the file's bytes, once a reply has stated one."""

    @property
    def identity(self) -> str:
        """Files with the same identity and the same ETag have the same bytes. Holds no secret."""
        return str(self)

    @abstractmethod
    def get(
        self, start: int, stop: int, version: Version | None
    ) -> AbstractContextManager[RangeResponse]:
        """One request. If another might succeed, it raises a `RetryableError`."""


class Missing(CheckpointError):
    def __init__(self, file: object) -> None:
        super().__init__(f"{file} is missing; check the address, or upload it again")


class Denied(CheckpointError):
    """Without the right to list, S3 also says this of a file that is missing."""


class Unlistable(Denied):
    """A folder with an object whose name obstore refuses. Its other files can still be read."""


class Replaced(CheckpointError):
    def __init__(self, file: object) -> None:
        super().__init__(
            f"{file} was replaced or deleted after its folder was opened; "
            "load again when nothing is writing to it"
        )


def no_ranges(file: object) -> CheckpointError:
    return CheckpointError(
        f"the server of {file} does not serve byte ranges; download the model first"
    )


def empty_response() -> RangeResponse:
    """For the status 416, with which servers refuse any range of an empty file."""
    return RangeResponse(Version(0), 0, 0, iter(()))


BLOCK_BYTES = 64 << 10
"""Bytes are fetched and kept in blocks, as in the engine. The first holds most shards' header."""

_MAX_BLOCKS = 32
_DIGEST = re.compile(r'"?[0-9a-f]{32,}(-\d+)?"?', re.I)
_PLACEHOLDER = re.compile(r'"?0+(-\d+)?"?')
"""MinIO's gateways, and others made from them, give it to every file that they did not write."""
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_JOINED_GAP_BYTES = 16 << 10
_PROGRESS_BYTES = 256 << 10  # A request that brought this much does not count as a failure.


class RemoteFile(ByteSource):
    """Any number of threads may use it at once."""

    def __init__(self, client: RangeClient, limits: RetryLimits = STORE) -> None:
        self.client, self._limits = client, limits
        self._version: Version | None = None
        self._is_pinned = False
        self._blocks: dict[int, bytes] = {}
        self._ahead = (0, 1)  # The block after the last request, and that request's blocks.
        self._scattered: list[tuple[int, bytes]] = []
        self._lock = threading.Lock()
        self.first_samples: list[bytes] = []
        self.first_block = b""
        self._lasting_name = ""

    def __str__(self) -> str:
        return str(self.client)

    __repr__ = __str__

    def pin(self) -> Version:
        """The first call fetches the first block, and so chooses the version."""
        if not self._is_pinned:
            with self._lock:
                if not self._is_pinned:
                    data = bytearray()
                    self._transfer(_Sink(0, BLOCK_BYTES, lambda _, chunk: data.extend(chunk)))
                    self.first_block = self._blocks[0] = bytes(data)
                    self._is_pinned = True
        assert self._version is not None
        return self._version

    @property
    def size(self) -> int:
        return self.pin().size

    def key(self) -> Hashable:
        """A date is too coarse to tell versions apart, so without an ETag no two are equal."""
        return (self.client.identity, self.pin()) if self.pin().etag else self

    @functools.cached_property
    def shared_name(self) -> str:
        """Processes have the same name only for the same version of a file, as its ETag tells."""
        text = secrets.token_hex() if self.key() is self else repr(self.key())
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]

    def lasting_name(self) -> str:
        """For the disk cache. It is empty without an ETag."""
        size, etag, _ = self.pin()
        if etag and not self._lasting_name:
            # A digest needs no query to tell files apart, and that of a signed address changes.
            identity = self.client.identity
            if _DIGEST.fullmatch(etag) and not _PLACEHOLDER.fullmatch(etag):
                identity = str(self)
            digest = hashlib.sha256(repr((identity, *self.pin())).encode() + self.first_block)
            # Servers of plain files make an ETag of only the date and the size.
            is_coarse = _PLACEHOLDER.fullmatch(etag) or f"{size:x}" in etag.strip('"').split("-")
            if is_coarse and size > BLOCK_BYTES:
                digest.update(b"".join(self.samples()))
            self._lasting_name = digest.hexdigest()
        return self._lasting_name

    def read(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        if before := bisect.bisect(scattered := self._scattered, offset, key=lambda part: part[0]):
            start, kept = scattered[before - 1]
            if offset + length <= start + len(kept):
                return kept[offset - start : offset - start + length]
        first, skipped = divmod(offset, BLOCK_BYTES)
        numbers = range(first, (offset + length - 1) // BLOCK_BYTES + 1)
        if len(numbers) > _MAX_BLOCKS:
            return self._fetch(offset, offset + length)
        blocks = {number: self._blocks.get(number) for number in numbers}
        if absent := [number for number in numbers if blocks[number] is None]:
            blocks |= self._fetch_blocks(absent[0], absent[-1] + 1)
        return b"".join(blocks[number] or b"" for number in numbers)[skipped : skipped + length]

    def require_unchanged(self) -> None:
        self._fetch(0, min(1, self.size), from_server=True)

    def require_same_samples(self) -> None:
        if self.first_samples and self.samples() != self.first_samples:
            raise Replaced(self)

    def samples(self) -> list[bytes]:
        starts = range(0, self.size, max(self.size // _SAMPLES, _SAMPLE_BYTES))
        spans = [(start, min(start + _SAMPLE_BYTES, self.size)) for start in starts]
        return in_parallel(lambda span: self._fetch(*span, True), spans, REQUESTS_AT_ONCE)

    def read_ahead(self, ranges: Iterable[range]) -> None:
        """Fetch many short ranges at once, and keep them for `read` until the next call."""
        spans: list[list[int]] = []
        for start, stop in sorted((max(r.start, 0), min(r.stop, self.size)) for r in ranges):
            if start >= stop or {start // BLOCK_BYTES, stop // BLOCK_BYTES} <= self._blocks.keys():
                continue
            if spans and start - spans[-1][1] < _JOINED_GAP_BYTES and stop - spans[-1][0] < 1 << 20:
                spans[-1][1] = max(stop, spans[-1][1])
            else:
                spans.append([start, stop])
        kept = in_parallel(lambda span: self._fetch(span[0], span[1]), spans, REQUESTS_AT_ONCE)
        self._scattered = [(span[0], data) for span, data in zip(spans, kept, strict=True)]

    def opened(self) -> AbstractContextManager["_Filler"]:
        return nullcontext(_Filler(self))

    def fill(
        self, offset: int, target: memoryview, stopped: Callable[[], bool] = lambda: False
    ) -> None:
        """Fill all of `target` with the bytes from `offset` on. That is one request, if it works.

        Raises a `CheckpointError`, or `InterruptedError` within 0.1 s of `stopped` becoming true.
        Nothing writes to `target` once this has returned or raised.
        """
        if not 0 <= offset <= offset + target.nbytes <= self.size:
            raise CheckpointError(f"{self} ends before byte {offset + target.nbytes:,}")
        if target.nbytes and cache_folder() and self.pin().etag:
            from shardload.loader.storage.cache import read_through

            if read_through(self, offset, target, stopped):
                return
        self.stream(offset, offset + target.nbytes, _writer_to(target, offset), stopped)

    def stream(
        self, start: int, stop: int, write: Write, stopped: Callable[[], bool] = lambda: False
    ) -> None:
        """As `fill`, but always from the server, and in chunks that follow each other."""
        if start < stop:
            self._transfer(_Sink(start, stop, write), stopped)

    def _fetch(self, start: int, stop: int, from_server: bool = False) -> bytes:
        data = memoryview(bytearray(stop - start))
        if from_server:
            self.stream(start, stop, _writer_to(data, start))
        else:
            self.fill(start, data)
        return bytes(data)

    def _fetch_blocks(self, first: int, stop: int) -> dict[int, bytes]:
        """A reader that goes on where it was gets more with each request."""
        following, count = self._ahead
        if first == following > 1:
            stop = max(stop, first + min(4 * count, _MAX_BLOCKS))
        self._ahead = stop, stop - first
        data = self._fetch(first * BLOCK_BYTES, min(stop * BLOCK_BYTES, self.size))
        fetched = {
            first + at // BLOCK_BYTES: data[at : at + BLOCK_BYTES]
            for at in range(0, len(data), BLOCK_BYTES)
        }
        self._blocks = dict([*(self._blocks | fetched).items()][-_MAX_BLOCKS:])
        return fetched

    def _transfer(self, sink: "_Sink", stopped: Callable[[], bool] = lambda: False) -> None:
        def work() -> None:
            while self._version is None or sink.position < min(sink.stop, self._version.size):
                retry(functools.partial(self._request, sink), self, self._limits)

        def watch() -> None:
            if stopped():
                raise InterruptedError(f"reading {self} was stopped")
            seconds = self._limits.seconds
            if time.monotonic() - sink.advanced_at > seconds:  # A trickle is never silent.
                raise CheckpointError(
                    f"{self} cannot be read: next to nothing came in {seconds:.0f} s; "
                    "try again later"
                )

        try:
            stoppable(work, watch)
        finally:
            sink.close()

    def _request(self, sink: "_Sink") -> None:
        """Ask for what `sink` still lacks."""
        sink.require_open()
        start, pinned = sink.position, self._version
        stop = min(sink.stop, pinned.size) if pinned else sink.stop
        try:
            with self.client.get(start, stop, pinned) as reply:
                # Not every server heeds If-Match.
                if pinned and reply.version != pinned:
                    raise Replaced(self)
                if reply.start != start:
                    raise no_ranges(self)
                self._version = reply.version
                stop = min(stop, reply.version.size)
                for chunk in reply.chunks:
                    trace.bytes_received += len(chunk)
                    sink.write(chunk[: stop - sink.position])
                    if sink.position == stop and stop < reply.stop:
                        break  # The server is sending the whole file.
            if sink.position < stop:
                raise RetryableError("the answer was cut short")
        except Missing:
            if pinned:
                raise Replaced(self) from None
            raise
        except RetryableError as error:
            error.connected |= bool(pinned)  # The address has worked, so this is an outage.
            if sink.position - start < _PROGRESS_BYTES:
                raise


def sample_unversioned(files: Iterable[object]) -> None:
    """Where a server states neither an ETag nor a date, only a file's bytes show a replacement."""
    for file in files:
        if isinstance(file, RemoteFile) and file.pin() == Version(file.size):
            file.first_samples = file.first_samples or file.samples()


def _writer_to(target: memoryview, offset: int) -> Write:
    import numpy as np  # Opening a local checkpoint imports this module too.

    array = np.frombuffer(target, np.uint8)

    def write(position: int, chunk: memoryview) -> None:
        array[position - offset :][: len(chunk)] = chunk  # numpy copies without the GIL.

    return write


class _Sink:
    """Where a request's bytes go. Requests outlive an interruption, and buffers do not."""

    def __init__(self, start: int, stop: int, write: Write) -> None:
        self.position, self.stop, self.advanced_at = start, stop, time.monotonic()
        self._write: Write | None = write
        self._lock = threading.Lock()

    def write(self, chunk: memoryview) -> None:
        with self._lock:
            self.require_open()(self.position, chunk)
        self.position, self.advanced_at = self.position + len(chunk), time.monotonic()

    def require_open(self) -> Write:
        if self._write is None:
            raise InterruptedError
        return self._write

    def close(self) -> None:
        with self._lock:
            self._write = None


class _Filler:
    """`RemoteFile.fill` for one job of the engine."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._stopped = file, threading.Event()

    def __call__(self, offset: int, target: memoryview) -> None:
        self._file.fill(offset, target, self._stopped.is_set)

    def stop(self) -> None:
        self._stopped.set()
