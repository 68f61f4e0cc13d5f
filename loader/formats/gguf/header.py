"""The header of one GGUF file: its settings, and where its tensors lie."""

import math
import struct
from array import array
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardload.loader.core.dtypes import BY_CODE
from shardload.loader.core.errors import (
    MAX_GGUF_KEYS,
    MAX_GGUF_STRINGS,
    MAX_GGUF_TENSORS,
    MAX_HEADER_BYTES,
    CheckpointError,
    quote,
    refuse_if,
)
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Shape, Stored, row_major_strides
from shardload.loader.quant.gguf_blocks import BLOCK_TYPES, TYPE_NAMES

_FIRST_READ = 1 << 20
_GROWTH = 4
_LENGTH = struct.Struct("<Q")
_FLOAT, _STRING, _ARRAY = 6, 8, 9
# By GGUF's number for the type, its letter in `struct`.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, _FLOAT, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class Strings:
    """An array of strings. A vocabulary is large, so they are decoded only when asked for."""

    data: bytes
    starts: "array[int]"
    """Where the length of each string lies in `data`, and last where the array ends."""

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __repr__(self) -> str:
        return f"an array of {len(self):,} strings"

    def decoded(self) -> list[str]:
        """Raises a `UnicodeDecodeError` if one is not UTF-8."""
        data, places = self.data, zip(self.starts, self.starts[1:], strict=False)
        return [data[start + _LENGTH.size : stop].decode() for start, stop in places]

    def find(self, text: str) -> int | None:
        entry = _LENGTH.pack(len(text.encode())) + text.encode()
        place = self.data.find(entry, self.starts[0], self.starts[-1])
        index = bisect_left(self.starts, place)
        return index if self.starts[index] == place else None


@dataclass(frozen=True)
class Numbers:
    """An array of numbers, as it is stored."""

    data: bytes
    letter: str

    def __len__(self) -> int:
        return len(self.data) // struct.calcsize(f"<{self.letter}")

    def __repr__(self) -> str:
        return f"an array of {len(self):,} numbers"

    def decoded(self) -> tuple[Any, ...]:
        return struct.unpack(f"<{len(self)}{self.letter}", self.data)


class Cursor:
    """Reads forwards from a file's start. GGUF does not say where its header ends."""

    def __init__(self, file: ByteSource) -> None:
        self.position = 0
        self._file, self._data, self._strings = file, b"", 0

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"the header of {self._file} is damaged: {problem}; download or copy it again"
        )

    def take(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        self._reach(self.position)
        return self._data[start : self.position]

    def numbers(self, letters: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{letters}", self.take(struct.calcsize(f"<{letters}")))

    def text(self) -> str:
        # Writers have cut descriptions in the middle of a character, which harms no weight.
        return self.take(*self.numbers("Q")).decode(errors="replace")

    def value(self, key: str) -> Any:
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.text()
        if kind in _NUMBERS:
            (number,) = self.numbers(_NUMBERS[kind])
            return shortest_decimal(number) if kind == _FLOAT else number
        if kind != _ARRAY:
            raise self.damaged(f"{quote(key)} has the unknown type {kind}")
        kind, count = self.numbers("IQ")
        if kind == _STRING:
            return self._string_array(count)
        if kind not in _NUMBERS:
            raise self.damaged(f"{quote(key)} is an array of neither numbers nor strings")
        return Numbers(self.take(count * struct.calcsize(f"<{_NUMBERS[kind]}")), _NUMBERS[kind])

    def _string_array(self, count: int) -> Strings:
        self._strings += count
        if self._strings > MAX_GGUF_STRINGS:
            raise CheckpointError(
                f"the header of {self._file} has more strings than the limit of "
                f"{MAX_GGUF_STRINGS:,}"
            )
        starts, position = array("Q"), self.position
        note, length_at = starts.append, _LENGTH.unpack_from
        # Most of the time of opening goes here, so the loop leaves the bounds to `unpack_from`.
        while len(starts) < count:
            self._reach(position + _LENGTH.size)
            data = self._data
            try:
                for _ in range(count - len(starts)):
                    following = position + 8 + length_at(data, position)[0]
                    note(position)
                    position = following
            except (struct.error, OverflowError):
                pass
        self._reach(position)
        note(position)
        self.position = position
        return Strings(self._data, starts)

    def _reach(self, stop: int) -> None:
        have, file = len(self._data), self._file
        if have < stop <= min(file.size, MAX_HEADER_BYTES):
            wanted = min(max(stop, _GROWTH * have, _FIRST_READ), MAX_HEADER_BYTES)
            self._data += file.read(have, wanted - have)
        if stop <= len(self._data):
            return
        if MAX_HEADER_BYTES < stop <= file.size:
            raise CheckpointError(
                f"the header of {file} has more bytes than the limit of {MAX_HEADER_BYTES:,}"
            )
        raise self.damaged(f"it runs past the file's end at {file.size:,} bytes")


def shortest_decimal(number: float) -> float:
    """What was most likely stated before it became a float32: 1e-05, and not 9.99999974e-06."""
    near = (float(f"{number:.{digits}g}") for digits in range(1, 10))
    return next((short for short in near if array("f", [short])[0] == number), number)


MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4  # The format's own limit.
_FLOATS = ("F32", "F16", "BF16", "F64")


class TensorInfo(NamedTuple):
    type: str
    shape: Shape
    """In torch's order."""
    stored: Stored
    """Floats of that shape, or bytes, of which the last dimension holds a row's blocks."""


@dataclass(frozen=True)
class Header:
    file: ByteSource
    values: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]


class _Entry(NamedTuple):
    offset: int
    name: str
    type: str
    shape: Shape


def read_header(file: ByteSource) -> Header:
    cursor = Cursor(file)
    _, version, tensor_count, key_count = cursor.numbers("4sIQQ")
    _require_version(file, version)
    for count, limit, kind in (
        (tensor_count, MAX_GGUF_TENSORS, "tensors"),
        (key_count, MAX_GGUF_KEYS, "keys"),
    ):
        if count > limit:
            raise CheckpointError(f"{file} lists {count:,} {kind}; the limit is {limit:,}")
    values: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.text()) in values:
            raise cursor.damaged(f"it has the key {quote(key)} twice")
        values[key] = cursor.value(key)
    alignment = values.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged(f"general.alignment is {quote(alignment)}, not a power of two")
    entries = [_read_entry(cursor) for _ in range(tensor_count)]
    refuse_if(
        [
            f"{quote(entry.name)} is {entry.type}"
            for entry in entries
            if entry.type not in _FLOATS and entry.type not in BLOCK_TYPES
        ],
        f"{file} has types that are not supported; choose a file of floats or of "
        + ", ".join(BLOCK_TYPES),
    )
    return Header(file, values, _placed(file, cursor, entries, alignment))


def _require_version(file: ByteSource, version: int) -> None:
    if version in _VERSIONS:
        return
    is_swapped = int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS
    kind = "big-endian GGUF" if is_swapped else f"GGUF of version {version}"
    raise CheckpointError(f"{file} is {kind}; supported are versions 2 and 3, little-endian")


def _read_entry(cursor: Cursor) -> _Entry:
    name, (dimensions,) = cursor.text(), cursor.numbers("I")
    if not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise cursor.damaged(f"{quote(name)} has {dimensions:,} dimensions")
    *sizes, number, offset = cursor.numbers(f"{dimensions}QIQ")
    if not all(sizes):
        raise cursor.damaged(f"{quote(name)} has no values")
    kind = TYPE_NAMES.get(number, f"of the unknown type {number}")
    return _Entry(offset, name, kind, tuple(reversed(sizes)))


def _placed(
    file: ByteSource, cursor: Cursor, entries: list[_Entry], alignment: int
) -> dict[str, TensorInfo]:
    """The tensors must tile the rest of the file. A gap would hide a wrong type or shape."""
    end = cursor.position
    origin = end + -end % alignment
    tensors: dict[str, TensorInfo] = {}
    for offset, name, kind, shape in sorted(entries):
        if name in tensors:
            raise cursor.damaged(f"it lists {quote(name)} twice")
        end += -end % alignment
        if origin + offset != end:
            raise cursor.damaged(f"{quote(name)} does not begin where the data before it ends")
        stored, element = shape, BY_CODE[kind if kind in _FLOATS else "U8"]
        if block := BLOCK_TYPES.get(kind):
            if shape[-1] % block.values:
                raise cursor.damaged(
                    f"the rows of {quote(name)} have {shape[-1]:,} values, "
                    f"which are not whole {kind} blocks of {block.values}"
                )
            stored = (*shape[:-1], shape[-1] // block.values * block.nbytes)
        view = Stored(file, end, stored, row_major_strides(stored), element)
        tensors[name] = TensorInfo(kind, shape, view)
        end += math.prod(stored) * element.size
        if end > file.size:
            raise CheckpointError(
                f"{file} is truncated: it has {file.size:,} bytes, and {quote(name)} ends at "
                f"{end:,}; download or copy it again"
            )
    if (extra := file.size - (end + -end % alignment)) > 0:
        raise cursor.damaged(f"{extra:,} bytes at the file's end belong to no tensor")
    return tensors
