"""A reload of some tensors, which leaves all other values as they are.

Conversions and adapters work on whole checkpoints. So the given tensors take their places in an
outline of the last one, and only what is made from them is written.
"""

import dataclasses
import functools
from collections.abc import Iterator

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.copies import Copy
from shardload.loader.core.errors import CheckpointError, quote, quote_some
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Joined, LazyTensor
from shardload.loader.formats.pipeline import Pipeline, per_component
from shardload.loader.planning.entries import StateEntries
from shardload.loader.planning.model import dequantizes_for, in_layout_of
from shardload.loader.planning.plan import ALLOWED_MISSING, Plan
from shardload.loader.planning.prefixes import respelled
from shardload.loader.prepare import Adapters, prepare
from shardload.loader.quantized import dequantized
from shardload.loader.sources.tensors import Absent, outline


def among_the_rest(
    model: nn.Module,
    entries: StateEntries,
    last: Checkpoint | None,
    given: Checkpoint,
    adapters: Adapters,
) -> Checkpoint:
    """`given`, prepared as a part of the `last` checkpoint if it has that one's names."""
    if not given:
        raise CheckpointError(f"{given.source} has no tensors")
    rest, layout = last, functools.partial(in_layout_of, model)
    if last is not None and given.config is None:
        given = dataclasses.replace(given, config=last.config)
    if dequantizes_for(entries):
        given = per_component(given, dequantized)
        rest = rest and per_component(rest, _as_floats)
    if not rest:
        return prepare(given, dequantize=False)
    rest = outline(rest)
    whole = _placed(given, rest) or _placed(given, layout(rest))
    if whole is None and adapters:
        raise CheckpointError(
            f"the adapters of the model cannot be applied to {given.source}, whose names or shapes "
            f"are not those of {rest.source}; give those, or reload all"
        )
    return prepare(whole or given, adapters, dequantize=False, layout=layout)


def _as_floats(checkpoint: Checkpoint) -> Checkpoint:
    try:
        return dequantized(checkpoint)
    except CheckpointError:  # Some schemes read values, which may be gone.
        return checkpoint


def _placed(given: Checkpoint, rest: Checkpoint) -> Checkpoint | None:
    names = respelled(given.tensors, rest.tensors, "", [])
    tensors = {known: given[name] for name, known in names.items()}
    fit = all(name in rest and rest[name].shape == value.shape for name, value in tensors.items())
    if not fit or len(tensors) < len(given):
        return None
    own = {field: getattr(given, field) for field in ("source", "folder", "files", "notes")}
    if isinstance(given, Pipeline) or not isinstance(rest, Pipeline):
        own["config"] = given.config
    return dataclasses.replace(rest, tensors={**rest.tensors, **tensors}, **own)


def made_from(given: Checkpoint, whole: Checkpoint) -> Checkpoint:
    """The tensors of `whole` that have any part in `given`."""
    files = _files_in(given)
    return dataclasses.replace(
        whole, tensors={n: v for n, v in whole.items() if _is_given(v, files)}
    )


def only_given(plan: Plan, given: Checkpoint) -> Plan:
    files, targets = _files_in(given), []
    for target in plan.targets:
        if copies := [part for copy in target.copies for part in _given_parts(copy, files)]:
            targets.append(dataclasses.replace(target, copies=copies))
    notes = [note for note in plan.notes if note.reason != ALLOWED_MISSING]
    return dataclasses.replace(plan, targets=targets, notes=notes)


def _files_in(checkpoint: Checkpoint) -> set[ByteSource]:
    return {file for value in checkpoint.values() for file in _files_of(value)}


def _given_parts(copy: Copy[LazyTensor], files: set[ByteSource]) -> Iterator[Copy[LazyTensor]]:
    if not _is_given(copy.source, files):
        return
    lacking = sorted(str(f) for f in _files_of(copy.source) - files if isinstance(f, Absent))
    if not lacking:
        yield copy
    elif parts := _halves(copy):
        for part in parts:
            yield from _given_parts(part, files)
    else:
        raise CheckpointError(
            f"{quote(copy.name)} is also made from {quote_some(lacking)}; give that too"
        )


def _halves(copy: Copy[LazyTensor]) -> list[Copy[LazyTensor]]:
    """Smaller copies, of which some are made from fewer tensors: the experts of a stack."""
    source, count = copy.source, len(_files_of(copy.source))
    if isinstance(source, Joined):
        return list(copy.unjoined())
    for dim, size in enumerate(source.shape):
        halves = [copy.narrow(dim, 0, size // 2), copy.narrow(dim, size // 2, size - size // 2)]
        if size > 1 and any(len(_files_of(half.source)) < count for half in halves):
            return halves
    return []


def _is_given(value: LazyTensor, files: set[ByteSource]) -> bool:
    """Wholly or in part. The outline has no tensor that is made from nothing, as padding is."""
    used = _files_of(value)
    return not used or not used.isdisjoint(files)


def _files_of(value: LazyTensor) -> set[ByteSource]:
    return {part.file for part in value.stored_parts()}
