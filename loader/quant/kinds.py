"""Decoding one weight of each kind, for models with a hundred thousand weights of a few kinds."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NoReturn

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Computed, Stored
from shardload.loader.core.views import kind_of
from shardload.loader.quant.recipe import Dequantize
from shardload.loader.quant.stored import Decoded, StoredWeight

Decode = Callable[[StoredWeight], Decoded]


def by_kind(decode: Decode) -> Decode:
    """`decode`, which is not asked again for parts with the same shapes and dtypes.

    That holds only where it gets by without a weight's name and values, so it is tried without.
    """
    known: dict[Hashable, Decode] = {}

    def decode_any(weight: StoredWeight) -> Decoded:
        kind = (*weight.parts, *map(kind_of, weight.parts.values()))
        if (rule := known.get(kind)) is None:
            rule = known[kind] = _rule_for(weight, decode) or decode
        return rule(weight)

    return decode_any


def _rule_for(weight: StoredWeight, decode: Decode) -> Decode | None:
    blanks = {
        end: Stored(_Unreadable(), 0, part.shape, part.strides, part.element)
        for end, part in weight.parts.items()
        if isinstance(part, Stored)
    }
    with suppress(_Needed, CheckpointError):  # The weight itself then gets any message.
        value, scheme = decode(_Nameless(blanks))
        if len(blanks) < len(weight.parts) or not isinstance(value, Computed):
            return None
        if not isinstance(value.recipe, Dequantize):
            return None
        ends = {id(blank): end for end, blank in blanks.items()}
        used = [ends.get(id(source)) for source in value.recipe.sources]
        decoder, start, shape = value.recipe.decoder, value.start, value.shape
        element = value.element

        def rule(weight: StoredWeight) -> Decoded:
            recipe = Dequantize(tuple([weight.parts[end] for end in used]), decoder)  # type: ignore[index]
            return Decoded(Computed(recipe, start, shape, element), scheme)

        return None if None in used else rule
    return None


class _Needed(Exception):
    """Decoding has asked for a name or for values. It is no error that decoding would catch."""


def _refuse(*_: object) -> NoReturn:
    raise _Needed


class _Nameless(StoredWeight):
    name = stem = other_names = property(_refuse)  # type: ignore[assignment]

    def __init__(self, parts: dict[str, Stored]) -> None:
        self.parts = parts


class _Unreadable(ByteSource):
    size = 0
    read = opened = _refuse

    def __str__(self) -> str:
        return "a blank"
