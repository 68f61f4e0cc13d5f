"""Typed reading of a config file, and what is done with each setting that a library defines."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.report import Note

_MAX_SIZE = 2**30  # Products of two sizes still fit torch's 64-bit byte counts.
_MAX_DOUBTS = 20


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
    doubtful: Mapping[str, str] = field(default_factory=dict)
    """They are ignored, with this warning."""
    neutral: Mapping[str, Collection[object]] = field(default_factory=dict)
    """The values with which a field does nothing, if those are not false, zero and empty."""
    unknown: str | None = None
    """The warning for any other key. None if the library is known to ignore those too."""

    def unlisted(self, names: Iterable[str]) -> list[str]:
        groups = (self.honoured, self.harmless, self.refused, self.doubtful)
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
        self.doubts: list[str] = []

    def within(self, values: Mapping[str, Any]) -> "Settings":
        """A view of an object inside this one. Its problems and doubts are this one's too."""
        inner = Settings(values, self.problems)
        inner.doubts = self.doubts
        return inner

    def review(self, fields: Fields) -> None:
        """Reject and doubt the settings that the reader does not act on."""
        unlisted = set(fields.unlisted(self.values))
        for key, value in self.values.items():
            if not fields.is_set(key, value):
                continue
            if key in fields.refused:
                self.reject(key, fields.refused[key])
            elif key in fields.doubtful:
                self.doubt(key, fields.doubtful[key])
            elif key in unlisted and fields.unknown:
                self.doubt(key, fields.unknown)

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

    def doubt(self, key: str, reason: str) -> None:
        self.doubts.append(self._sentence(key, reason))

    def check(self, origin: str) -> list[Note]:
        """Refuse what was rejected. Returns a warning for each doubt, to put in the report."""
        refuse_if(list(dict.fromkeys(self.problems)), f"{origin} cannot be used")
        doubts = list(dict.fromkeys(self.doubts))
        if len(doubts) > _MAX_DOUBTS:
            doubts[_MAX_DOUBTS:] = [f"and {len(doubts) - _MAX_DOUBTS:,} more such settings"]
        return [Note("warning", origin, doubt) for doubt in doubts]

    def _sentence(self, key: str, reason: str) -> str:
        value = self.values.get(key)
        return f"{quote(key)} is {'missing' if value is None else quote(value)}; {reason}"


def architecture_of(config: Mapping[str, Any]) -> Any:
    """What a config of transformers or diffusers calls its model. It is not checked."""
    return config.get("model_type") or config.get("_class_name")
