"""Reading a merged model back, and comparing it with its base."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy
import torch

from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.copies import Copy
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.values import BLOCK_ELEMENTS, LazyTensor, blocks
from shardload.loader.storage.ranges import fetched_ahead, remote_needs
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.tools.writers import stream_bytes
from shardload.loader.transfer.moving import move, read_tensor

Tensors = Mapping[str, LazyTensor]
_Pair = tuple[LazyTensor, LazyTensor]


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
    scratch = torch.empty(2, BLOCK_ELEMENTS, dtype=torch.float32, device="cpu")
    triples = [
        (name, base[name] if name in base or not tie else tie.stored, found)
        for name, found in written.items()
        if name not in untouched
    ]
    pairs, reading = [pair for _, old, new in triples for pair in _pairs(old, new)], ReadContext()
    with closing(fetched_ahead(pairs, lambda pair: remote_needs(*pair), reading)) as arrivals:
        return [_measure(*triple, arrivals, reading, scratch) for triple in triples]


def have_same_bytes(expected: Tensors, actual: Tensors) -> bool:
    """For the names in `expected`."""
    if any(
        (v.shape, v.element) != (actual[n].shape, actual[n].element) for n, v in expected.items()
    ):
        return False
    entries = ([(n, side[n], side[n].element) for n in expected] for side in (expected, actual))
    streams = (stream_bytes(side, streams=2) for side in entries)
    return all(numpy.array_equal(a, b) for a, b in zip(*streams, strict=True))


def _pairs(old: LazyTensor, new: LazyTensor) -> list[_Pair]:
    common = tuple(map(min, old.shape, new.shape))
    return [(old.crop(*block), new.crop(*block)) for block in blocks(common)]


def _measure(
    name: str,
    old: LazyTensor,
    new: LazyTensor,
    arrivals: Iterator[_Pair],
    reading: ReadContext,
    scratch: torch.Tensor,
) -> TensorChange:
    """Its `_pairs` are the next of the `arrivals`."""
    changed, largest, difference, norm = abs(new.numel() - old.numel()), 0.0, 0.0, 0.0
    for pair in itertools.islice(arrivals, len(_pairs(old, new))):
        before, after = (row[: pair[0].numel()] for row in scratch)
        if old.element.size > scratch.element_size():
            before, after = (read_tensor(value, name, reading).double() for value in pair)
        else:
            targets = zip(pair, (before, after), strict=True)
            move([Copy.whole(name, v, into.view(v.shape)) for v, into in targets], reading=reading)
        reading.check_values()
        if not math.isfinite(before.sum() + after.sum()):
            if (before.isfinite() & ~after.isfinite()).any():
                raise CheckpointError(
                    f"merging puts NaN or infinity into {quote(name)}; the adapter is broken, "
                    "perhaps by training that diverged, so take an earlier save of it"
                )
            unusable = ~before.isfinite()
            before[unusable] = after[unusable] = 0
        step = after.sub_(before).abs_()
        changed += int(step.count_nonzero())
        largest = max(largest, float(step.max()))
        difference = math.hypot(difference, step.norm())
        norm = math.hypot(norm, before.norm())
    return TensorChange(name, new.shape, changed, largest, difference / norm if norm else None)
