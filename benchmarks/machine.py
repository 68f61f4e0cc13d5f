"""The state of the machine: its page cache, its free memory, and its ceilings."""

import mmap
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

BLOCK = 4 << 20
CORES = len(os.sched_getaffinity(0))


def evict(files: Sequence[str]) -> None:
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill_cache(files: Sequence[str]) -> None:
    """By plain reads, so that no contender's way of filling it favours that contender."""
    evict(files)
    read_through(files)


def read_through(files: Sequence[str]) -> None:
    block = bytearray(BLOCK)
    for path in files:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(block):
                pass


def touched_memory(size: int) -> np.ndarray:
    """A virtual machine may give idle pages to its host. Touching and freeing takes them back."""
    memory = mmap.mmap(-1, size + BLOCK, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array = array[-array.ctypes.data % (2 << 20) :][:size]
    array[:: mmap.PAGESIZE] = 1
    return array


def process_counter(file: str, name: str) -> int:
    return int(re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[1])


def describe() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": CORES,
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / 1e9),
        "kernel": platform.release().split("-")[0],
    }


def direct_read_rate(files: Sequence[str], repeats: int) -> float | None:
    """Bytes per second with eight 4 MiB requests in flight, the data going nowhere."""
    try:
        descriptors = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in files]
    except OSError:
        return None
    blocks = [(fd, at) for fd in descriptors for at in range(0, os.fstat(fd).st_size, BLOCK)]
    buffers = [touched_memory(BLOCK) for _ in range(8)]

    def read(thread: int) -> int:
        return sum(os.preadv(fd, [buffers[thread]], at) for fd, at in blocks[thread::8])

    try:
        return _rate(read, 8, repeats)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def memcpy_rate(repeats: int) -> float:
    """Bytes per second on all cores, between pages that are already touched."""
    pairs = [[touched_memory((1 << 30) // CORES) for _ in range(2)] for _ in range(CORES)]

    def copy(thread: int) -> int:
        np.copyto(*pairs[thread])
        return len(pairs[thread][0])

    return _rate(copy, CORES, repeats)


def _rate(work: Callable[[int], int], threads: int, repeats: int) -> float:
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(repeats):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return statistics.median(rates)
