"""Filling the page cache while a process is busy with something else, such as importing torch."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from shardload._engine import ReadPath
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import READ_PATH_VARIABLE, ByteSource
from shardload.loader.core.values import LazyTensor
from shardload.loader.engine.gather import gather
from shardload.loader.engine.job import Advance
from shardload.loader.sources.local import LocalFile
from shardload.loader.system.host_memory import available_bytes

_BLOCK = 2 << 20  # What one fault of the engine's map reads.


def _first_uses(values: Iterable[LazyTensor]) -> Iterator[tuple[ByteSource, int]]:
    """Each block that the tensors lie in, once, with its file."""
    seen: dict[ByteSource, set[int]] = defaultdict(set)
    for value in values:
        for part in value.stored_parts():
            known, end = seen[part.file], min(part.offset + part.nbytes, part.file.size)
            for block in range(part.offset // _BLOCK, -(-end // _BLOCK)):
                if block not in known:
                    known.add(block)
                    yield part.file, block


def _fetch(file: ByteSource, blocks: Iterable[int], poll: Advance) -> None:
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
    for file, block in _first_uses(checkpoint.tensors.values()):
        if isinstance(file, LocalFile):
            blocks[file].append(block)
    if sum(map(len, blocks.values())) * _BLOCK > available_bytes() / 2:
        return  # The last blocks would push the first ones out again.
    with suppress(_Stopped, CheckpointError):
        for file, needed in blocks.items():
            ours = sorted(needed)[len(needed) * part // parts : len(needed) * (part + 1) // parts]
            _fetch(file, ours, poll)
