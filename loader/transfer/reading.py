"""Which path the engine reads uncached ranges by, and the account of what it did."""

import mmap
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from shardload import _engine
from shardload._engine import ReadPath
from shardload.loader import trace
from shardload.loader.errors import UsageError, quote
from shardload.loader.files import READ_PATH_VARIABLE, ByteSource

_CHOICES = {"auto": None, "map": ReadPath.MAP, "read": ReadPath.READ, "direct": ReadPath.DIRECT}


def forced_path() -> ReadPath | None:
    choice = os.environ.get(READ_PATH_VARIABLE, "").strip().lower() or "auto"
    if choice not in _CHOICES:
        raise UsageError(
            f"{READ_PATH_VARIABLE} is {quote(choice)}; use one of {', '.join(_CHOICES)}"
        )
    return _CHOICES[choice]


@dataclass
class Reading:
    """The reads of one load."""

    alone: bool = False
    """Whether no other rank on this machine reads the same files."""
    forced: ReadPath | None = field(default_factory=forced_path)
    _paths: dict[ByteSource, ReadPath] = field(default_factory=dict)
    _bytes: Counter[ReadPath] = field(default_factory=Counter)
    _lock: threading.Lock = field(default_factory=threading.Lock)  # A GPU's slots fill in parallel.

    def cold_path(self, file: ByteSource, descriptor: int) -> ReadPath:
        """Direct reads are the fastest, but share nothing with other ranks or with a restart."""
        if self.forced is not None:
            return self.forced
        with self._lock:
            if file not in self._paths:
                direct = self.alone and not _was_loaded_before(file, descriptor)
                self._paths[file] = ReadPath.DIRECT if direct else ReadPath.MAP
            return self._paths[file]

    def account(self, reads: Sequence[_engine.Read]) -> None:
        with self._lock:
            for read in reads:
                self._bytes[read.path] += read.bytes
        caller = threading.current_thread()
        owner = "" if caller is threading.main_thread() else f" of {caller.name}"
        for read in reads if trace.active() else ():
            name = f"read ({read.path.name.lower()})"
            trace.record(name, f"reader {read.thread}{owner}", read.start, read.end)

    def summary(self) -> str:
        total = self._bytes.total()
        shares = ((path.name.lower(), count / total) for path, count in self._bytes.most_common())
        return ", ".join(f"{name} {share:.0%}" for name, share in shares) or "nothing to read"


_CURRENT: ContextVar[Reading] = ContextVar("reading")


def current_reading() -> Reading:
    return _CURRENT.get(None) or Reading()


@contextmanager
def reading(alone: bool) -> Iterator[Reading]:
    token = _CURRENT.set(Reading(alone))
    try:
        yield _CURRENT.get()
    finally:
        _CURRENT.reset(token)


def _was_loaded_before(file: ByteSource, descriptor: int) -> bool:
    """Whether an earlier load left its mark: one page of the file, in the page cache.

    So the second start fills the cache and the third finds it warm, with no state on any disk.
    """
    mark = file.size * 5 // 7 // mmap.PAGESIZE * mmap.PAGESIZE
    marked = _engine.is_cached(descriptor, file.size, mark)
    if not marked:
        os.posix_fadvise(descriptor, mark, mmap.PAGESIZE, os.POSIX_FADV_WILLNEED)
    return marked
