"""A checkpoint of a transformers model, with the names and shapes that the model has in memory.

transformers' own rules say which tensors make which parameter, and its own operations run on
tensors without values (tracing.py). So the results are lazy views, and no table here can go stale.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.names import (
    respelled,
    shared_prefixes,
    without_wrapper,
    without_wrappers,
)
from shardload.loader.core.report import Note, notes_for
from shardload.loader.core.series import Series, find_series
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.core.views import transpose
from shardload.loader.plan import declarations
from shardload.loader.plan.entries import StateEntries
from shardload.loader.plan.experts import with_experts_stacked
from shardload.loader.plan.tracing import Traced, Untraceable, lazy_of, traced, traced_to_stack
from shardload.loader.quant.methods import is_blank_bias

_NUMBER = re.compile(r"(\d+)")


@dataclass(frozen=True, eq=False, repr=False)
class Converted(Checkpoint):
    """It has the model's layout. Some conversions keep a tensor's name, so none may run twice."""

    is_completed: bool = False
    """Whether tensors were added for what the model lacked just then: a tie, or initial values."""


class _Place(NamedTuple):
    name: str
    """In the model. Of several results, the first."""
    converter: Any = None
    pattern: str = ""
    """Which of the converter's inputs the tensor is."""


def converted(model: Any, entries: StateEntries, checkpoint: Checkpoint) -> Checkpoint:
    """A tensor without a place keeps its name, so that the plan refuses it by that name."""
    side = _ModelSide(model, entries)
    places, series = side.places_of(checkpoint)
    if not any(place.name in side.routes for place in places.values()):
        return checkpoint
    result = _Result(side, checkpoint, places, series)
    refuse_if(result.problems, f"{checkpoint.source} does not fit the model")
    done = with_experts_stacked(
        model,
        derived(checkpoint, result.tensors, result.notes),
        lambda: {name: place.name for name, place in places.items() if name not in side.routes},
        is_renamed=True,
    )
    fields = {f.name: getattr(done, f.name) for f in dataclasses.fields(done) if f.init}
    fields["is_completed"] = result.is_completed
    return Converted(**fields)


class _ModelSide:
    def __init__(self, model: Any, entries: StateEntries) -> None:
        self.model, self.entries, self.routes = model, entries, entries.routes()
        self.known = self.routes.keys() | entries.transient.keys()
        self.trunk = f"{model.base_model_prefix}."
        self.children = {model.base_model_prefix, *(n.partition(".")[0] for n in entries.by_name)}

    @functools.cached_property
    def has_stacked_biases(self) -> bool:
        return any(name.endswith("experts.down_proj_bias") for name in self.entries.by_name)

    def whole_shape(self, name: str) -> Shape | None:
        """Of a parameter before it was split, where that is known."""
        if (stated := getattr(self.model, "whole_shapes", {}).get(name)) is not None:
            return tuple(stated)
        entry = self.entries.by_name.get(name)
        if entry and entry.dtensor is not None:
            return tuple(entry.dtensor.shape)
        return tuple(entry.tensor.shape) if entry and entry.loader is None else None

    def get_parameter(self, name: str) -> torch.Tensor:
        """Conversions get this object as their model, and ask it for shapes and dtypes."""
        if (shape := self.whole_shape(name)) is None:
            raise ValueError(f"the model does not say which shape {name} has before it is split")
        return torch.empty(shape, dtype=self.entries.by_name[name].tensor.dtype, device="meta")

    def places_of(self, checkpoint: Checkpoint) -> tuple[dict[str, _Place], dict[str, Series]]:
        """Experts that are stacked into one parameter are a series. Only its first has a place."""
        if isinstance(checkpoint, Converted):
            return {name: _Place(self._with_trunk(name)) for name in checkpoint}, {}
        trunk, (rest, numbered) = self.model.base_model_prefix, find_series(checkpoint.tensors)
        ends = (name for each in numbered for name in (each.names[0], each.names[-1]))
        for prefix in shared_prefixes(without_wrappers([*rest, *ends]).values()):
            # A prefix is something like the `module.` of a trainer.
            places, series = self._by_transformers(rest, numbered, prefix)
            if any(place.name in self.routes for place in places.values()):
                break
        as_saved = respelled(places, self.routes, trunk, [])
        changes = any(place != _Place(as_saved[name]) for name, place in places.items())
        if changes and self._has_current_layout(checkpoint, as_saved):
            as_saved = respelled(checkpoint.tensors, self.routes, trunk, [])
            return {name: _Place(known) for name, known in as_saved.items()}, {}
        return places, series

    def _by_transformers(
        self, rest: Iterable[str], numbered: Iterable[Series], prefix: str
    ) -> tuple[dict[str, _Place], dict[str, Series]]:
        def key_of(name: str) -> str:
            return without_wrapper(name).removeprefix(prefix)

        def has_one_place(names: Sequence[str]) -> bool:
            """Blind rules see only the length of a number, so they are asked once for each."""
            seen: list[str] = []
            place = self._place_of(key_of(names[0]), trial, seen)
            if place.name not in self.routes or not _stacks(place.converter):
                return False
            samples = (key_of(names[10**n]) for n in range(len(str(len(names) - 1))))
            is_seen = any(word in key for word in telling for key in seen)
            return not is_seen and all(self._place_of(k, trial, []) == place for k in samples)

        trial = declarations.transforms_of(self.model)  # Trying names would change their state.
        telling = {word for each in itertools.chain(*trial) for word in _telling_words(each)}
        names, series = [*rest], {}
        for each in numbered:
            if has_one_place(each.names):
                series[each.names[0]] = each
            else:
                names += each.names
        order = sorted(
            (*names, *series), key=lambda name: [*map(_natural, without_wrapper(name).split("."))]
        )
        rules = declarations.transforms_of(self.model)
        return {name: self._place_of(key_of(name), rules, []) for name in order}, series

    def _place_of(self, given: str, rules: tuple[list[Any], list[Any]], seen: list[str]) -> _Place:
        """`seen` gets each spelling that a rule has been shown."""
        if given in self.routes and given not in self.entries.by_name:
            return _Place(given)  # A part that the layer joins by itself.
        renamings, converters = rules
        seen.append(key := given)
        for renaming in renamings:
            seen.append(key := renaming.rename_source_key(key)[0])
        for converter in converters:
            target, pattern = converter.rename_source_key(key)
            if pattern is not None:
                place = _Place(self._with_trunk(target), converter, pattern)
                break
        else:
            place = _Place(self._with_trunk(key))
        if place.name not in self.routes and (plain := self._with_trunk(given)) in self.known:
            return _Place(plain)
        return place

    def _with_trunk(self, name: str) -> str:
        """A checkpoint of the trunk alone fits the model with a head, and the other way round."""
        if name not in self.known:
            for other in (name.removeprefix(self.trunk), self.trunk + name):
                if other in self.known:
                    return other
        return name

    def _has_current_layout(self, checkpoint: Checkpoint, names: Mapping[str, str]) -> bool:
        """Whether it fits as it is, and the original layout would have other names."""
        from transformers.core_model_loading import PrefixChange

        placed = set()
        for name, known in names.items():
            if known in self.routes and self.whole_shape(known) in (None, checkpoint[name].shape):
                placed.add(known)
            elif known in self.routes or not (
                self.entries.computes(known) or declarations.is_ignorable(self.model, known)
            ):
                return False
        renamings, converters = declarations.transforms_of(self.model, legacy=False)
        if not converters and len(placed) == len(self.routes):
            return True
        backwards = [
            transform.reverse_transform()
            for transform in (*converters, *renamings)
            if not isinstance(transform, PrefixChange)
        ]
        return any(
            transform.rename_source_key(name)[0] not in self.routes
            for transform in backwards
            for name in placed
        )


def _stacks(converter: Any) -> bool:
    from transformers.core_model_loading import MergeModulelist

    return converter is not None and type(converter.operations[0]) is MergeModulelist


_STATED_NUMBER = re.compile(r"(?<![A-Za-z0-9_])\d|\\[A-Za-z]\d")
_FIRST_WORD = re.compile(r"\^?([A-Za-z_]+)\\?\.[^|]*")


def _telling_words(transform: Any) -> list[str]:
    """A name with none of these words fares alike under this rule, whatever numbers it has.

    There are none if the rule is blind: it has no state, and its patterns state no number.
    """
    from transformers import core_model_loading as theirs

    method, patterns = type(transform).rename_source_key, transform.source_patterns
    is_plain = method is theirs.WeightTransform.rename_source_key
    is_group = type(transform) is getattr(theirs, "GroupWeightRename", None)
    if not (is_plain or is_group) or _STATED_NUMBER.search(
        getattr(transform, "scope_prefix", "") or ""
    ):
        return [""]
    telling = [each for each in patterns if is_group or _STATED_NUMBER.search(each)]
    return [found[1] if (found := _FIRST_WORD.fullmatch(each)) else "" for each in telling]


@functools.lru_cache(maxsize=4096)
def _natural(part: str) -> tuple[int, str, int]:
    """transformers' order, on which some of its renamings rely: numbers by value, then words."""
    word = part.rstrip("0123456789")
    return bool(word), word, int(part[len(word) :][:18] or -1)


class _Result:
    def __init__(
        self,
        side: _ModelSide,
        source: Checkpoint,
        places: Mapping[str, _Place],
        series: Mapping[str, Series],
    ) -> None:
        self._side, self._source, self._series = side, source, series
        self.tensors: dict[str, LazyTensor] = {}
        self.notes: list[Note] = []
        self.problems: list[str] = []
        self._origins: dict[str, str] = {}
        groups: dict[tuple[str, Any], dict[str, list[str]]] = {}
        self._has_head = side.model.base_model is side.model and any(
            name.startswith(side.trunk) and place.name in side.routes
            for name, place in places.items()
            if not place.name.startswith(side.trunk)
        )
        for name, (target, converter, pattern) in places.items():
            if converter is not None and target in side.routes:
                groups.setdefault((target, converter), {}).setdefault(pattern, []).append(name)
            elif self._put(name, target, source[name]) and name != target:
                self.notes.append(Note("renamed", name, f"the model calls it {target}"))
        self._turned = self._transposed_squares(places)
        for (target, converter), inputs in groups.items():
            self._convert(target, converter, {p: self._listed(n) for p, n in inputs.items()})
        count = len(self.tensors)
        self._follow_declared_ties()
        self._add_initial_values()
        self.is_completed = len(self.tensors) > count

    def _put(self, name: str, target: str, value: LazyTensor) -> bool:
        """Whether it has a place. `name` is the checkpoint's."""
        side, kind = self._side, type(self._side.model).__name__
        is_placed, reason = target in side.routes, None
        if is_placed:
            pass
        elif side.entries.computes(target):
            reason = "a buffer that the model computes"
        elif any(declarations.is_ignorable(side.model, each) for each in (target, name)):
            reason = f"{kind} declares that it has no use for it"
        elif self._has_head and {name.partition(".")[0], target.partition(".")[0]}.isdisjoint(
            side.children
        ):
            reason = f"part of a head, and {kind} is the trunk alone"
        elif is_blank_bias(self._source, name) and not side.has_stacked_biases:
            reason = "zeros, for a layer that has no bias"
        elif name not in side.routes:
            target = name
        if reason:
            self.notes.append(Note("skipped", name, reason))
        elif target in self._origins:
            both = f"{quote(name)} and {quote(self._origins[target])}"
            self.problems.append(f"{both} are both {quote(target)}; drop one")
        else:
            self.tensors[target], self._origins[target] = value, name
        return is_placed

    def _transposed_squares(self, places: Mapping[str, _Place]) -> dict[str, LazyTensor]:
        """transformers transposes some stacks only if their shape does not fit.

        A square one always fits, so it follows those that are not square.
        """
        squares, misfits = {}, set()
        for name, (target, converter, _) in places.items():
            step = converter.operations[0] if converter and target in self._side.routes else None
            if step is None or not getattr(step, "check_dims", False):
                continue
            value, wanted = self._source[name], self._side.whole_shape(target)
            if wanted is None or len(wanted) != len(value.shape):
                continue  # The conversion refuses it.
            if (turned := transpose(value, step.dim0, step.dim1)).shape == value.shape:
                squares[name] = turned
            elif wanted in (value.shape, turned.shape):
                misfits.add(wanted != value.shape)
        if squares and len(misfits) != 1:
            self.problems.append(
                f"{quote_some(squares, 2)} may be stored transposed, which a square shape does not "
                "show; give the experts' other stacks too, all in one layout"
            )
        return squares if True in misfits else {}

    def _listed(self, firsts: Sequence[str]) -> Series | None:
        """The tensors for one input of a converter. None if they have a problem."""
        if len(firsts) == 1 and firsts[0] in self._series:
            return self._series[firsts[0]]
        names = [n for f in firsts for n in (self._series[f].names if f in self._series else [f])]
        if problem := _numbering_problem(names):
            self.problems.append(problem)
            return None
        return Series(names, [self._turned.get(name, self._source[name]) for name in names])

    def _convert(self, target: str, converter: Any, listed: Mapping[str, Series | None]) -> None:
        inputs = {pattern: each for pattern, each in listed.items() if each}
        if len(inputs) < len(listed):
            return
        names = [*itertools.chain(*(each.names for each in inputs.values()))]
        steps = ", ".join(type(operation).__name__ for operation in converter.operations)
        failure = f"{quote_some(names, 2)} cannot become {quote(target)} by transformers' {steps}"
        converter.collected_tensors.clear()
        for pattern, (_, given) in inputs.items():
            tensors = traced_to_stack(given) if _stacks(converter) else [*map(traced, given)]
            converter.collected_tensors[pattern] = tensors
        try:
            results = converter.convert(target, model=self._side, config=self._side.model.config)
            values = {name: _one_result(result) for name, result in results.items()}
        except Untraceable as error:
            self.problems.append(
                f"{failure}: that needs {quote(error)}, and only rearranging is supported. Load "
                "it with transformers, and save it with save_original_format=False"
            )
            return
        except CheckpointError:
            raise
        except Exception as error:  # Their code meets shapes that it does not expect.
            self.problems.append(f"{failure}: {type(error).__name__} {quote(error)}")
            return
        for name, value in values.items():
            self._put(names[0], name, value)
        if values.keys() != {names[0]} or values[names[0]] is not self._source[names[0]]:
            reason = f"into {', '.join(values)}, by transformers' {steps}"
            self.notes += notes_for("renamed", names, reason)

    def _follow_declared_ties(self) -> None:
        if (self._source.config or {}).get("tie_word_embeddings") is False:
            return
        tensors = self.tensors
        for pair in declarations.lost_ties(self._side.model, self._side.entries):
            lacking, stored = pair if pair[1] in tensors else pair[::-1]
            if lacking in tensors or stored not in tensors:
                continue
            if declarations.follows_tie(self._side.model, self._side.entries.by_name[lacking]):
                tensors[lacking] = tensors[stored]
                reason = f"also fills {lacking}, which the config ties to it"
                self.notes.append(Note("renamed", self._origins.get(stored, stored), reason))

    def _add_initial_values(self) -> None:
        model, tensors = self._side.model, self.tensors
        for tied in self._side.entries.ties():
            if tied[0].tensor.is_meta and not any(entry.name in tensors for entry in tied):
                note = declarations.absence_note(model, tied[0])
                if note and (values := declarations.initial_values(model, tied[0])) is not None:
                    tensors[tied[0].name] = lazy_of(values)
                    self.notes.append(note)


def _one_result(result: object) -> LazyTensor:
    tensor = result[0] if isinstance(result, list) and len(result) == 1 else result
    if not isinstance(tensor, Traced):
        raise Untraceable("a result that is no view of the checkpoint")
    return tensor.lazy


def _numbering_problem(names: Sequence[str]) -> str | None:
    """transformers stacks whatever it finds, so a gap would move experts to other places."""
    if len(names) == 1:
        return None
    first, last = (_NUMBER.split(name) for name in (names[0], names[-1]))
    differing = [n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b]
    if len(first) != len(last) or len(differing) != 1 or not differing[0] % 2:
        return f"{quote(''.join(first))} and {quote(''.join(last))} have the same place; drop one"
    before, after = "".join(first[: differing[0]]), "".join(first[differing[0] + 1 :])
    for number, name in enumerate(names):
        if name != (expected := f"{before}{number}{after}"):
            return f"{quote(expected)} is missing, or {quote(name)} is one too many"
    return None
