"""The typed values of a GGUF header, read from a file in a few large pieces."""

import struct
from array import array
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.core.limits import MAX_GGUF_STRINGS, MAX_HEADER_BYTES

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
