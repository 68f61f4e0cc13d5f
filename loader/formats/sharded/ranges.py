"""Small parts of large files."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from shardload.loader.core.files import Access, ByteSource, read_range
from shardload.loader.core.waiting import in_parallel
from shardload.loader.sources.local import LocalFile

READS_AT_ONCE = 32


class Range(NamedTuple):
    file: ByteSource
    offset: int
    length: int


@dataclass(frozen=True, eq=False)
class Window(ByteSource):
    """A range as a file of its own, for parsing. Tensors must be views of the real file."""

    range: Range

    def __str__(self) -> str:
        return str(self.range.file)

    @property
    def size(self) -> int:
        return self.range.length

    def read(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        return self.range.file.read(self.range.offset + offset, length) if length > 0 else b""

    def opened(self) -> AbstractContextManager[Access]:
        raise TypeError(f"the engine cannot read a part of {self} as a file")


def read_ranges(ranges: Iterable[Range]) -> dict[Range, bytes]:
    """They lie within their files. Many are under way at once: each may be a request."""
    by_file, distinct = defaultdict(list), dict.fromkeys(ranges)
    for each in distinct:
        by_file[each.file].append(each)
    # A thread costs more than many reads from a disk.
    threads = 1 if all(isinstance(file, LocalFile) for file in by_file) else READS_AT_ONCE
    step = math.ceil(len(distinct) / threads) or 1
    batches = [own[at : at + step] for own in by_file.values() for at in range(0, len(own), step)]
    found = in_parallel(_read_batch, batches, READS_AT_ONCE)
    return {each: data for batch in found for each, data in batch.items()}


def _read_batch(batch: Sequence[Range]) -> dict[Range, bytes]:
    with batch[0].file.opened() as access:
        return {each: _read(access, each) for each in batch}


def _read(access: Access, wanted: Range) -> bytes:
    """Not through `read`, where a remote file fetches a whole block and lets one thread in."""
    _, offset, length = wanted
    if isinstance(access, int):
        return read_range(access, offset, length)
    if isinstance(access, memoryview):
        return wanted.file.read(offset, length)
    data = bytearray(length)
    access(offset, memoryview(data))
    return bytes(data)
