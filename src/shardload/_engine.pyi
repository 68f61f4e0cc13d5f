"""The native copy engine (csrc/). Private to loader/."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

TABLE_COLUMNS: int

class Element(enum.IntEnum):
    BYTE = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    FLOAT32 = 3
    FLOAT64 = 4

class ReadPath(enum.Enum):
    CACHED = 0
    MAP = 1
    READ = 2
    DIRECT = 3

class Read:
    path: ReadPath
    thread: int
    bytes: int
    start: float
    end: float

class Outcome:
    failed_file: int
    """The position in `files` of one that could not be read, or -1."""
    failure: str
    overflowed: list[int]
    """The table rows in which a finite value became infinite."""
    reads: list[Read]

def run(
    table: NDArray[np.int64],
    files: Sequence[tuple[int, int]],
    buffers: Sequence[tuple[int, int]],
    threads: int,
    cold_paths: Sequence[ReadPath],
    forced: bool,
    poll: Callable[[int], object],
) -> Outcome:
    """Run a table of copies without the GIL.

    A row is `struct Copy` of csrc/table.hpp. `files` holds (descriptor, size) and `buffers`
    (address, size). A row that leaves either raises ValueError before anything is written.
    Ranges that are not cached take their file's path in `cold_paths`; with `forced`, all do.
    `poll` gets the bytes copied so far; an exception from it, or Ctrl-C, stops the run.
    """

def is_cached(descriptor: int, size: int, offset: int, /) -> bool: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
