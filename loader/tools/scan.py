"""Scanning stored bytes without torch: for NaN and infinity, and for a zip file's checksums."""

import itertools
import math
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from shardload.loader.core.dtypes import BY_CODE, ElementType
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.core.formulas import Coding
from shardload.loader.core.values import Computed, Joined, LazyTensor, Stored, blocks
from shardload.loader.formats import safetensors
from shardload.loader.formats.shard import SNIFFED_BYTES
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC, Archive
from shardload.loader.formats.torch_file.pickles import Damaged
from shardload.loader.quant.decoder import Decoder
from shardload.loader.quant.recipe import Dequantize
from shardload.loader.storage.ranges import Range, ReadRanges, Window

CHUNK_BYTES = 4 << 20

# A value is not finite if its bits, under the first number, reach the second.
_NOT_FINITE = {
    "F16": (0x7FFF, 0x7C00),
    "BF16": (0x7FFF, 0x7F80),
    "F32": (0x7FFF_FFFF, 0x7F80_0000),
    "F64": (0x7FFF_FFFF_FFFF_FFFF, 0x7FF0_0000_0000_0000),
    "F8_E4M3": (0x7F, 0x7F),
    "F8_E5M2": (0x7F, 0x7C),
    "F8_E8M0": (0xFF, 0xFF),
}
_NEGATIVE_ZERO_IS_NAN = ("F8_E4M3FNUZ", "F8_E5M2FNUZ")


def can_scan(value: Stored) -> bool:
    return value.element.code in _NOT_FINITE or value.element.code in _NEGATIVE_ZERO_IS_NAN


def stored_values(value: LazyTensor) -> Iterator[Stored]:
    """Its stored parts. Where blocks of codes have float scales inside them, only those."""
    if isinstance(value, Joined):
        for part in value.parts:
            yield from stored_values(part)
    elif not isinstance(value, Computed) or not value.numel():
        yield from value.stored_parts()
    elif isinstance(recipe := value.recipe, Dequantize) and len(recipe.sources) == 1:
        for stored in value.stored_parts():
            yield from list(_floats_within(stored, recipe.decoder)) or [stored]
    else:
        for part in recipe.inputs(value.start, value.shape):
            yield from stored_values(part)


def _floats_within(rows: Stored, decoder: Decoder) -> Iterator[Stored]:
    """`rows` has the bytes of whole blocks."""
    if (coding := decoder.coding) and (element := coding.floats):
        yield _one_in_each_block(rows, coding, element)
    elif coding and coding.table and coding.count == 1:  # MXFP4's power of two.
        yield _one_in_each_block(rows, coding, BY_CODE["F8_E8M0"])
    for grid in filter(None, decoder.grids):
        yield from _floats_within(rows, grid)


def _one_in_each_block(rows: Stored, coding: Coding, element: ElementType) -> Stored:
    offset = rows.offset + coding.fields[0].positions[0] // 8
    shape = (*rows.shape[:-1], rows.shape[-1] // coding.nbytes)
    strides = tuple(step // element.size for step in (*rows.strides[:-1], coding.nbytes))
    return Stored(rows.file, offset, shape, strides, element)


def chunks(value: Stored) -> Iterator[Stored]:
    """Views in file order that hold each element, and span about `CHUNK_BYTES` at most."""
    if not value.numel():
        return
    whole = value.in_file_order()
    shape, strides = whole.shape, whole.strides
    limit = min(CHUNK_BYTES * math.prod(shape) // whole.span, CHUNK_BYTES)
    for start, extent in blocks(shape, max(limit, 1)):
        offset = whole.offset + sum(map(int.__mul__, start, strides)) * whole.element.size
        yield Stored(whole.file, offset, extent, strides, whole.element)


def ranges(start: int, size: int) -> list[tuple[int, int]]:
    """The offset and length of each chunk of these bytes."""
    return [(start + at, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES)]


def zero_runs(chunk: Stored, data: bytes) -> list[int]:
    """An offset in the file within each run of zeros that is as long as a page."""
    size = 2048  # Such a run covers one of these, wherever it begins.
    pieces = np.frombuffer(data, np.uint64, len(data) // size * size // 8).reshape(-1, size // 8)
    likely = np.flatnonzero(pieces[:, 0] == 0)
    zero = likely[~pieces[likely].any(axis=1)]
    return [chunk.offset + size * int(n) for n in zero[np.diff(zero, prepend=-2) > 1]]


def count_not_finite(chunk: Stored, data: bytes, *, only_nan: bool) -> int:
    if len(data) < chunk.span:
        raise CheckpointError(f"{chunk.file} shrank while it was read")
    size = chunk.element.size
    strides = [stride * size for stride in chunk.strides]
    bits = np.ndarray(chunk.shape, f"<u{size}", data, strides=strides)
    if chunk.element.code in _NEGATIVE_ZERO_IS_NAN:
        return int(np.count_nonzero(bits == 0x80))
    mask, least = _NOT_FINITE[chunk.element.code]
    if only_nan and least < mask:  # Else the type has no infinity.
        least += 1
    magnitudes = bits & mask
    return int(np.count_nonzero(magnitudes >= least)) if magnitudes.max() >= least else 0


Named = tuple[str, Stored]


class ValueScanner:
    """Its `read` is a `ReadRanges`, and gives `look` each chunk of `file` that passes whole."""

    def __init__(
        self,
        file: ByteSource,
        chunks: Iterable[Named],
        read: ReadRanges,
        look: Callable[[str, Stored, bytes], None],
    ) -> None:
        self._file, self._read, self._look = file, read, look
        self._coming = deque(sorted(chunks, key=lambda named: named[1].offset))
        self._missed: list[Named] = []
        self._start, self._kept = 0, b""

    def read(
        self, file: ByteSource, ranges: Sequence[tuple[int, int]]
    ) -> Generator[bytes, None, None]:
        with closing(self._read(file, ranges)) as arrivals:
            for (offset, _), data in zip(ranges, arrivals, strict=True):
                if file == self._file:
                    self._take(offset, data)
                yield data

    def unseen(self) -> list[Named]:
        return [*self._missed, *self._coming]

    def _take(self, offset: int, data: bytes) -> None:
        if offset == self._start + len(self._kept):
            offset, data = self._start, self._kept + data
        self._start, self._kept = 0, b""
        while self._coming:
            name, chunk = self._coming[0]
            first = chunk.offset - offset
            if first < 0:
                self._missed.append((name, chunk))
            elif first + chunk.span <= len(data):
                self._look(name, chunk, data[first : first + chunk.span])
            else:
                self._start, self._kept = chunk.offset, data[first:]
                return
            self._coming.popleft()


CHECKSUM_ORIGIN = "its own CRC-32"


class Member(NamedTuple):
    name: str
    source: ByteSource
    start: int
    size: int
    checksum: int


def checked_members(file: ByteSource) -> list[Member]:
    """Empty unless it is a zip with checksums: torch can be told to leave them all at zero."""
    start = file.read(0, SNIFFED_BYTES)
    if not start.startswith(ZIP_MAGIC) or safetensors.is_header(start):
        return []
    members: list[Member] = []
    end = file.size
    while end:  # DCP writes zips end to end, and each is found by its own end.
        try:
            own, end = _last_zip(file, end)
        except Damaged as fault:
            if members:  # Something else lies between them.
                return []
            raise CheckpointError(
                f"{file} is damaged: {fault}; download or copy it again"
            ) from None
        if not any(member.checksum for member in own):
            return []
        members += own
    return sorted(members, key=lambda member: member.start)


def _last_zip(file: ByteSource, end: int) -> tuple[list[Member], int]:
    """The members of the zip that ends at `end`, and where it starts."""
    window = Window(Range(file, 0, end))
    archive, members = Archive(file if end == file.size else window), []
    for name, entry in archive.members.items():
        if entry.file_size:
            source, start = archive.locate(name)
            source = file if source is window else source
            members.append(Member(name, source, start, entry.file_size, entry.CRC))
    return members, archive.start


def compare_checksums(
    file: ByteSource, members: Sequence[Member], problems: list[str], read: ReadRanges
) -> Iterator[int]:
    """Yields the bytes that it reads, and adds to `problems`."""
    for source, local_world_size in itertools.groupby(members, lambda member: member.source):
        parts = [(member, ranges(member.start, member.size)) for member in local_world_size]
        with closing(read(source, [part for _, theirs in parts for part in theirs])) as chunks:
            for member, theirs in parts:
                checksum = 0
                for data in itertools.islice(chunks, len(theirs)):
                    checksum = zlib.crc32(data, checksum)
                    yield len(data)
                if checksum != member.checksum:
                    place = f" (at byte {member.start:,})" if source is file else ""
                    problems.append(
                        f"{quote(member.name)} in {file} does not match its CRC-32{place}; "
                        "download or copy the file again"
                    )
            next(chunks, None)  # At its end, it raises if the file has changed.
