"""The safetensors header. It is validated here, once, before native code sees an offset."""

import itertools
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

from shardload import _engine
from shardload.loader.core.config import parse_object
from shardload.loader.core.dtypes import BY_CODE, FP4_PAIR, ElementType
from shardload.loader.core.errors import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    CheckpointError,
    UsageError,
    quote,
    refuse_if,
)
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Shape, Stored, row_major_strides
from shardload.loader.formats.shard import Shard

LENGTH_BYTES = 8
METADATA = "__metadata__"
SHARD_OF_A_RANK = r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors"
"""What DCP's writer calls its files. The numbers are the rank, from 1, and the usual two."""
_SHARDING = "DCP_SHARDING_INFO"
_COUNTER = re.compile(
    r"(?i)(.*[./])?((global|train|training|current|ss)[-_]?)?(step|iter|iteration|epoch)s?(_num)?"
)


def is_header(start: bytes) -> bool:
    """Ask this first: the length with which a file starts can spell another format's magic."""
    return start[4 : LENGTH_BYTES + 1] == b"\0\0\0\0{"


def read_shard(file: ByteSource, start: bytes, key: str | None) -> Shard | None:
    return read_as_safetensors(file, key) if is_header(start) else None


def read_as_safetensors(file: ByteSource, key: str | None) -> Shard:
    shard = Shard(file, *read_header(file))
    if key is not None:
        raise UsageError(f"{file} is a safetensors file, which has no keys; use a prefix instead")
    for name, start in (saved_offsets(file, shard.metadata) or {}).items():
        if any(start):
            raise CheckpointError(
                f"{file} has only one rank's piece of {quote(name)}; give the folder with the "
                "files of all ranks, under the names that DCP gave them"
            )
    return shard


def counters_in(metadata: Mapping[str, str]) -> dict[str, str]:
    """The entries that say when in a run the file was saved."""
    return {key: value for key, value in metadata.items() if _COUNTER.fullmatch(key[-64:])}


def saved_offsets(file: ByteSource, metadata: Mapping[str, str]) -> dict[str, Shape] | None:
    """If DCP wrote the file, where each of its tensors starts within the whole one."""
    if _SHARDING not in metadata:
        return None
    starts = {}
    for name, entry in parse_object(metadata[_SHARDING], f"the {_SHARDING} of {file}").items():
        start = entry.get("saved_offsets") if isinstance(entry, dict) else None
        if not _are_counts(start):
            raise CheckpointError(f"{file} is damaged: the offsets of {quote(name)} are invalid")
        starts[name] = tuple(start)
    return starts


def read_header(file: ByteSource) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors of a safetensors file, and its metadata."""
    start = file.read(0, LENGTH_BYTES + 1)
    if start[LENGTH_BYTES:].strip() not in (b"{", b"") or len(start) <= LENGTH_BYTES:
        raise CheckpointError(
            f"{file} is not a safetensors file, nor a torch file: it starts with {quote(start)}"
        )
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{file} declares a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}"
        )
    data_start = LENGTH_BYTES + length
    _require_bytes(file, data_start)
    text = file.read(LENGTH_BYTES, length)
    header = _scanned(text, data_start) or _parsed(file, text, data_start)
    metadata = header.metadata or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise CheckpointError(f"the metadata of {file} must map strings to strings")
    _require_tiling(file, header, data_start)
    forms = [_form(tuple(entry["shape"]), BY_CODE[entry["dtype"]]) for entry in header.samples]
    columns = (map(column.__getitem__, header.kinds) for column in zip(*forms, strict=True))
    values = map(Stored, itertools.repeat(file), header.begins, *columns)
    return dict(zip(header.names, values, strict=True)), metadata


class _Header(NamedTuple):
    """Thousands of experts share a few shapes, so only one entry of each kind is examined."""

    names: list[str]
    kinds: list[int]
    """For each name, the position in `samples` of an entry with its dtype, shape and size."""
    begins: list[int]
    ends: list[int]
    samples: list[Any]
    metadata: Any


def _scanned(text: bytes, data_start: int) -> _Header | None:
    """None for an unusual spelling, and for anything that needs a message."""
    if found := _engine.scan_header(text, data_start):
        names, kinds, begins, ends, entries, metadata = found
        with suppress(CheckpointError):
            rest = parse_object(f'{{"a":[{",".join(entries)}],"b":{metadata or "null"}}}', "")
            if len(set(names)) == len(names) and not any(map(_entry_problem, rest["a"])):
                return _Header(names, kinds, begins, ends, rest["a"], rest["b"])
    return None


def _parsed(file: ByteSource, text: bytes, data_start: int) -> _Header:
    try:
        entries = parse_object(text.decode(), f"the header of {file}")
    except UnicodeDecodeError:
        raise CheckpointError(f"the header of {file} is not UTF-8: the file is damaged") from None
    metadata = entries.pop(METADATA, None)
    refuse_if(
        [f"{quote(name)} {fault}" for name, e in entries.items() if (fault := _entry_problem(e))],
        f"the header of {file} is damaged",
    )
    samples = list(entries.values())
    begins, ends = ([data_start + e["data_offsets"][side] for e in samples] for side in (0, 1))
    return _Header(list(entries), list(range(len(samples))), begins, ends, samples, metadata)


def _form(shape: Shape, element: ElementType) -> tuple[Shape, Shape, ElementType]:
    if element.code == FP4_PAIR.code and shape[-1] % 2 == 0:
        shape, element = (*shape[:-1], shape[-1] // 2), FP4_PAIR
    return shape, row_major_strides(shape), element


def _entry_problem(entry: Any) -> str | None:
    if not isinstance(entry, dict):
        return "is not an object"
    code, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(code, str) or code not in BY_CODE:
        return f"has the unknown dtype {quote(code)}"
    if not _are_counts(shape) or len(shape) > MAX_DIMENSIONS:
        return f"has the shape {quote(shape)}; expected at most {MAX_DIMENSIONS} sizes"
    if 0 in shape and math.prod(filter(None, shape)) >= 2**56:
        return f"has the shape {quote(shape)}, which no tensor can have"
    if not _are_counts(offsets) or len(offsets) != 2:
        return f"has the offsets {quote(offsets)}; expected a start and an end"
    if math.prod(shape) * BY_CODE[code].bits != (offsets[1] - offsets[0]) * 8:
        return f"is {code} {quote(shape)}, which does not fill its bytes {offsets}"
    return None


def _are_counts(values: Any) -> TypeGuard[list[int]]:
    return type(values) is list and all(type(v) is int and 0 <= v < 2**63 for v in values)


def _require_tiling(file: ByteSource, header: _Header, data_start: int) -> None:
    begins, ends = header.begins, header.ends
    position = ends[-1] if ends else data_start
    if begins != [data_start, *ends][:-1]:  # Most writers list the tensors in file order.
        position = data_start
        for begin, end, name in sorted(zip(begins, ends, header.names, strict=True)):
            if begin != position:
                fault = "overlaps the tensor" if begin < position else "leaves a gap after the data"
                raise CheckpointError(f"{file} is damaged: {quote(name)} {fault} before it")
            position = end
    _require_bytes(file, position)
    if file.size > position:
        raise CheckpointError(
            f"{file} has {file.size - position:,} bytes after its last tensor; "
            "download or copy it again"
        )


def _require_bytes(file: ByteSource, needed: int) -> None:
    if file.size < needed:
        raise CheckpointError(
            f"{file} is truncated: it has {file.size:,} bytes and needs {needed:,}; "
            "download or copy it again"
        )
