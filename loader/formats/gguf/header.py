"""The header of one GGUF file: its settings, and where its tensors lie."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardload.loader.core.dtypes import BY_CODE
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.files import ByteSource
from shardload.loader.core.limits import MAX_GGUF_KEYS, MAX_GGUF_TENSORS
from shardload.loader.core.values import Shape, Stored, row_major_strides
from shardload.loader.formats.gguf.fields import Cursor
from shardload.loader.quantized.gguf_blocks import BLOCK_TYPES

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4  # The format's own limit.
_TYPE_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    30: "BF16",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
}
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
    kind = _TYPE_NAMES.get(number, f"of the unknown type {number}")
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
