"""Brings tensors into the page cache before a foreign loader asks for them."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from shardload import _engine
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import LazyTensor

WINDOW_BYTES = 512 << 20
SPAN_BYTES = 16 << 20
THREADS = 4


@dataclass(slots=True)
class _Span:
    file: ByteSource
    start: int
    stop: int
    last_user: int
    """The position of the last tensor that lies in it."""


class ReadAhead:
    """Stays a window ahead of the consumer, and drops what the consumer has passed by.

    Which slice a foreign loader will take is not known, so whole tensors are read. The ranks of
    one machine share the cache, and between them read each byte from the disk once.
    """

    def __init__(self, values: Sequence[LazyTensor]) -> None:
        self._waiting = deque(_spans(values))
        self._started: deque[tuple[_Span, Future[None] | None]] = deque()
        self._ahead = 0
        self._pool = ThreadPoolExecutor(THREADS, "shardload-read-ahead")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def reach(self, position: int) -> None:
        """The consumer is about to get the tensor at this position."""
        while self._started and self._started[0][0].last_user < position:
            span, job = self._started.popleft()
            self._ahead -= span.stop - span.start
            if job:
                job.cancel()
        while self._waiting and self._ahead < WINDOW_BYTES:
            span = self._waiting.popleft()
            self._ahead += span.stop - span.start
            job = None if _is_cached(span) else self._pool.submit(_read, span)
            self._started.append((span, job))


def _spans(values: Sequence[LazyTensor]) -> Iterator[_Span]:
    """Neighbours are joined and large tensors cut, so that every read is of a useful size."""
    span = None
    for position, value in enumerate(values):
        for part in value.stored_parts():
            start, stop = part.offset, min(part.offset + part.nbytes, part.file.size)
            while start < stop:
                joins = span and span.file is part.file and span.stop == start
                if not span or not joins or span.stop - span.start >= SPAN_BYTES:
                    if span:
                        yield span
                    span = _Span(part.file, start, start, position)
                start = span.stop = min(stop, span.start + SPAN_BYTES)
                span.last_user = position
    if span:
        yield span


def _is_cached(span: _Span) -> bool:
    """True also where there is no cache to fill."""
    with span.file.opened() as access:
        middle = (span.start + span.stop) // 2
        return not isinstance(access, int) or _engine.is_cached(access, span.file.size, middle)


def _read(span: _Span) -> None:
    """A failure stays in the job's future: the read that needs the bytes will report it."""
    # Sending to /dev/null fills the cache without a copy. POSIX_FADV_WILLNEED would stop after
    # one read-ahead window, and leave small pages that are slow to map.
    with span.file.opened() as descriptor, open(os.devnull, "wb", buffering=0) as sink:
        assert isinstance(descriptor, int)
        os.sendfile(sink.fileno(), descriptor, span.start, span.stop - span.start)
