"""The native copy engine (csrc/). Private to loader/."""

import enum
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

_Memory = tuple[int, int]
"""An address and a size in bytes."""
_Strided = tuple[int, int, int, int]
"""The address, stride, count and length of some rows, in bytes."""
_Rows = NDArray[np.int64]
"""Each is a `struct Copy` of csrc/table.hpp."""

TABLE_COLUMNS: int
BLOCK_BYTES: int
TASK_BYTES: int
LARGEST_GAP: int
"""A task reads across gaps up to this size."""
NONE: int
"""In a row: no buffer, no tag or no formula."""
LARGEST_ORDINARY: float
ALIGNED_BYTES: int
ALIGNED_FLOATS: int
TILE_GROUPS: int
DESCRIPTOR_BYTES: int

class Element(enum.IntEnum):
    """The names are those of safetensors."""

    BYTE = 0
    F16 = 1
    BF16 = 2
    F32 = 3
    F64 = 4
    F8_E4M3 = 5
    F8_E5M2 = 6

class ReadPath(enum.Enum):
    CACHED = 0
    MAP = 1
    READ = 2
    DIRECT = 3
    MEMORY = 4
    FILL = 5

class ReadError(Exception):
    """`Job.failed_source` could not be read."""

class Codebook:
    """See csrc/coding.hpp."""

    def __init__(
        self,
        period_bytes: int,
        fields: Sequence[tuple[int, Sequence[int]]],
        length: int,
        entries: Sequence[float],
        firsts: Sequence[int],
        /,
    ) -> None: ...

class Coding:
    """See csrc/coding.hpp."""

    @overload
    def __init__(self, books: Sequence[Codebook], /) -> None: ...
    @overload
    def __init__(
        self,
        period_bytes: int,
        fields: Sequence[tuple[int, Sequence[int]]],
        flip: int,
        offset: int,
        table: Sequence[float],
        /,
    ) -> None: ...

class Decoder:
    """See csrc/decoder.hpp."""

    def __init__(
        self,
        source: int,
        element: int,
        coding: Coding | None,
        downwards: bool,
        floats: tuple[int, int],
        block: tuple[int, int],
        flat_width: int,
        grids: Sequence[Decoder | None],
        times: float,
        plus: float,
        divides: bool,
        groups: int,
        of_rows: bool,
        /,
    ) -> None: ...
    @property
    def keeps_rows(self) -> bool:
        """Whether any rows of its codes can be decoded without the others."""

class Matrix:
    """See csrc/matrix.hpp. `order` is int32."""

    def __init__(
        self,
        decoder: Decoder,
        area: tuple[int, int, int, int],
        transposed: bool,
        sources: Sequence[_Strided | None],
        order: _Memory,
        /,
    ) -> None: ...
    def multiply(
        self, inputs: _Strided, kind: int, outputs: _Strided, turned: bool, threads: int, /
    ) -> None: ...

class Formula:
    """See csrc/formula.hpp. Factors and lengths are row-major float32, and are copied."""

    def __init__(self, matrix: Matrix, /) -> None: ...
    def add_product(self, up: _Memory, down: _Memory, alpha: float, /) -> None: ...
    def set_lengths(
        self, lengths: _Memory, first: int, count: int, measured: int, scaled: int, /
    ) -> None: ...
    def run(
        self, target: _Strided, kind: int, threads: int, of_torch: bool, /
    ) -> tuple[float, bool, bool]:
        """The largest finite magnitude unless it is ordinary, and any NaN or infinity."""

def instruction_sets() -> list[str]:
    """Those that decoding may use on this CPU, the fastest first."""

def use_instruction_set(name: str, /) -> None:
    """For tests: leave out the faster ones."""

class Read:
    path: ReadPath
    thread: int
    start: float
    end: float

class OutOfRange:
    """Values past `LARGEST_ORDINARY`, in the rows with this tag."""

    tag: int
    in_result: bool
    largest: float
    has_nan: bool
    has_infinity: bool

class Zeros:
    tag: int
    offset: int

class Account:
    bytes_by_path: list[int]
    bytes_in_place: int
    reads: list[Read]
    out_of_range: list[OutOfRange]
    zeros: list[Zeros]

class PrivateMap:
    """A writable map of a whole file, which the file never sees. See csrc/mapping.hpp."""

    usable: bool
    bytes: NDArray[np.uint8]
    def __init__(self, descriptor: int, size: int, /) -> None: ...
    def detach(self, kept: Sequence[tuple[int, int]], /) -> bool: ...

class Job:
    """See csrc/job.hpp. Keep buffers, descriptors and fillers alive until `stop` has returned."""

    bytes_done: int
    failed_source: int
    def __init__(
        self, threads: int, cpus: Sequence[int] = (), fills_ring: bool = False, traced: bool = False
    ) -> None: ...
    def open_file(
        self, number: int, descriptor: int, size: int, cold_path: ReadPath, forced: bool, /
    ) -> None: ...
    def open_map(self, number: int, descriptor: int, mapping: PrivateMap, /) -> None: ...
    def open_memory(self, number: int, memory: _Memory, /) -> None: ...
    def open_filler(
        self, number: int, size: int, fill: Callable[[int, memoryview], object], in_flight: int = 8
    ) -> None:
        """The job adds threads until `in_flight` calls of `fill` can wait at once."""

    def open_buffered(
        self, number: int, size: int, blocks: _Memory, fill: Callable[[int, memoryview], object], /
    ) -> None:
        """`blocks` has a uint64 for each block: its address, or 0 if `fill` must bring it."""

    def open_cached(
        self,
        number: int,
        size: int,
        blocks: _Memory,
        fill: Callable[[int, memoryview], object],
        descriptor: int,
        seed: int,
        /,
    ) -> None:
        """`blocks` has `checksums`. `fill` brings the blocks of the file that do not match."""

    def close_sources(self) -> None: ...
    def submit(
        self, rows: _Rows, buffers: Sequence[_Memory], formulas: Sequence[Formula], /
    ) -> int:
        """A row that leaves its source or buffer raises ValueError before anything is written."""

    def copy(
        self, source: int, offset: int, address: int, tag: int, geometry: Sequence[int], /
    ) -> None:
        """One row, at once. `geometry` is a `Geometry` of loader/storage/job.py."""

    def prefault(self, ranges: Sequence[_Memory], /) -> None: ...
    def wait(self, ticket: int, seconds: float, /) -> bool: ...
    def stop(self) -> None: ...
    def take_account(self) -> Account: ...

class PackedSlot:
    """See csrc/packing.hpp."""

    fills: _Rows
    sends: list[tuple[int, int, int, int]]
    scatters: _Rows
    descriptors: bytes
    tiles: int
    has_casts: bool
    end: int

class Difference:
    """How floats differ from those that they replace, apart from any that were not finite."""

    changed: int
    broken: int
    """How many are not finite now."""
    largest: float
    squares: float
    squares_before: float
    def add(self, kind: int, before: memoryview, after: memoryview, /) -> None: ...

def pack(
    rows: _Rows, buffers: Sequence[_Memory], slot: int, direct: int, for_direct_reads: bool, /
) -> list[PackedSlot]: ...
def scan_header(
    text: bytes, data_start: int, /
) -> tuple[list[str], list[int], list[int], list[int], list[str], str | None] | None:
    """Each tensor's name, kind, start and end; the JSON of one entry of each kind; the metadata's.

    None unless the safetensors header is spelled in the usual way.
    """

def scan_index(text: bytes, start: int, /) -> tuple[dict[str, list[str]], int] | None:
    """For each value of the JSON object at `start`, its keys; and where the object ends.

    None unless it has only plain strings.
    """

def has_slow_faults(descriptor: int, /) -> bool:
    """Whether the file is on a network or FUSE file system."""

def checksums(memory: _Memory, seed: int, /) -> list[int]:
    """One for each `BLOCK_BYTES`, and never 0. The seed goes up by one with each."""

def is_cached(descriptor: int, size: int, offset: int, /) -> bool: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
def sample(address: int, count: int, step: int, width: int, /) -> bytes:
    """See csrc/pages.hpp."""

def touch(address: int, size: int, /) -> None: ...
def birth_ns(path: Path, /) -> int | None:
    """When a file was created. None if the file system cannot tell."""

def start_writeback(descriptor: int, /) -> None:
    """Send what has been written to the disk, without waiting. `fsync` reports any failure."""

def exchange_paths(a: Path, b: Path, /) -> bool:
    """Swap two names in one step, if the file system can. NFS, for one, cannot."""
