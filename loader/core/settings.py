"""Typed reading of a config file, which gathers every problem for one error."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from shardload.loader.core.errors import quote, refuse_if

_MAX_SIZE = 2**30  # Products of two sizes still fit torch's 64-bit byte counts.


class Settings:
    """A view of one JSON object. A null value counts as absent.

    A getter that meets a wrong value notes it and returns a harmless one, so call `check`
    before relying on what was read.
    """

    def __init__(self, values: Mapping[str, Any], problems: list[str] | None = None) -> None:
        self.values = values
        self.problems = [] if problems is None else problems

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
        value = self.values.get(key)
        found = "missing" if value is None else quote(value)
        self.problems.append(f"{quote(key)} is {found}; {reason}")

    def check(self, origin: str) -> None:
        refuse_if(list(dict.fromkeys(self.problems)), f"{origin} cannot be used")


def architecture_of(config: Mapping[str, Any]) -> Any:
    """What a config of transformers or diffusers calls its model. It is not checked."""
    return config.get("model_type") or config.get("_class_name")
