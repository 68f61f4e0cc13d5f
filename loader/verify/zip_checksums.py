"""The CRC-32 that a zip file, as torch.save writes them, has for each of its members."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.engine.ahead import ReadRanges
from shardload.loader.formats import safetensors
from shardload.loader.formats.shard import SNIFFED_BYTES
from shardload.loader.formats.sharded.ranges import Range, Window
from shardload.loader.formats.torch_file.archive import ZIP_MAGIC, Archive
from shardload.loader.formats.torch_file.pickles import Damaged
from shardload.loader.verify.scan import ranges

ORIGIN = "its own CRC-32"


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


def compare(
    file: ByteSource, members: Sequence[Member], problems: list[str], read: ReadRanges
) -> Iterator[int]:
    """Yields the bytes that it reads, and adds to `problems`."""
    for source, neighbours in itertools.groupby(members, lambda member: member.source):
        parts = [(member, ranges(member.start, member.size)) for member in neighbours]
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
