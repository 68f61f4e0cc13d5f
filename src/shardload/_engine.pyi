"""The native copy engine (csrc/). Private: loader/transfer/engine.py is its caller."""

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
    MAP = 0
    READ = 1

class Outcome:
    failed_file: int
    """The position in `files` of one that could not be read, or -1."""
    failure: str
    overflowed: list[int]
    """The table rows in which a finite value became infinite."""

def run(
    table: NDArray[np.int64],
    files: Sequence[tuple[int, int]],
    buffers: Sequence[tuple[int, int]],
    threads: int,
    path: ReadPath,
    poll: Callable[[int], object],
) -> Outcome:
    """Run a table of copies without the GIL.

    A row is `struct Copy` of csrc/table.hpp. `files` holds (descriptor, size) and `buffers`
    (address, size). A row that leaves either raises ValueError before anything is written.
    `poll` gets the bytes copied so far; an exception from it, or Ctrl-C, stops the run.
    """

def prefer_huge_pages(address: int, size: int, /) -> None: ...
