"""Decoding one weight of each kind, for models with a hundred thousand weights of a few kinds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import NamedTuple, NoReturn

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource
from shardload.loader.core.series import Series, before_number, find_series
from shardload.loader.core.values import Computed, LazyTensor, Stored
from shardload.loader.core.views import kind_of
from shardload.loader.quant.recipe import Dequantize
from shardload.loader.quant.stored import Decoded, Method, StoredWeight, Tensors, bytes_of

_SIZES, _MAX_SIZES = "_shape", 3
"""A part that lists the weight's sizes. Its few values count towards the kind."""


class Alike(NamedTuple):
    """A weight of the first expert of a layer, and the same of all the layer's experts."""

    first: StoredWeight
    parts: Mapping[str, Series]

    @property
    def names(self) -> list[str]:
        name = self.first.name
        if stored := next((s.names for s in self.parts.values() if s.names[0] == name), None):
            return stored
        before, _, after = name.rpartition(".0.")
        return [f"{before}.{n}.{after}" for n in range(len(next(iter(self.parts.values())).names))]

    def stored(self) -> dict[str, LazyTensor]:
        return dict(pair for series in self.parts.values() for pair in zip(*series, strict=True))


def alike_experts(method: Method, tensors: Tensors) -> tuple[dict[str, LazyTensor], list[Alike]]:
    """The other tensors, and the weights of each layer whose experts are all stored in one way."""
    rest, found = find_series(tensors)
    irregular = set(map(before_number, rest))
    layers: dict[str, dict[str, Series]] = defaultdict(dict)
    for series in found:
        layers[series.names[0].rpartition(".0.")[0]][series.names[0]] = series
    alike = []
    for layer, own in layers.items():
        is_regular = (
            "expert" in layer
            and layer not in irregular
            and len({len(series.names) for series in own.values()}) == 1
            and all(len(set(map(kind_of, series.values))) == 1 for series in own.values())
        )
        firsts = {name: series.values[0] for name, series in own.items()} if is_regular else {}
        weights = method.weights(firsts)
        alike += [Alike(w, {part: own[w.name_of(part)] for part in w.parts}) for w in weights]
        taken = {w.name_of(part) for w in weights for part in w.parts}
        for series in (series for name, series in own.items() if name not in taken):
            rest.update(zip(*series, strict=True))
    if not alike:
        return dict(tensors), []  # In their own order.
    return rest, alike


class _Rule(NamedTuple):
    """How any weight of one kind is decoded."""

    used: Sequence[str]
    """The parts that are the sources of its recipe."""
    recipe: Dequantize
    like: Computed
    scheme: str
    mark: Hashable

    def of(self, sources: Iterable[tuple[LazyTensor, ...]]) -> Iterator[Computed]:
        like, recipes = self.like, map(Dequantize, sources, repeat(self.recipe.decoder))
        return map(
            Computed, recipes, *map(repeat, (like.start, like.shape, like.element, self.mark))
        )


class Decoding:
    """`decode`, which is not asked again for parts with the same shapes and dtypes.

    That holds only where it gets by without a weight's name and values, so it is tried without.
    """

    def __init__(self, decode: Callable[[StoredWeight], Decoded]) -> None:
        self._decode = decode
        self._rules: dict[Hashable, _Rule | None] = {}

    def one(self, weight: StoredWeight) -> Decoded:
        if (rule := self._rule_for(weight)) is None:
            return self._decode(weight)
        sources = tuple([weight.parts[part] for part in rule.used])
        return Decoded(next(rule.of([sources])), rule.scheme)

    def all(self, alike: Alike) -> tuple[Iterator[Computed], str] | None:
        """The values and their scheme. None if each must be decoded on its own."""
        if (rule := self._rule_for(alike.first)) is None:
            return None
        if _SIZES in alike.parts and len(set(map(_sizes_in, alike.parts[_SIZES].values))) > 1:
            return None
        columns = (alike.parts[part].values for part in rule.used)
        return rule.of(zip(*columns, strict=True)), rule.scheme

    def _rule_for(self, weight: StoredWeight) -> _Rule | None:
        stored = {end: part for end, part in weight.parts.items() if isinstance(part, Stored)}
        if len(stored) < len(weight.parts):
            return None
        kind = (*stored, *map(kind_of, stored.values()), _sizes_in(stored.get(_SIZES)))
        if kind not in self._rules:
            self._rules[kind] = self._learn(stored)
        return self._rules[kind]

    def _learn(self, parts: Mapping[str, Stored]) -> _Rule | None:
        blanks = {end: Stored(_Unreadable(), 0, *part.kind) for end, part in parts.items()}
        if _sizes_in(parts.get(_SIZES)):
            blanks[_SIZES] = parts[_SIZES]
        ends = {id(blank): end for end, blank in blanks.items()}
        with suppress(_Needed, CheckpointError):  # The weight itself gets any message.
            value, scheme = self._decode(_Nameless(blanks))
            if isinstance(value, Computed) and isinstance(recipe := value.recipe, Dequantize):
                used = [ends[id(source)] for source in recipe.sources if id(source) in ends]
                if len(used) == len(recipe.sources):  # Else some are views of the parts.
                    return _Rule(used, recipe, value, scheme, object())
        return None


def _sizes_in(part: LazyTensor | None) -> bytes:
    return bytes_of(part) if part and part.numel() <= _MAX_SIZES else b""


class _Needed(Exception):
    """Decoding has asked for a name or for values. It is no error that decoding would catch."""


def _refuse(*_: object) -> NoReturn:
    raise _Needed


class _Nameless(StoredWeight):
    name = stem = other_names = property(_refuse)

    def __init__(self, parts: dict[str, Stored]) -> None:
        self.parts = parts


class _Unreadable(ByteSource):
    size = 0
    opened = _refuse

    def read(self, offset: int, length: int) -> NoReturn:
        _refuse()

    def __str__(self) -> str:
        return "a blank"
