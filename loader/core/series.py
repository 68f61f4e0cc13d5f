"""Tensors whose names count up, as the experts of a layer do."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardload.loader.core.values import LazyTensor

_LAST_NUMBER = re.compile(r"(.*)\.\d+\.", re.DOTALL)


class Series(NamedTuple):
    """The names differ only in their last number, which counts up from 0."""

    names: list[str]
    values: list[LazyTensor]


def before_number(name: str) -> str | None:
    """What stands before its last number, if it has one."""
    return found[1] if (found := _LAST_NUMBER.match(name)) else None


def find_series(tensors: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], list[Series]]:
    """The tensors that are in no series, and the series. Each has at least two."""
    rest, found = dict(tensors), []
    endings: dict[str, list[str]] = {}
    for first in [name for name in rest if ".0." in name]:
        before, _, after = first.rpartition(".0.")
        if before_number(f".{after}") is not None or f"{before}.1.{after}" not in rest:
            continue
        known = endings.setdefault(after, [])  # Most layers have as many as the one before.
        while f"{before}.{len(known)}.{after}" in rest:
            known.append(f".{len(known)}.{after}")
        names = [before + ending for ending in known]
        taken: Any = map(rest.pop, names, itertools.repeat(None))
        values = [*itertools.takewhile(bool, taken)]
        found.append(Series(names[: len(values)], values))
    return rest, found
