"""How one load reads: by which paths, on how many threads, and who checks the values."""

import mmap
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardload import _engine
from shardload._engine import ReadPath
from shardload.loader.core import dtypes
from shardload.loader.core.dtypes import OVERFLOW_HEADING, ElementType, overflow_problem
from shardload.loader.core.errors import UsageError, quote, refuse_if
from shardload.loader.core.files import READ_PATH_VARIABLE, ByteSource, Filler
from shardload.loader.core.host import cores_of_rank, ranks_on_this_machine

if TYPE_CHECKING:
    from shardload.loader.storage.fetcher import Fetcher

# The smallest float32 that each type rounds to infinity. Every cast passes through float32.
_ROUNDS_TO_INFINITY = {
    dtypes.FLOAT16: 65520.0,
    dtypes.BFLOAT16: float.fromhex("0x1.ffp127"),
    dtypes.FLOAT32: float("inf"),
}


class OutOfRange(NamedTuple):
    """Some values of the tensor `name` are not finite, or are too large for float16."""

    name: str
    file: ByteSource | None
    """None for values that were computed."""
    element: ElementType
    held: ElementType
    """What they were cast to."""
    largest: float
    """Of the finite magnitudes."""
    has_nan: bool
    has_infinity: bool

    @property
    def overflowed(self) -> bool:
        if self.held is self.element or self.held not in _ROUNDS_TO_INFINITY:
            return False
        with np.errstate(over="ignore"):
            return float(np.float32(self.largest)) >= _ROUNDS_TO_INFINITY[self.held]


@dataclass
class ValueStats:
    out_of_range: list[OutOfRange] = field(default_factory=list)
    zeros: dict[ByteSource, set[int]] = field(default_factory=dict)
    """Offsets at which something that was read begins or ends with zero bytes, or has many."""

    def refuse_overflows(self) -> None:
        casts = {(e.name, e.element, e.held): None for e in self.out_of_range if e.overflowed}
        refuse_if(sorted(overflow_problem(*cast) for cast in casts), OVERFLOW_HEADING)


MAX_THREADS = 16  # Past this, memory bandwidth is the limit.

_CHOICES = {"auto": None, "map": ReadPath.MAP, "read": ReadPath.READ, "direct": ReadPath.DIRECT}


def forced_path() -> ReadPath | None:
    choice = os.environ.get(READ_PATH_VARIABLE, "").strip().lower() or "auto"
    if choice not in _CHOICES:
        raise UsageError(
            f"{READ_PATH_VARIABLE} is {quote(choice)}; use one of {', '.join(_CHOICES)}"
        )
    return _CHOICES[choice]


def reader_threads(local_world_size: int | None = None) -> int:
    """This rank's share of the cores. torch's own count is no guide: torchrun sets it to 1."""
    return min(MAX_THREADS, cores_of_rank(local_world_size or ranks_on_this_machine()))


@dataclass
class ReadContext:
    """The reads of one load, on any number of devices."""

    threads: int = field(default_factory=reader_threads)
    alone: bool = False
    """Whether no other rank on this machine reads the same files."""
    check: Callable[[ValueStats], None] | None = None
    """Raises for values that it refuses. Without it, only casts and arithmetic are looked at."""
    forced: ReadPath | None = field(default_factory=forced_path)
    stats: ValueStats = field(default_factory=ValueStats)
    bytes_by_path: Counter[ReadPath] = field(default_factory=Counter)
    bytes_in_place: int = 0
    """What reads brought straight to a parameter or to the ring, with no copy after."""
    cold_paths: dict[ByteSource, ReadPath] = field(default_factory=dict)
    local_world_size: int = field(default_factory=ranks_on_this_machine)
    """The ranks on this machine, this one included."""
    fetcher: "Fetcher | None" = None
    """While remote bytes are being fetched ahead."""

    @property
    def may_read_directly(self) -> bool:
        return self.alone if self.forced is None else self.forced is ReadPath.DIRECT

    def cold_path(self, file: ByteSource, descriptor: int) -> ReadPath:
        """Direct reads share nothing with other ranks or with a restart."""
        if self.forced is not None:
            return self.forced
        if file not in self.cold_paths:
            direct = self.alone and not _was_loaded_before(file, descriptor)
            self.cold_paths[file] = ReadPath.DIRECT if direct else ReadPath.MAP
        return self.cold_paths[file]

    def fill(self, file: ByteSource, direct: Filler, offset: int, target: memoryview) -> None:
        """From what has been fetched ahead, if anything has."""
        if fetcher := self.fetcher:
            fetcher.fill(file, direct, offset, target)
        else:
            direct(offset, target)

    def check_values(self) -> None:
        """Refuse what was found since the last call. Damage comes first: it overflows too."""
        stats, self.stats = self.stats, ValueStats()
        if self.check:
            self.check(stats)
        stats.refuse_overflows()

    def summary(self) -> str:
        total, counts = self.bytes_by_path.total(), (+self.bytes_by_path).most_common()
        shares = (f"{path.name.lower()} {count / total:.0%}" for path, count in counts)
        return ", ".join(shares) or "nothing to read"


def _was_loaded_before(file: ByteSource, descriptor: int) -> bool:
    """Whether an earlier load left its mark: one page of the file, in the page cache.

    So the second start fills the cache and the third finds it warm, with no state on any disk.
    """
    mark = file.size * 5 // 7 // mmap.PAGESIZE * mmap.PAGESIZE
    marked = _engine.is_cached(descriptor, file.size, mark)
    if not marked:
        os.posix_fadvise(descriptor, mark, mmap.PAGESIZE, os.POSIX_FADV_WILLNEED)
    return marked
