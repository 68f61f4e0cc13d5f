"""The disk cache: a sparse file for each version of a remote file, with checksums at its end.

An entry's name covers the version, which the store has just stated to this caller. Its bytes are
checked whenever they are read. So nothing on the disk is trusted, and nothing is ever synced.
"""

import fcntl
import functools
import hashlib
import logging
import math
import os
import resource
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from shardload._engine import BLOCK_BYTES
from shardload.loader.core.errors import UsageError, printable, quote
from shardload.loader.core.files import cache_folder
from shardload.loader.core.waiting import REQUESTS_AT_ONCE, in_parallel
from shardload.loader.storage.blocks import (
    MARK_BYTES,
    CannotStore,
    LocalBlocks,
    Origin,
    blocks_of,
    runs,
)

LIMIT_VARIABLE = "SHARDLOAD_CACHE_GB"

_LAYOUT = 1
_SUFFIX = ".blocks"
_SHARE_OF_THE_DISK = 0.8
_LOCK_SECONDS = 30

_log = logging.getLogger("shardload")

_File = TypeVar("_File", bound=Origin)

Wanted = NDArray[np.bool_]
"""For each block of a file."""


@contextmanager
def open_entries(wanted: Mapping[_File, Wanted]) -> Iterator[dict[_File, LocalBlocks]]:
    """For those files whose wanted blocks are there, or have room. None is dropped meanwhile."""
    entries: dict[_File, LocalBlocks] = {}
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
    names = in_parallel(lambda file: file.lasting_name(), list(wanted), REQUESTS_AT_ONCE)
    files = [file for file, name in zip(wanted, names, strict=True) if name][:most]
    with ExitStack() as opened:
        for file in files:
            with _going_on_without():
                entries[file] = opened.enter_context(_entry(file))
        with_room = {}
        for file, entry in entries.items():
            with _going_on_without():
                _reserve(entry, wanted[file])
                with_room[file] = entry
        yield with_room


def read_through(
    file: Origin, offset: int, target: memoryview, stopped: Callable[[], bool]
) -> bool:
    """For reads that nobody planned, and to mend damage. False if the caller must fetch it."""
    blocks = blocks_of(offset, offset + target.nbytes)
    with _going_on_without(), _entry(file) as entry:
        if entry.read(offset, target):
            return True
        if target.nbytes >= BLOCK_BYTES:  # Scattered short reads would each cost a block.
            wanted = np.zeros(len(blocks_of(0, file.size)), bool)
            wanted[blocks.start : blocks.stop] = True
            _reserve(entry, wanted)
            entry.fetch(blocks, stopped)
            return entry.read(offset, target)
    return False


def warn(reason: object) -> None:
    _warn_once(f"not everything is kept in the cache at {cache_folder()}: {reason}")


@functools.cache
def _warn_once(text: str) -> None:
    _log.warning("%s", printable(text))


@contextmanager
def _going_on_without() -> Iterator[None]:
    try:
        yield
    except InterruptedError:
        raise
    except (OSError, CannotStore) as error:
        warn(getattr(error, "strerror", None) or error)


def _own_folder() -> Path:
    """Inside the one that was named, which may be a volume that others can write to."""
    folder = Path(cache_folder()).expanduser() / f"shardload-{os.geteuid()}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.is_symlink() or (status := folder.lstat()).st_uid != os.geteuid():
        raise CannotStore(f"{folder} is a link, or belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


@contextmanager
def _entry(file: Origin) -> Iterator[LocalBlocks]:
    name = hashlib.sha256(f"{_LAYOUT} {file.lasting_name()}".encode()).hexdigest()[:40]
    count = len(blocks_of(0, file.size))
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    descriptor = os.open(_own_folder() / f"{name}{_SUFFIX}", flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)  # It is in use.
        if (status := os.fstat(descriptor)).st_uid != os.geteuid():
            raise CannotStore("an entry belongs to another user")
        if status.st_size != (size := count * (BLOCK_BYTES + MARK_BYTES)):
            os.ftruncate(descriptor, size)
        os.utime(descriptor)
        yield LocalBlocks(file, descriptor, 0, count * BLOCK_BYTES, seed=int(name[:15], 16))
    finally:
        with suppress(OSError):  # A fork would keep the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _reserve(entry: LocalBlocks, wanted: Wanted) -> None:
    """Take the disk's space now, so that every process counts it, and none runs out later."""
    if not (absent := wanted & (entry.marks(range(len(wanted))) == 0)).any():
        return
    from filelock import FileLock

    folder, marks_bytes = _own_folder(), len(wanted) * MARK_BYTES
    with FileLock(folder / "lock", _LOCK_SECONDS, mode=0o600):
        status = os.fstat(entry.descriptor)  # Another process may have taken the same space.
        more = min(
            int(absent.sum()) * BLOCK_BYTES + marks_bytes, status.st_size - _space_of(status)
        )
        _make_room(folder, max(0, more))
        os.posix_fallocate(entry.descriptor, entry.marks_origin, marks_bytes)
        for run in runs(absent):
            os.posix_fallocate(entry.descriptor, run.start * BLOCK_BYTES, len(run) * BLOCK_BYTES)


def _make_room(folder: Path, nbytes: int) -> None:
    """Drop the entries that were used longest ago, but none in vain, and none that is in use."""
    found = {}
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError):
            found[path] = path.lstat()
    used = sum(map(_space_of, found.values()))
    limit = _limit(used + shutil.disk_usage(folder).free)
    excess, doomed = used + nbytes - limit, []
    for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
        if excess > 0 and not _is_in_use(path):
            doomed.append(path)
            excess -= _space_of(found[path])
    if excess > 0:
        raise CannotStore(f"its limit is {limit / 1e9:.3g} GB; free space, or set {LIMIT_VARIABLE}")
    for path in doomed:
        path.unlink(missing_ok=True)


def _is_in_use(path: Path) -> bool:
    try:
        with path.open("rb") as entry:
            fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _space_of(status: os.stat_result) -> int:
    return status.st_blocks * 512


def _limit(room: int) -> float:
    if not (text := os.environ.get(LIMIT_VARIABLE, "").strip()):
        return room * _SHARE_OF_THE_DISK
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(room, float(text) * 1e9)
    raise UsageError(f"{LIMIT_VARIABLE} is {quote(text)}; give a number of GB, such as 200")
