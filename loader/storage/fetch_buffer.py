"""The memory that spans are fetched into, and how the processes of one host come to share it.

It is a memfd, which is handed on through a socket in the abstract namespace. Neither has a name in
any file system, so the size of /dev/shm does not matter, and the kernel frees both when the last
process ends, however it ends.

Each process has a lane of slots. It alone decides which spans go there, but anyone may fill and
read them. A slot keeps its span for as long as some process wants that, which it shows by a lock.
"""

import fcntl
import hashlib
import mmap
import os
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from shardload.loader.core.host import machine_id, memory_file
from shardload.loader.core.waiting import wait_until
from shardload.loader.storage.blocks import MARK_BYTES, LocalBlocks, lock_of_another, try_lock
from shardload.loader.storage.fetch_budget import FetchBudget
from shardload.loader.storage.remote_file import BLOCK_BYTES, RemoteFile

GRACE_SECONDS = 5.0
"""For so long, nothing is dropped while a process that is expected has not come."""

_LAYOUT = 1
_MOST_LANES = 64
_MEETING_SECONDS = 2.0
_KEY = struct.Struct("24sII")
_COUNT = struct.Struct("Q")
# Locks past the end of the memory. Those of the wanted spans follow the lanes'.
_TABLE_LOCK = 1 << 60
_LANE_LOCKS = _TABLE_LOCK + 1


class Span(NamedTuple):
    file: RemoteFile
    number: int
    visit: int = 0
    """A span that is needed again much later is fetched in parts, each into a slot of its own."""

    def key(self) -> bytes:
        return _KEY.pack(self.file.shared_name.encode(), self.number, self.visit)


class FetchBuffer:
    """With a `name`, it is shared by this user's processes that give the same name and budget."""

    def __init__(self, budget: FetchBudget, name: str | None = None, expected: int = 1) -> None:
        self._budget, self._expected = budget, expected
        self._deadline = time.monotonic() + GRACE_SECONDS
        self._lane_bytes = budget.slots * budget.span_bytes
        self._marks_bytes = budget.span_bytes // BLOCK_BYTES * MARK_BYTES
        # The count of arrivals, then every slot's key, then every slot's marks, then the lanes.
        lanes = _MOST_LANES if name else 1
        self._marks_at = _COUNT.size + lanes * budget.slots * _KEY.size
        marks_end = self._marks_at + lanes * budget.slots * self._marks_bytes
        self._lanes_at = marks_end + -marks_end % BLOCK_BYTES
        self._maps: dict[int, mmap.mmap] = {}
        self._wanted: set[bytes] = set()
        self._allocated = 0
        with ExitStack() as self._membership:
            size = self._lanes_at + lanes * self._lane_bytes
            if name:
                digest = hashlib.sha256(repr((_LAYOUT, os.geteuid(), name, budget)).encode())
                meeting = _meeting(f"\0shardload-{digest.hexdigest()}", size)
                self._shared = self._membership.enter_context(meeting)
            else:
                self._shared = _new_memory(size, self._membership)
            # Locks belong to an open file, and the one that was handed over is everybody's.
            self._own = os.open(f"/proc/self/fd/{self._shared}", os.O_RDWR)
            self._membership.callback(os.close, self._own)
            free = (n for n in range(lanes) if try_lock(self._own, fcntl.F_WRLCK, _LANE_LOCKS + n))
            if (lane := next(free, None)) is None:
                raise OSError("every lane is taken")
            self._slots = range(lane * budget.slots, (lane + 1) * budget.slots)
            self._membership = self._membership.pop_all()

    def close(self) -> None:
        """One that is expected and has not come can still find the spans until the grace ends."""

        def linger() -> None:
            with self._membership:
                wait_until(lambda: not self._awaits_others(), GRACE_SECONDS)

        for memory in self._maps.values():
            memory.close()
        try_lock(self._own, fcntl.F_UNLCK, 0, 0)  # A fork would keep them.
        if self._allocated and self._awaits_others():
            with suppress(RuntimeError):  # At the limit on threads.
                return threading.Thread(target=linger, daemon=True).start()
        return self._membership.close()

    def arrive(self) -> None:
        """Once this process wants its first spans."""
        with self._table() as is_locked:
            if is_locked:
                os.pwrite(self._own, _COUNT.pack(self.arrivals + 1), 0)

    @property
    def arrivals(self) -> int:
        return int(_COUNT.unpack(os.pread(self._own, _COUNT.size, 0))[0])

    def want(self, span: Span) -> None:
        self._wanted.add(key := span.key())
        try_lock(self._own, fcntl.F_RDLCK, _lock_for(key))

    def release(self, span: Span) -> None:
        """Nothing in this process may still read or write it."""
        self._wanted.discard(key := span.key())
        try_lock(self._own, fcntl.F_UNLCK, _lock_for(key))

    def place(self, span: Span) -> LocalBlocks | None:
        """The slot of a wanted span, in any lane. None if it has none, and this lane is full."""
        with self._table() as is_locked:
            if not is_locked:
                return None
            keys = self._keys()
            slot = keys.find(span.key()) // _KEY.size
            if slot < 0 and (slot := self._vacancy(keys)) >= 0:
                marks_at = self._marks_at + slot * self._marks_bytes
                os.pwrite(self._own, bytes(self._marks_bytes), marks_at)
                os.pwrite(self._own, span.key(), _COUNT.size + slot * _KEY.size)
        if slot < 0:
            return None
        origin = self._lanes_at + (slot - span.number) * self._budget.span_bytes
        marks_origin = self._marks_at + (slot - span.number) * self._marks_bytes
        return LocalBlocks(span.file, self._own, origin, marks_origin)

    def is_full_of_own_spans(self) -> bool:
        """Then no other process can make room."""
        keys = self._keys()
        return all(_key_in(keys, slot) in self._wanted for slot in self._slots)

    def address_of(self, offset: int) -> int:
        lane, within = divmod(offset - self._lanes_at, self._lane_bytes)
        if lane not in self._maps:
            at = self._lanes_at + lane * self._lane_bytes
            self._maps[lane] = mmap.mmap(
                self._shared, self._lane_bytes, prot=mmap.PROT_READ, offset=at
            )
        return int(np.frombuffer(self._maps[lane], np.uint8).ctypes.data) + within

    def _keys(self) -> bytes:
        return os.pread(self._own, self._marks_at - _COUNT.size, _COUNT.size)

    def _vacancy(self, keys: bytes) -> int:
        """In turn, so that neighbours in a file are neighbours in memory."""
        for turn in range(self._allocated, self._allocated + len(self._slots)):
            key = _key_in(keys, slot := self._slots[turn % len(self._slots)])
            if not any(key) or not (
                key in self._wanted
                or self._awaits_others()
                or lock_of_another(self._own, _lock_for(key))
            ):
                self._allocated = turn + 1
                return slot
        return -1

    def _awaits_others(self) -> bool:
        return time.monotonic() < self._deadline and 1 < self._expected > self.arrivals

    @contextmanager
    def _table(self) -> Iterator[bool]:
        """It gives up on a process that was suspended while it held the lock."""
        try:
            yield wait_until(lambda: try_lock(self._own, fcntl.F_WRLCK, _TABLE_LOCK), 0.5)
        finally:
            try_lock(self._own, fcntl.F_UNLCK, _TABLE_LOCK)


def place_of_process() -> str:
    """Processes can meet only if it is the same."""
    with suppress(OSError):
        return f"{machine_id()} {os.stat('/proc/self/ns/net').st_ino}"
    return secrets.token_hex()


def _key_in(keys: bytes, slot: int) -> bytes:
    return keys[slot * _KEY.size : (slot + 1) * _KEY.size]


def _lock_for(key: bytes) -> int:
    """A file's spans get neighbouring bytes, whose locks the kernel joins into one."""
    name, number, visit = _KEY.unpack(key)
    return int(_LANE_LOCKS + _MOST_LANES + (int(name[:15], 16) << 1) + (visit << 28) + number)


def _new_memory(size: int, cleanup: ExitStack) -> int:
    cleanup.callback(os.close, memory := memory_file("shardload-spans"))
    os.ftruncate(memory, size)
    return memory


@contextmanager
def _meeting(address: str, size: int) -> Iterator[int]:
    """The first to come makes the memory. Whoever is there hands it to those who come later."""
    with ExitStack() as cleanup:
        found: list[tuple[int, socket.socket]] = []

        def attempt() -> bool:
            with suppress(ConnectionError):  # The others are just coming or going.
                found.append(_join(address, size, cleanup))
            return bool(found)

        if not wait_until(attempt, _MEETING_SECONDS):
            raise TimeoutError
        memory, door = found[0]
        door.setblocking(False)
        bell, heard = map(cleanup.enter_context, socket.socketpair())
        host = threading.Thread(target=_admit, args=(door, memory, heard), daemon=True)
        try:
            host.start()
        except RuntimeError as error:  # At the limit on threads.
            raise OSError from error
        cleanup.callback(host.join)
        cleanup.callback(bell.shutdown, socket.SHUT_RDWR)
        yield memory


def _join(address: str, size: int, cleanup: ExitStack) -> tuple[int, socket.socket]:
    door = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    with suppress(OSError):
        door.bind(address)
    if door.getsockname():
        door.listen(_MOST_LANES)
        return _new_memory(size, cleanup), door
    with door as visitor:
        visitor.settimeout(GRACE_SECONDS)
        visitor.connect(address)
        _require_same_user(visitor)
        received = socket.recv_fds(visitor, 1, 2)[1]
    for each in received:
        os.set_inheritable(each, False)
        cleanup.callback(os.close, each)
    if len(received) < 2:
        raise ConnectionResetError
    return received[0], cleanup.enter_context(socket.socket(fileno=os.dup(received[1])))


def _admit(door: socket.socket, memory: int, heard: socket.socket) -> None:
    ready = select.poll()
    for each in door, heard:
        ready.register(each, select.POLLIN)
    while heard.fileno() not in dict(ready.poll()):
        with suppress(OSError), door.accept()[0] as visitor:
            _require_same_user(visitor)
            socket.send_fds(visitor, [b"."], [memory, door.fileno()])


def _require_same_user(other: socket.socket) -> None:
    """Anyone may bind or connect to a name in the abstract namespace."""
    credentials = other.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    if struct.unpack("iII", credentials)[1] != os.geteuid():
        raise PermissionError
