"""Keys: plain values that stand for lazy tensors where those are compared."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

Key = tuple[Hashable, ...]


def key_of(item: object) -> Hashable:
    """Of a recipe, or any part of one.

    It is the result of a method `key` where there is one. Dataclasses and containers go by their
    content, and what is unknown equals only itself.
    """
    return _maker_for(item.__class__)(item)  # type: ignore[arg-type]


def floats_in(key: Key) -> Iterator[float]:
    """The scales of a tensor's recipes. Unlike its files' keys, they are equal on all machines."""
    for item in key:
        if type(item) is tuple:
            yield from floats_in(item)
        elif isinstance(item, float):
            yield item


@functools.cache  # A reload compares every tensor, so each class is looked into once.
def _maker_for(kind: type[Any]) -> Callable[[Any], Hashable]:
    if issubclass(kind, int | float | str | range | None):
        return lambda item: item
    if callable(own := getattr(kind, "key", None)):
        return own  # type: ignore[no-any-return]
    if issubclass(kind, tuple | list):
        return lambda items: tuple(map(key_of, items))
    if issubclass(kind, dict):
        return lambda items: tuple(map(key_of, items.items()))
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda item: (kind, *[key_of(getattr(item, name)) for name in names])
    return ByIdentity


class ByIdentity:
    """Holds on to its object, whose id could otherwise pass to another."""

    __slots__ = ("_item",)

    def __init__(self, item: object) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other._item is self._item

    def __hash__(self) -> int:
        return id(self._item)
