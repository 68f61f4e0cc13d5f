"""Brings a file into the page cache ahead of loaders that wait for each of their tensors."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from shardload import _engine
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import LazyTensor
from shardload.loader.engine.remote.fetcher import is_remote

WINDOW_BYTES = 512 << 20
BLOCK_BYTES = 16 << 20
_THREADS = 4


class ReadAhead:
    """Tensors come in about the order of their file. Their slices are not known, so all is read."""

    def __init__(self, resources: ExitStack) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "shardload-read-ahead")
        resources.callback(self._pool.shutdown, cancel_futures=True)
        self._started: dict[ByteSource, set[int]] = {}

    def follow(self, value: LazyTensor, lead: int) -> None:
        """Start on the `lead` bytes that come after it."""
        if lead < BLOCK_BYTES:
            return
        for part in value.stored_parts():
            if is_remote(file := part.file):
                continue
            started, end = self._started.setdefault(file, set()), part.offset + part.span
            stop = min(end + min(lead, WINDOW_BYTES), file.size)
            for start in range(end - end % BLOCK_BYTES, stop, BLOCK_BYTES):
                if start not in started:
                    started.add(start)
                    self._pool.submit(_cache, file, start, min(BLOCK_BYTES, file.size - start))


def _cache(file: ByteSource, start: int, length: int) -> None:
    """A failure stays in the job's future: the read that needs the bytes will report it."""
    with file.opened() as access:
        if isinstance(access, int) and not _engine.is_cached(access, file.size, start + length - 1):
            # Sending to /dev/null fills the cache without a copy. POSIX_FADV_WILLNEED would stop
            # after one read-ahead window, and leave small pages that are slow to map.
            with open(os.devnull, "wb", buffering=0) as sink:
                os.sendfile(sink.fileno(), access, start, length)
