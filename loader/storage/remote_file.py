"""A file on a server. Every read is checked to come from the version that the first one met."""

import bisect
import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource
from shardload.loader.core.waiting import REQUESTS_AT_ONCE, in_parallel, stoppable
from shardload.loader.storage.retry import STORE, RetryableError, RetryLimits, retry

STALL_SECONDS = 20.0
"""A connection that is silent for so long is given up, and the request is repeated."""
CHUNK_BYTES = 1 << 20


class Version(NamedTuple):
    size: int
    etag: str | None = None
    modified: str | None = None
    """The Last-Modified of a server that gives no ETag."""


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
"""Short reads are fetched and kept in blocks. The first holds the whole header of most shards."""

_MAX_BLOCKS = 32
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_JOINED_GAP_BYTES = 16 << 10
_PROGRESS_BYTES = 256 << 10  # A request that brought this much does not count as a failure.


class RemoteFile(ByteSource):
    """Any number of threads may use it at once."""

    def __init__(self, client: RangeClient, limits: RetryLimits = STORE) -> None:
        self.client, self._limits = client, limits
        self._version: Version | None = None
        self._blocks: dict[int, bytes] = {}
        self._ahead = (0, 1)  # The block after the last request, and that request's blocks.
        self._scattered: list[tuple[int, bytes]] = []
        self._lock = threading.Lock()
        self.first_samples: list[bytes] = []

    def __str__(self) -> str:
        return str(self.client)

    __repr__ = __str__

    def pin(self) -> Version:
        """The first call fetches the first block, and so chooses the version."""
        if self._version is None:
            with self._lock:
                if self._version is None:
                    self._fetch_blocks(0, 1)
        assert self._version is not None
        return self._version

    @property
    def size(self) -> int:
        return self.pin().size

    def key(self) -> Hashable:
        """A date is too coarse to tell versions apart, so without an ETag no two are equal."""
        return (self.client.identity, self.pin()) if self.pin().etag else self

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
        self._fetch(0, min(1, self.size))

    def require_same_samples(self) -> None:
        if self.first_samples and self.samples() != self.first_samples:
            raise Replaced(self)

    def samples(self) -> list[bytes]:
        starts = range(0, self.size, max(self.size // _SAMPLES, _SAMPLE_BYTES))
        spans = [(start, min(start + _SAMPLE_BYTES, self.size)) for start in starts]
        return in_parallel(lambda span: self._fetch(*span), spans, REQUESTS_AT_ONCE)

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
        self._scattered = in_parallel(lambda s: (s[0], self._fetch(*s)), spans, REQUESTS_AT_ONCE)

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
        if target.nbytes:
            self._transfer(_Sink(offset, target), stopped)

    def _fetch(self, start: int, stop: int) -> bytes:
        data = bytearray(stop - start)
        self.fill(start, memoryview(data))
        return bytes(data)

    def _fetch_blocks(self, first: int, stop: int) -> dict[int, bytes]:
        """A reader that goes on where it was gets more with each request."""
        following, count = self._ahead
        if first == following > 1:
            stop = max(stop, first + min(4 * count, _MAX_BLOCKS))
        self._ahead = stop, stop - first
        data = memoryview(bytearray((stop - first) * BLOCK_BYTES))
        sink = _Sink(first * BLOCK_BYTES, data)
        self._transfer(sink, lambda: False)
        fetched = {
            first + at // BLOCK_BYTES: bytes(data[at : min(at + BLOCK_BYTES, sink.filled)])
            for at in range(0, sink.filled, BLOCK_BYTES)
        }
        self._blocks = dict([*(self._blocks | fetched).items()][-_MAX_BLOCKS:])
        return fetched

    def _transfer(self, sink: "_Sink", stopped: Callable[[], bool]) -> None:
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


class _Sink:
    """A buffer that a request fills. Requests outlive an interruption, and buffers do not."""

    def __init__(self, offset: int, target: memoryview) -> None:
        import numpy as np  # Opening a local checkpoint imports this module too.

        self.position, self.stop = offset, offset + target.nbytes
        self.filled, self.advanced_at = 0, time.monotonic()
        self._target: Any = np.frombuffer(target, np.uint8)
        self._lock = threading.Lock()

    def write(self, chunk: memoryview) -> None:
        with self._lock:
            # numpy copies without the GIL.
            self.require_open()[self.filled : self.filled + len(chunk)] = chunk
        self.filled, self.position = self.filled + len(chunk), self.position + len(chunk)
        self.advanced_at = time.monotonic()

    def require_open(self) -> Any:
        if self._target is None:
            raise InterruptedError
        return self._target

    def close(self) -> None:
        with self._lock:
            self._target = None


class _Filler:
    """`RemoteFile.fill` for one job of the engine."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._stopped = file, threading.Event()

    def __call__(self, offset: int, target: memoryview) -> None:
        self._file.fill(offset, target, self._stopped.is_set)

    def stop(self) -> None:
        self._stopped.set()
