"""What ranks compare, as JSON values under the names by which users know them."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from importlib import metadata
from typing import Any

from shardload.loader.core.errors import quote

_LIBRARIES = ("torch", "transformers", "diffusers")


def plain(value: object) -> Any:
    """As JSON that is equal in all processes for equal values."""
    if isinstance(value, str | int | None):
        return value
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(plain, value), key=str)
    if isinstance(value, Sequence):
        return list(map(plain, value))
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    text = str(value)
    # An address differs among processes.
    return getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in text else text


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()


def differences(by_rank: Sequence[Mapping[str, Any]], within: str = "") -> list[str]:
    """A line for each name whose value is not the same on all ranks."""
    lines = []
    for name in dict.fromkeys(name for terms in by_rank for name in terms):
        values = [terms.get(name) for terms in by_rank]
        if not (others := [rank for rank, value in enumerate(values) if value != values[0]]):
            continue
        if tables := [value for value in values if isinstance(value, dict)]:
            if len(tables) == len(values):
                lines += differences(tables, f"{within}{name}: ")
                continue
            values = ["present" if isinstance(value, dict) else value for value in values]
        other = values[others[0]]
        alike = [rank for rank in others if values[rank] == other]
        lines.append(
            f"{within}{name} is {_shown(values[0])} on rank 0, but {_shown(other)} on ranks {alike}"
        )
    return lines


def _shown(value: object) -> str:
    return "absent" if value is None else quote(value)


@functools.cache
def versions() -> tuple[str | None, dict[str, str]]:
    """Ours, and those of the installed libraries that compute a model."""
    found = {}
    for name in ("shardload", *_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).partition("+")[0]
    return found.pop("shardload", None), found
