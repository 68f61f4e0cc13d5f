"""The one way in which users name groups of tensors."""

import fnmatch
from collections.abc import Iterable


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern is the name, a prefix of whole dotted parts, or a glob that matches."""
    return any(
        f"{name}.".startswith(dotted(pattern)) or fnmatch.fnmatchcase(name, pattern)
        for pattern in patterns
    )


def dotted(prefix: str) -> str:
    return prefix.removesuffix(".") + "."


def as_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    """A lone string is one pattern, not one for each of its characters."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)
