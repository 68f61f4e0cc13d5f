"""The members of a zip file, as ranges of bytes. Only its directory and local headers are read."""

import io
import struct
import zipfile

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.core.limits import MAX_HEADER_BYTES
from shardload.loader.formats.torch_file.compressed import METHODS, CompressedMember
from shardload.loader.formats.torch_file.pickles import Damaged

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
