"""Filling the page cache before the bytes are needed.

`reading_ahead` does it while a process is busy with something else, such as importing torch, and
`PrefetchWindow` while another engine's loaders take one tensor after the other.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from shardload._engine import ReadPath, is_cached
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import READ_PATH_VARIABLE, ByteSource
from shardload.loader.core.values import LazyTensor
from shardload.loader.engine.gather import gather
from shardload.loader.engine.job import Advance
from shardload.loader.sources.local import LocalFile
from shardload.loader.system.host_memory import available_bytes

_BLOCK = 2 << 20  # What one fault of the engine's map reads.
_WINDOW_BLOCKS = (512 << 20) // _BLOCK
_REQUEST_BLOCKS = 8
_WINDOW_THREADS = 4


def _first_uses(values: Iterable[LazyTensor]) -> Iterator[tuple[int, ByteSource, int]]:
    """Each block that the tensors lie in, once, as (position of its first tensor, file, block)."""
    seen: dict[ByteSource, set[int]] = defaultdict(set)
    for position, value in enumerate(values):
        for part in value.stored_parts():
            known, end = seen[part.file], min(part.offset + part.nbytes, part.file.size)
            for block in range(part.offset // _BLOCK, -(-end // _BLOCK)):
                if block not in known:
                    known.add(block)
                    yield position, part.file, block


def _fetch(file: ByteSource, blocks: Iterable[int], poll: Advance = lambda _: None) -> None:
    """Copying a block's two ends brings all of it in: by a fault, or as the span of a read."""
    starts = (block * _BLOCK for block in blocks)
    ends = [(start, min(_BLOCK, file.size - start) - 1, 2, 1) for start in starts]
    gather(file, ends, ReadPath.MAP, poll)


class _Stopped(Exception):
    pass


@contextmanager
def reading_ahead(checkpoint: Checkpoint, part: int, parts: int) -> Iterator[None]:
    """Read one of `parts` shares of the tensors until the block ends. Errors wait for the load."""
    stop = threading.Event()
    thread = threading.Thread(target=_fetch_share, args=(checkpoint, part, parts, stop))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _fetch_share(checkpoint: Checkpoint, part: int, parts: int, stop: threading.Event) -> None:
    def poll(_: int) -> None:
        if stop.is_set():
            raise _Stopped

    if os.environ.get(READ_PATH_VARIABLE, "").strip().lower() not in ("", "auto"):
        return  # The user has said how every byte is to be read.
    blocks: dict[ByteSource, list[int]] = defaultdict(list)
    for _, file, block in _first_uses(checkpoint.tensors.values()):
        if isinstance(file, LocalFile):
            blocks[file].append(block)
    if sum(map(len, blocks.values())) * _BLOCK > available_bytes() / 2:
        return  # The last blocks would push the first ones out again.
    with suppress(_Stopped, CheckpointError):
        for file, needed in blocks.items():
            ours = sorted(needed)[len(needed) * part // parts : len(needed) * (part + 1) // parts]
            _fetch(file, ours, poll)


@dataclass(slots=True)
class _Request:
    file: ByteSource
    blocks: list[int]
    last_user: int
    """The position of the last tensor that is the first to need one of the blocks."""


class PrefetchWindow:
    """Stays a window ahead of the consumer, and drops what the consumer has passed by.

    Which slice a foreign loader will take is not known, so whole tensors are read. The ranks of
    one machine share the cache, and between them read each byte from the disk once.
    """

    def __init__(self, values: Iterable[LazyTensor]) -> None:
        self._waiting = deque(_requests(values))
        self._started: deque[tuple[_Request, Future[None] | None]] = deque()
        self._blocks_ahead = 0
        self._pool = ThreadPoolExecutor(_WINDOW_THREADS, "shardload-prefetch")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def reach(self, position: int) -> None:
        """The consumer is about to get the tensor at this position."""
        while self._started and self._started[0][0].last_user < position:
            request, future = self._started.popleft()
            self._blocks_ahead -= len(request.blocks)
            if future:
                future.cancel()
        while self._waiting and self._blocks_ahead < _WINDOW_BLOCKS:
            request, future = self._waiting.popleft(), None
            self._blocks_ahead += len(request.blocks)
            if not _is_cached(request):
                # A failure stays in the future: the read that needs the bytes will report it.
                future = self._pool.submit(_fetch, request.file, request.blocks)
            self._started.append((request, future))


def _requests(values: Iterable[LazyTensor]) -> list[_Request]:
    requests: list[_Request] = []
    for position, file, block in _first_uses(values):
        last = requests[-1] if requests else None
        if last and last.file is file and len(last.blocks) < _REQUEST_BLOCKS:
            last.blocks.append(block)
            last.last_user = position
        else:
            requests.append(_Request(file, [block], position))
    return requests


def _is_cached(request: _Request) -> bool:
    """Judged by one page, away from the header's. True also where there is no cache to fill."""
    file, start = request.file, request.blocks[-1] * _BLOCK
    middle = (start + min(start + _BLOCK, file.size)) // 2
    with file.opened() as access:
        return not isinstance(access, int) or is_cached(access, file.size, middle)
