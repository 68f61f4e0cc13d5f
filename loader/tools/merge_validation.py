"""Reading a merged model back, and comparing it with its base."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy

from shardload._engine import Difference
from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import FLOAT32, FLOAT64, PLAIN_FLOATS, ElementType
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored
from shardload.loader.storage.job import KINDS
from shardload.loader.tools.writers import stream_bytes

if TYPE_CHECKING:
    import torch

Tensors = Mapping[str, LazyTensor]
_Pair = tuple[str, LazyTensor, LazyTensor, ElementType]
"""Two values of one shape, and the type in which they are compared."""


@dataclass(frozen=True)
class TensorChange:
    """How a tensor in the output differs from the base's, over the rows that both have."""

    name: str
    shape: tuple[int, ...]
    changed: int
    """The number of elements that differ, were added or were removed."""
    largest: float
    relative: float | None
    """The norm of the difference over the norm of the base's tensor. None if that is zero."""


def validate(base: Checkpoint, merged: Checkpoint, written: Tensors) -> list[TensorChange]:
    """Refuse unless `written` has the keys of `merged`, and the base's bits where untargeted."""
    problems = [f"{quote(name)} should not be there" for name in written if name not in merged]
    for name in dict.fromkeys((*base, *merged)):
        value, found = merged.get(name), written.get(name)
        if value is None or found is None:
            problems.append(f"{quote(name)} is missing")
        elif (found.shape, found.element) != (value.shape, value.element):
            problems.append(f"{quote(name)} is {found!r}, but should be {value!r}")
    untouched = {name: value for name, value in merged.items() if value is base.get(name)}
    if not problems and not have_same_bytes(untouched, written):
        problems += [
            f"{quote(name)} differs from the base, though no adapter targets it"
            for name, value in untouched.items()
            if not have_same_bytes({name: value}, written)
        ] or ["reading it twice gave different bytes"]
    refuse_if(problems, "the merged model did not read back as written, and was discarded")

    tie = find_tie(base)
    targeted = [
        (name, base[name] if name in base or not tie else tie.stored, found)
        for name, found in written.items()
        if name not in untouched
    ]
    pairs = [_comparable(*each) for each in targeted]
    differences = {name: Difference() for name, *_ in pairs}
    with closing(_side_by_side(pairs)) as stretches:
        for name, element, before, after in stretches:
            differences[name].add(KINDS[element], before, after)
    return [_change(name, old, new, differences[name]) for name, old, new in targeted]


def have_same_bytes(expected: Tensors, actual: Tensors) -> bool:
    """For the names in `expected`."""
    if any(
        (v.shape, v.element) != (actual[n].shape, actual[n].element) for n, v in expected.items()
    ):
        return False
    pairs = [(name, value, actual[name], value.element) for name, value in expected.items()]
    with closing(_side_by_side(pairs)) as stretches:
        return all(numpy.array_equal(one, other) for _, _, one, other in stretches)


def _side_by_side(
    pairs: Sequence[_Pair],
) -> Generator[tuple[str, ElementType, memoryview, memoryview], None, None]:
    """The bytes of both values, a stretch at a time."""
    left, right = (
        stream_bytes([(name, sides[side], element) for name, *sides, element in pairs], streams=2)
        for side in (0, 1)
    )
    one = other = memoryview(b"")
    with closing(left), closing(right):
        for name, value, _, element in pairs:
            missing = value.numel() * element.bits // 8
            while missing:
                one, other = one or next(left), other or next(right)
                size = min(missing, len(one), len(other))
                yield name, element, one[:size], other[:size]
                one, other, missing = one[size:], other[size:], missing - size


def _comparable(name: str, old: LazyTensor, new: LazyTensor) -> _Pair:
    """The rows that both have. A base that is computed counts as it is before rounding."""
    common = tuple(map(min, old.shape, new.shape))
    old, new = (value.crop((0,) * len(common), common) for value in (old, new))
    if not {old.element, new.element} <= {*PLAIN_FLOATS}:
        return name, cast(old, FLOAT64), cast(new, FLOAT64), FLOAT64
    is_exact = isinstance(old, Stored) and old.element is new.element
    return name, old, new, old.element if is_exact or old.element is FLOAT64 else FLOAT32


def _change(name: str, old: LazyTensor, new: LazyTensor, found: Difference) -> TensorChange:
    if found.broken:
        raise CheckpointError(
            f"merging puts NaN or infinity into {quote(name)}; the adapter is broken, "
            "perhaps by training that diverged, so take an earlier save of it"
        )
    changed = found.changed + abs(new.numel() - old.numel())
    relative = math.sqrt(found.squares / found.squares_before) if found.squares_before else None
    return TensorChange(name, new.shape, changed, found.largest, relative)


def cast(value: LazyTensor, element: ElementType) -> Computed:
    return Computed.whole(_Unchanged(value), value.shape, element)


@dataclass(frozen=True)
class _Unchanged:
    """Under another declared dtype, this is a cast."""

    value: LazyTensor

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.value.crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0]
