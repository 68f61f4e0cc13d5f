"""The regular expressions in an adapter's config, matched in bounded time."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Generic, NoReturn, TypeVar

from shardload.loader.core.errors import CheckpointError, quote

MAX_PATTERN_CHARACTERS = 10_000
MAX_PATTERN_SECONDS = 1.0
MAX_EXPRESSIONS = 2_000

_Value = TypeVar("_Value")
_NAME = re.compile(r"(\^|\.\*|)((?:[\w.]|\\\.)+)\$?")


class Expression:
    """`pattern`, in the place of `{}` in `frame`. It must match from the start of a name."""

    def __init__(self, pattern: str, frame: str, origin: str) -> None:
        import regex  # type: ignore[import-untyped]  # Unlike `re`, it can stop a runaway match.

        self._pattern, self._origin = pattern, origin
        # Compiling unrolls counted repeats, which no time limit covers.
        repeats = math.prod(max(int(n[:9]), 1) for n in re.findall(r"\{\s*(\d+)", pattern))
        if len(pattern) * repeats > MAX_PATTERN_CHARACTERS:
            self._refuse_as_slow()
        try:
            self._compiled = regex.compile(frame.format(pattern))
        except (regex.error, RecursionError, ValueError):
            raise CheckpointError(
                f"the pattern {quote(pattern)} in {origin} is not a valid regular expression"
            ) from None

    def matches(self, name: str) -> bool:
        return self.group(name, 0) is not None

    def group(self, name: str, group: int | str) -> str | None:
        """What that group has matched. None if the expression does not match."""
        try:
            found = self._compiled.match(name, timeout=MAX_PATTERN_SECONDS)
        except TimeoutError:
            self._refuse_as_slow()
        return found[group] if found else None

    def _refuse_as_slow(self) -> NoReturn:
        raise CheckpointError(
            f"the pattern {quote(self._pattern)} in {self._origin} takes too long to match; "
            "simplify it"
        ) from None


def tails(path: str) -> Iterator[str]:
    """The path, and what follows each of its dots."""
    while path:
        yield path
        path = path.partition(".")[2]


class Overrides(Generic[_Value]):
    """PEFT's `rank_pattern` or `alpha_pattern`: the first pattern wins that matches a tail.

    Some adapters list every module by name. Those are looked up rather than tried one by one.
    """

    def __init__(self, values: Mapping[str, _Value], origin: str) -> None:
        self._entries = list(values.items())
        self._used: set[int] = set()
        # By length, by the positions of dots that match any character, and by text with its start.
        self._names: dict[int, dict[tuple[int, ...], dict[str, list[int]]]] = {}
        expressions = []
        for index, pattern in enumerate(values):
            if not (name := _NAME.fullmatch(pattern)):
                expressions.append((index, pattern))
                continue
            characters = re.findall(r"\\?.", name[2])
            wild = tuple(at for at, character in enumerate(characters) if character == ".")
            texts = self._names.setdefault(len(characters), {}).setdefault(wild, {})
            texts.setdefault(name[1] + name[2].replace("\\", ""), []).append(index)
        if len(expressions) > MAX_EXPRESSIONS:
            raise CheckpointError(
                f"{origin} has {len(expressions):,} patterns that are not plain names; "
                f"the limit is {MAX_EXPRESSIONS:,}"
            )
        self._expressions = {i: Expression(p, r"(.*\.)?({})$", origin) for i, p in expressions}

    def get(self, path: str, default: _Value) -> _Value:
        found = [index for index, each in self._expressions.items() if each.matches(path)]
        for length in self._names.keys() & range(1, len(path) + 1):
            before = path[:-length]
            starts = (".*", "", "^") if not before else (".*", "") if before[-1] == "." else (".*",)
            for wild, texts in self._names[length].items():
                characters = list(path[-length:])
                for at in wild:
                    characters[at] = "."
                text = "".join(characters)
                found += [index for start in starts for index in texts.get(start + text, ())]
        self._used.update(found)
        return self._entries[min(found)][1] if found else default

    def unused(self) -> list[str]:
        """The patterns that have matched no path so far."""
        return [pattern for i, (pattern, _) in enumerate(self._entries) if i not in self._used]
