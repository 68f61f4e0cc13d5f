"""The members of a zip file, as ranges of bytes. Only its directory and local headers are read."""

import bz2
import io
import lzma
import os
import struct
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from shardload.loader.core.errors import MAX_HEADER_BYTES, CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.core.host import memory_file
from shardload.loader.formats.torch_file.pickles import Damaged
from shardload.loader.storage.remote_file import RemoteFile

METHODS = (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)

_CHUNK_BYTES = 1 << 20
_LZMA_MEMORY_BYTES = 256 << 20
_LINGER_SECONDS = 2.0


@dataclass(frozen=True, eq=False)
class CompressedMember(ByteSource):
    """The member's content. The engine reads it from a nameless scratch file."""

    container: ByteSource
    start: int
    entry: zipfile.ZipInfo

    def __str__(self) -> str:
        return f"{quote(self.entry.filename)} in {self.container}"

    @property
    def size(self) -> int:
        return self.entry.file_size

    @property
    def whole_file(self) -> ByteSource:
        return self.container

    @property
    def memory_when_open(self) -> int:
        """A load from a server needs no disk, so there the scratch file is in memory."""
        return self.size if isinstance(self.container, RemoteFile) else 0

    def read(self, offset: int, length: int) -> bytes:
        parts, position = [], 0
        for chunk in self._chunks():  # To the end, where the checksum is compared.
            parts.append(chunk[max(offset - position, 0) : max(offset + length - position, 0)])
            position += len(chunk)
        return b"".join(parts)

    @contextmanager
    def opened(self) -> Iterator[int]:
        with self.container.opened():
            scratch = _LINGERING.take(self) or self._unpacked()
            try:
                yield scratch.fileno()
            finally:
                _LINGERING.give(self, scratch)

    def _unpacked(self) -> IO[bytes]:
        try:
            with self._scratch() as scratch:
                scratch.writelines(self._chunks())
                return open(os.dup(scratch.fileno()), "rb")
        except OSError as error:
            raise CheckpointError(
                f"{self} is compressed, and cannot be unpacked to a temporary file: "
                f"{error.strerror}; set TMPDIR to a folder with more free space"
            ) from None

    def _scratch(self) -> IO[bytes]:
        if self.memory_when_open:
            return open(memory_file("shardload-unpacked"), "w+b")
        return tempfile.TemporaryFile()

    def _chunks(self) -> Iterator[bytes]:
        count = checksum = 0
        try:
            for chunk in self._decompressed():
                count, checksum = count + len(chunk), zlib.crc32(chunk, checksum)
                if count > self.size:
                    break
                yield chunk
        except (zlib.error, lzma.LZMAError, OSError):  # bz2 raises the last.
            count = -1
        if (count, checksum) != (self.size, self.entry.CRC):
            raise CheckpointError(f"{self} is damaged; download or copy the file again")

    def _decompressed(self) -> Iterator[bytes]:
        """In bounded steps, which `zipfile` does not take for every method."""
        position, end = self.start, self.start + self.entry.compress_size
        decoder: Any = zlib.decompressobj(-zlib.MAX_WBITS)
        if self.entry.compress_type == zipfile.ZIP_BZIP2:
            decoder = bz2.BZ2Decompressor()
        elif self.entry.compress_type == zipfile.ZIP_LZMA:
            # Past four bytes of its own, zip has the header of an .lzma file without the size.
            decoder = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY_BYTES)
            decoder.decompress(self.container.read(position + 4, 5) + b"\xff" * 8)
            position += 9
        while position < end and not decoder.eof:
            data = self.container.read(position, min(_CHUNK_BYTES, end - position))
            position += _CHUNK_BYTES
            while not decoder.eof and (chunk := decoder.decompress(data, _CHUNK_BYTES)):
                yield chunk
                data = getattr(decoder, "unconsumed_tail", b"")  # Only zlib hands input back.


class _Lingering:
    """Keeps large scratch files for a moment after their use.

    Computed copies and writers read a tensor block by block, and would unpack it for every block.
    Keeping it for good would hold the disk space for as long as the model lives.
    """

    def __init__(self) -> None:
        self._files: dict[CompressedMember, tuple[IO[bytes], threading.Timer]] = {}
        self._lock = threading.Lock()

    def take(self, member: CompressedMember) -> IO[bytes] | None:
        with self._lock:
            if member not in self._files:
                return None
            scratch, timer = self._files.pop(member)
        timer.cancel()
        return scratch

    def give(self, member: CompressedMember, scratch: IO[bytes]) -> None:
        with self._lock:
            if member.size > 4 * _CHUNK_BYTES and member not in self._files:
                timer = threading.Timer(_LINGER_SECONDS, self._drop, [member])
                timer.daemon = True
                timer.start()
                self._files[member] = scratch, timer
            else:
                scratch.close()

    def _drop(self, member: CompressedMember) -> None:
        if scratch := self.take(member):
            scratch.close()


_LINGERING = _Lingering()


ZIP_MAGIC = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The magic, and the lengths of name and extra field.
_ENCRYPTED = 1
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error)


class Archive:
    def __init__(self, file: ByteSource) -> None:
        self.file = file
        try:
            with zipfile.ZipFile(_Stream(file)) as directory:
                entries = directory.infolist()
                self._end = directory.start_dir
        except _ZIP_ERRORS:
            raise Damaged("its zip directory is missing or invalid, as if truncated") from None
        # Some Windows tools write backslashes. macOS adds a folder of file attributes.
        named = [(entry.filename.replace("\\", "/"), entry) for entry in entries]
        named = [pair for pair in named if not pair[0].startswith("__MACOSX/")]
        self.members = dict(named)
        if len(self.members) < len(named):
            raise Damaged("its zip directory lists a name twice")
        starts = sorted(entry.header_offset for entry in entries)
        self.start = max(min(starts, default=0), 0)
        """Something else may come before it in the file."""
        self._next_start = dict(zip(starts, [*starts[1:], self._end], strict=False))
        file.read_ahead(range(start, start + _LOCAL_HEADER.size) for start in starts)

    def locate(self, name: str) -> tuple[ByteSource, int]:
        """Where the content of a member starts: in the file itself, unless it is compressed."""
        entry = self.members[name]
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (0, *METHODS):
            raise CheckpointError(
                f"{quote(name)} in {self.file} is encrypted, or compressed in an unusual way; "
                "unpack it and zip it again plainly"
            )
        inside = 0 <= entry.header_offset <= self.file.size - _LOCAL_HEADER.size
        header = self.file.read(entry.header_offset, _LOCAL_HEADER.size) if inside else b""
        if not header.startswith(ZIP_MAGIC):
            raise Damaged(f"{quote(name)} is not where the zip directory puts it")
        # The directory has an extra field too, but of another length: torch pads only this one.
        start = entry.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header)[1:])
        if start + entry.compress_size > min(self._next_start[entry.header_offset], self._end):
            raise Damaged(f"{quote(name)} overlaps what follows it")
        if entry.compress_type:
            return CompressedMember(self.file, start, entry), 0
        if entry.compress_size != entry.file_size:
            raise Damaged(f"{quote(name)} has two sizes")
        return self.file, start

    def read(self, name: str, limit: int) -> bytes:
        size = self.members[name].file_size
        if size > limit:
            raise CheckpointError(
                f"{quote(name)} in {self.file} has {size:,} bytes; the limit is {limit:,}"
            )
        source, start = self.locate(name)
        return source.read(start, size)


class _Stream(io.RawIOBase):
    """A `ByteSource` as the file object that `zipfile` needs."""

    def __init__(self, file: ByteSource) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = (0, self._position, self._file.size)[whence] + offset
        if position < 0:
            raise OSError("seek before the start")  # zipfile probes small files this way.
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        left = max(self._file.size - self._position, 0)
        size = left if size < 0 else min(size, left)
        if size > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"the zip directory of {self._file} passes the limit of {MAX_HEADER_BYTES:,} bytes"
            )
        data = self._file.read(self._position, size) if size else b""
        self._position += len(data)
        return data
