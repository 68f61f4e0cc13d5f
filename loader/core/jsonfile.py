"""JSON as editors and other systems leave it, within the limits."""

import itertools
import json
import re
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource, read_whole, refuse_placeholder
from shardload.loader.core.limits import (
    MAX_CONFIG_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_TENSORS,
)

JsonObject = dict[str, Any]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
# Unclosed strings and comments match too, or each one would start another search to the end.
_STRING = r'("(?:[^"\\]++|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[]}])", re.DOTALL)


def read_json(file: ByteSource, max_bytes: int = MAX_CONFIG_BYTES) -> JsonObject:
    """A JSON file that people may have edited: any Unicode form, comments, trailing commas."""
    data = read_whole(file, max_bytes)
    refuse_placeholder(file, data[:64])
    text = decoded(data).rstrip("\0\x1a \t\r\n")
    try:
        return parse_object(text, str(file))
    except _SyntaxError:
        for leniency in (_COMMENT, _TRAILING_COMMA):
            text = leniency.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        return parse_object(text, str(file))


def decoded(data: bytes) -> str:
    """Text in any Unicode form, or else in that of Windows, without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def parse_object(text: str, origin: str) -> JsonObject:
    """Strict JSON that holds one object."""
    _check_structure(text, origin)

    def without_conflicts(pairs: list[tuple[str, Any]]) -> JsonObject:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, value in pairs:
                if value is not result[key] and value != result[key]:
                    raise CheckpointError(f"{origin} gives {quote(key)} two values; keep one")
        return result

    try:
        value = json.loads(text, object_pairs_hook=without_conflicts)
    except (ValueError, RecursionError) as error:
        raise _SyntaxError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, not {quote(value)}")
    return value


class _SyntaxError(CheckpointError):
    pass


def _check_structure(text: str, origin: str) -> None:
    """Apply the limits before the parser spends time and memory on the text."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping adjacent quotes moves no bracket into or out of a string, and leaves few strings.
    skeleton = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = re.sub(rb'"[^"]*+"?', b"", skeleton)
    steps = memoryview(brackets[: 2 * MAX_JSON_CONTAINERS].translate(_DEPTH_STEPS)).cast("b")
    if max(itertools.accumulate(steps), default=0) > MAX_JSON_DEPTH:
        raise CheckpointError(f"{origin} nests deeper than the limit of {MAX_JSON_DEPTH} levels")
    if len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise CheckpointError(f"{origin} has more entries than the limit of {MAX_TENSORS:,}")
