"""A remote file's blocks in a local one, which several processes may fill at once.

Each block has a mark, which is 0 until all of the block has been written. A process claims the
blocks that it fetches, with a lock that the kernel frees if it dies. Claims only save requests:
two processes that write one block write the same bytes.
"""

import fcntl
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardload import _engine
from shardload._engine import BLOCK_BYTES
from shardload.loader.core.files import read_range

MARK_BYTES = 8

_FLOCK = struct.Struct("hhqqi4x")


class Origin(Protocol):
    """What is needed of a `RemoteFile`, which itself reads through the cache."""

    first_block: bytes

    @property
    def size(self) -> int: ...

    def lasting_name(self) -> str: ...

    def stream(
        self,
        start: int,
        stop: int,
        write: Callable[[int, memoryview], None],
        stopped: Callable[[], bool],
    ) -> None: ...


class CannotStore(Exception):
    """The local file failed, and not the server."""


def try_lock(descriptor: int, kind: int, start: int, length: int = 1) -> bool:
    """Unlike those of `fcntl.lockf`, these belong to the open file, and not to the process."""
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    except BlockingIOError:
        return False
    return True


def lock_of_another(descriptor: int, start: int, length: int = 1) -> range | None:
    """The bytes of one lock that overlaps these."""
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    kind, _, first, count, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, asked))
    return None if kind == fcntl.F_UNLCK else range(first, first + count if count else 1 << 63)


def blocks_of(start: int, stop: int) -> range:
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))


def runs(chosen: NDArray[np.bool_], first: int = 0) -> list[range]:
    padded = np.frombuffer(b"\0" + chosen.tobytes() + b"\0", bool)
    edges = ((padded[1:] != padded[:-1]).nonzero()[0] + first).tolist()
    return list(map(range, edges[::2], edges[1::2]))


@dataclass(frozen=True)
class LocalBlocks:
    file: Origin
    descriptor: int
    origin: int
    marks_origin: int
    """Where the file's first block and its mark lie, or would lie."""
    seed: int | None = None
    """If there is one, the marks are checksums."""

    def marks(self, blocks: range) -> NDArray[np.uint64]:
        nbytes, at = len(blocks) * MARK_BYTES, self.marks_origin + blocks.start * MARK_BYTES
        return np.frombuffer(read_range(self.descriptor, at, nbytes).ljust(nbytes, b"\0"), "u8")

    def claim(self, blocks: range) -> list[range]:
        """Those of the blocks that nobody has written or claimed."""
        if not blocks:
            return []
        if try_lock(self.descriptor, fcntl.F_WRLCK, *self._extent(blocks)):
            is_absent = self.marks(blocks) == 0
            for written in runs(~is_absent, blocks.start):
                self.unclaim(written)
            return runs(is_absent, blocks.start)
        if not (held := lock_of_another(self.descriptor, *self._extent(blocks))):
            return self.claim(blocks)
        theirs = blocks_of(held.start - self.origin, held.stop - self.origin)
        before, after = range(blocks.start, theirs.start), range(theirs.stop, blocks.stop)
        return self.claim(before) + self.claim(after)

    def unclaim(self, blocks: range) -> None:
        try_lock(self.descriptor, fcntl.F_UNLCK, *self._extent(blocks))

    def fetch(self, blocks: range, stopped: Callable[[], bool]) -> None:
        """In one request. Each block is marked as it arrives, so others see the progress."""
        start, stop = blocks.start * BLOCK_BYTES, min(blocks.stop * BLOCK_BYTES, self.file.size)
        begun = bytearray()  # A checksum is of what was received, and never of what is read back.

        def write(position: int, chunk: memoryview) -> None:
            while chunk:
                end = position + len(chunk)
                whole = len(chunk) if end == stop else len(chunk) - len(chunk) % BLOCK_BYTES
                if whole and not begun:
                    self._store(position // BLOCK_BYTES, chunk[: (taken := whole)])
                else:
                    begun.extend(chunk[: (taken := min(len(chunk), BLOCK_BYTES - len(begun)))])
                    if len(begun) == BLOCK_BYTES or position + taken == stop:
                        self._store(position // BLOCK_BYTES, memoryview(bytes(begun)))
                        begun.clear()
                position, chunk = position + taken, chunk[taken:]

        if start == 0:
            write(0, memoryview(self.file.first_block))
        self.file.stream(min(start or BLOCK_BYTES, stop), stop, write, stopped)

    def read(self, offset: int, target: memoryview) -> bool:
        """False if a block is absent or damaged."""
        blocks = blocks_of(offset, offset + target.nbytes)
        if not (marks := self.marks(blocks)).all():
            return False
        if self.seed is None:
            return os.preadv(self.descriptor, [target], self.origin + offset) == target.nbytes
        start = blocks.start * BLOCK_BYTES
        nbytes = min(blocks.stop * BLOCK_BYTES, self.file.size) - start
        data = memoryview(read_range(self.descriptor, self.origin + start, nbytes))
        if not np.array_equal(self._marks_for(blocks.start, data), marks):
            return False
        target[:] = data[offset - start :][: target.nbytes]
        return True

    def _store(self, block: int, data: memoryview) -> None:
        marks = self._marks_for(block, data).data.cast("B")
        places = self.origin + block * BLOCK_BYTES, self.marks_origin + block * MARK_BYTES
        try:
            for place, rest in zip(places, (data, marks), strict=True):
                while rest:
                    written = os.pwrite(self.descriptor, rest, place)
                    place, rest = place + written, rest[written:]
        except OSError as error:
            raise CannotStore(error.strerror) from None

    def _marks_for(self, block: int, data: memoryview) -> NDArray[np.uint64]:
        if self.seed is None:
            return np.ones(len(blocks_of(0, data.nbytes)), "u8")
        address = np.frombuffer(data, np.uint8).ctypes.data
        return np.array(_engine.checksums((address, data.nbytes), self.seed + block), "u8")

    def _extent(self, blocks: range) -> tuple[int, int]:
        return self.origin + blocks.start * BLOCK_BYTES, len(blocks) * BLOCK_BYTES
