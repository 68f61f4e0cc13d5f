"""Config files: their JSON, as editors and other systems leave it, and their typed settings."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardload.loader.core.errors import (
    MAX_CONFIG_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_TENSORS,
    CheckpointError,
    quote,
    refuse_if,
)
from shardload.loader.core.files import ByteSource, read_whole, refuse_placeholder
from shardload.loader.core.report import Note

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


_MAX_SIZE = 2**30  # Products of two sizes still fit torch's 64-bit byte counts.


def text_settings(config: JsonObject) -> JsonObject:
    """A model with several parts keeps its language model's settings in `text_config`."""
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def predicting_layers(settings: Mapping[str, Any]) -> int:
    """How many layers for multi-token prediction the files have after the model's own."""
    counts = (n for key, n in settings.items() if re.fullmatch(r"num_(nextn|mtp)\w*", key))
    return max((int(n) for n in counts if type(n) in (int, float) and 0 < n < _MAX_SIZE), default=0)


def with_setting(config: JsonObject, key: str, value: object) -> JsonObject:
    """With another value for a setting of the language model."""
    if (inner := text_settings(config)) is config:
        return {**config, key: value}
    outer = {key: value} if key in config or key == "tie_word_embeddings" else {}
    return {**config, **outer, "text_config": {**inner, key: value}}


@dataclass(frozen=True)
class Fields:
    """Settings are checked against the library that defines them.

    Each of its fields is honoured, refused, warned about or listed as harmless. A test gives
    `unlisted` the fields of the installed release, so that a new one cannot pass unnoticed.
    """

    honoured: Collection[str]
    """The reader acts on these, and itself refuses the values that it cannot follow."""
    harmless: Collection[str] = ()
    """They cannot change the result."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Ignoring one would give a wrong result. Each has its cause and cure."""
    warned: Mapping[str, str] = field(default_factory=dict)
    """They are ignored, with this warning."""
    neutral: Mapping[str, Collection[object]] = field(default_factory=dict)
    """The values with which a field does nothing, if those are not false, zero and empty."""
    unknown: str | None = None
    """Why any other key is refused. None if the library is known to ignore those too."""

    def unlisted(self, names: Iterable[str]) -> list[str]:
        groups = (self.honoured, self.harmless, self.refused, self.warned)
        return sorted(name for name in names if not any(name in group for group in groups))

    def is_set(self, key: str, value: object) -> bool:
        if key in self.neutral:
            return value is not None and not any(value == each for each in self.neutral[key])
        return bool(value)


class Settings:
    """A view of one JSON object, which gathers every problem for one error. Null counts as absent.

    A getter that meets a wrong value notes it and returns a harmless one, so call `check`
    before relying on what was read.
    """

    def __init__(self, values: Mapping[str, Any], problems: list[str] | None = None) -> None:
        self.values = values
        self.problems = [] if problems is None else problems
        self.warnings: list[str] = []

    def within(self, values: Mapping[str, Any]) -> "Settings":
        """A view of an object inside this one. Its problems and warnings are this one's too."""
        inner = Settings(values, self.problems)
        inner.warnings = self.warnings
        return inner

    def review(self, fields: Fields) -> None:
        """Reject, or warn of, the settings that the reader does not act on."""
        unlisted = set(fields.unlisted(self.values))
        for key, value in self.values.items():
            if not fields.is_set(key, value):
                continue
            if key in fields.refused:
                self.reject(key, fields.refused[key])
            elif key in fields.warned:
                self.warn(key, fields.warned[key])
            elif key in unlisted and fields.unknown:
                self.reject(key, fields.unknown)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = self.get(key, default)
        if type(value) in (int, float) and minimum <= value <= _MAX_SIZE and value == int(value):
            return int(value)
        self.reject(key, f"it must be a whole number from {minimum} to {_MAX_SIZE}")
        return 2

    def number(self, key: str, default: float | None = None, *, positive: bool = True) -> float:
        value = self.get(key, default)
        finite = type(value) in (int, float) and abs(value) < 1e300 and not math.isnan(value)
        if finite and (value > 0 or not positive):
            return float(value)
        self.reject(key, f"it must be a {'positive ' * positive}number")
        return 2.0

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.reject(key, "it must be true or false")
        return value is True or value == 1

    def choice(self, key: str, options: Collection[str], default: str) -> str:
        value = self.get(key, default)
        if isinstance(value, str) and value in options:
            return value
        self.reject(key, f"supported are {', '.join(options)}")
        return default

    def section(self, key: str) -> Mapping[str, Any]:
        value = self.get(key, {})
        if isinstance(value, Mapping):
            return value
        self.reject(key, "it must be an object")
        return {}

    def reject(self, key: str, reason: str) -> None:
        self.problems.append(self._sentence(key, reason))

    def warn(self, key: str, reason: str) -> None:
        self.warnings.append(self._sentence(key, reason))

    def check(self, origin: str) -> list[Note]:
        """Refuse what was rejected. Returns the warnings, for the report."""
        refuse_if(list(dict.fromkeys(self.problems)), f"{origin} cannot be used")
        return [Note("warning", origin, warning) for warning in dict.fromkeys(self.warnings)]

    def _sentence(self, key: str, reason: str) -> str:
        value = self.values.get(key)
        return f"{quote(key)} is {'missing' if value is None else quote(value)}; {reason}"


def architecture_of(config: Mapping[str, Any]) -> Any:
    """What a config of transformers or diffusers calls its model. It is not checked."""
    return config.get("model_type") or config.get("_class_name")
