"""The state of the machine: its page cache and its free memory."""

import mmap
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

BLOCK = 4 << 20
CORES = len(os.sched_getaffinity(0))


def files_in(*folders: Path) -> list[Path]:
    """A checkpoint that has safetensors files is only those."""
    found = (sorted(f.glob("*.safetensors")) or sorted(f.rglob("[!.]*")) for f in folders)
    return [path for paths in found for path in paths if path.is_file()]


def sync(files: Sequence[Path]) -> None:
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def evict(files: Sequence[Path]) -> None:
    sync(files)
    for path in files:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(files: Sequence[Path]) -> None:
    """Plain reads, so that no contender's way of filling the cache favours that contender."""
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
