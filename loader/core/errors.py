"""Errors about the input, and how text from a checkpoint appears in them."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

from shardload.loader.core.redaction import redacted

MAX_QUOTED_CHARACTERS = 200
MAX_LISTED_KINDS = 12
MAX_LISTED_OF_A_KIND = 3

# A message may repeat another's list. Any other newline is part of a name, and is escaped.
_ITEM_BREAK = re.compile(r"\n(?=  - )")
_NUMBER = re.compile(r"\d+")


class CheckpointError(Exception):
    """The input cannot be loaded faithfully. The message names the cause and the cure.

    A long list of problems is shortened in the message; `problems` has every one.
    """

    def __init__(self, message: str, problems: Sequence[str] = ()) -> None:
        self.problems = tuple(map(redacted, problems))
        lines = _ITEM_BREAK.split(message) + [
            f"  - {problem}" for problem in _shorten(self.problems)
        ]
        super().__init__("\n".join(map(printable, lines)))

    def __reduce__(self) -> tuple[object, ...]:
        # Subclasses take other arguments than the message, so unpickling must skip `__init__`.
        return _restore, (type(self), self.args), vars(self)


def _restore(kind: type[CheckpointError], args: tuple[object, ...]) -> CheckpointError:
    return kind.__new__(kind, *args)


class UsageError(CheckpointError, ValueError):
    """An argument is wrong, whatever the checkpoint holds."""


def refuse_if(problems: Sequence[str], heading: str) -> None:
    """Raise one error for all `problems`, if there are any."""
    if problems:
        raise CheckpointError(f"{heading}:", problems)


def printable(text: str) -> str:
    """Escape what a terminal or a log would act on rather than show, and hide secrets."""
    text = redacted(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(value: object) -> str:
    """A name or value from a checkpoint, as one line of bounded length."""
    text = redacted(repr(value))  # Before it is cut, which could leave half a secret.
    if len(text) > MAX_QUOTED_CHARACTERS:
        half = MAX_QUOTED_CHARACTERS // 2
        return f"{text[:half]}...{text[-half:]}"
    return text


def quote_some(values: Collection[object], limit: int = 8) -> str:
    shown = ", ".join(quote(value) for value, _ in zip(values, range(limit), strict=False))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit} more"


def pattern_of(text: str) -> str:
    """What names, or messages about them, share across layers and experts."""
    return _NUMBER.sub("#", text)


class NameFinder:
    """Finds the known name nearest to an unknown one, at a cost that 100,000 names can bear."""

    _MAX_PATTERNS = 2000
    _MAX_SEARCHES = 4 * MAX_LISTED_KINDS

    def __init__(self, known: Iterable[str]) -> None:
        self._known = dict.fromkeys(known)
        self._examples = {pattern_of(name): name for name in self._known}
        self._nearest: dict[str, str | None] = {}

    def nearest(self, name: str) -> str | None:
        pattern = pattern_of(name[:MAX_QUOTED_CHARACTERS])
        if pattern not in self._nearest and len(self._nearest) < self._MAX_SEARCHES:
            candidates = list(self._examples)[: self._MAX_PATTERNS]
            close = difflib.get_close_matches(pattern, candidates, n=1, cutoff=0.3)
            self._nearest[pattern] = close[0] if close else None
        found = self._nearest.get(pattern)
        if found is None:
            return None
        numbers = iter(_NUMBER.findall(name))
        same_layer = re.sub("#", lambda _: next(numbers, "0"), found)
        return same_layer if same_layer in self._known else self._examples[found]


def _shorten(problems: Sequence[str]) -> list[str]:
    """Keep a few problems of each kind, so that one fault in every layer hides no other."""
    kinds: dict[str, list[str]] = {}
    for problem in problems:
        kinds.setdefault(pattern_of(problem), []).append(problem)
    lines = []
    for alike in list(kinds.values())[:MAX_LISTED_KINDS]:
        if len(alike) > MAX_LISTED_OF_A_KIND:
            lines.append(f"{alike[0]} (and {len(alike) - 1} more like it)")
        else:
            lines += alike
    if unlisted := sum(map(len, list(kinds.values())[MAX_LISTED_KINDS:])):
        lines.append(f"and {unlisted} more problems")
    return lines
