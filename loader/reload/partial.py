"""A reload of some tensors, which leaves all other values as they are.

Conversions and adapters work on whole checkpoints. So the given tensors take their places in an
outline of the last one, and only what is made from them is written.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from torch import nn

from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.context.lifetime import Load
from shardload.loader.context.provenance import Provenance
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Joined, LazyTensor
from shardload.loader.formats.pipeline import Pipeline, per_component
from shardload.loader.load import checked_plan
from shardload.loader.planning.entries import StateEntries
from shardload.loader.planning.model import in_layout_of
from shardload.loader.planning.plan import ALLOWED_MISSING, Step
from shardload.loader.planning.prefixes import respelled
from shardload.loader.prepare import prepare
from shardload.loader.quantized import dequantized, holds_quantized
from shardload.loader.received.memory import Absent, outline
from shardload.loader.reload.plan import Rewrite, refuse_untying


def standing_adapters(
    given: Sequence[OpenAdapter], old: Provenance | None
) -> Sequence[OpenAdapter]:
    """The other weights keep them, so the given ones get them too."""
    standing = old.adapters if old else ()
    if given and [each.request for each in given] != [each.request for each in standing]:
        raise UsageError(
            "a partial reload keeps the adapters of the last load; to change them, reload all"
        )
    return standing


def among_the_rest(
    given: Checkpoint, model: nn.Module, entries: StateEntries, old: Provenance | None
) -> Checkpoint:
    """`given`, prepared as a part of the last checkpoint if it has that one's names."""
    if not given:
        raise CheckpointError(f"{given.source} has no tensors")
    rest, layout = old and old.base, functools.partial(in_layout_of, model)
    if old and given.config is None:
        given = dataclasses.replace(given, config=old.base.config)
    if not holds_quantized(entries.by_name):
        given = per_component(given, dequantized)
        rest = rest and per_component(rest, _as_floats)
    if not (old and rest):
        return prepare(given, dequantize=False)
    rest = outline(rest)
    whole = _placed(given, rest) or _placed(given, layout(rest))
    if whole is None and old.adapters:
        raise CheckpointError(
            f"the adapters of the model cannot be applied to {given.source}, whose names or shapes "
            f"are not those of {rest.source}; give those, or reload all"
        )
    return prepare(whole or given, old.adapters, dequantize=False, layout=layout)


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


def plan_partial(
    load: Load, model: nn.Module, entries: StateEntries, new: Provenance
) -> list[Rewrite]:
    """Rewrites that every rank has found sound."""
    files = {file for value in new.base.values() for file in _files_of(value)}

    def only_given(checkpoint: Checkpoint) -> Checkpoint:
        tensors = {n: v for n, v in checkpoint.items() if _is_given(v, files)}
        return dataclasses.replace(checkpoint, tensors=tensors)

    anything = dataclasses.replace(new, allow_missing=["*"])
    plan = checked_plan(load, model, entries, anything, only_given)
    refuse_untying(plan)
    load.report.notes = [note for note in plan.notes if note.reason != ALLOWED_MISSING]
    return [
        (target.entries[0], part)
        for target in plan.targets
        for step in target.steps
        for part in _given_parts(step, files)
    ]


def _given_parts(step: Step, files: set[ByteSource]) -> Iterator[Step]:
    if not _is_given(step.source, files):
        return
    lacking = sorted(str(f) for f in _files_of(step.source) - files if isinstance(f, Absent))
    if not lacking:
        yield step
    elif parts := _halves(step):
        for part in parts:
            yield from _given_parts(part, files)
    else:
        raise CheckpointError(
            f"{quote(step.name)} is also made from {quote_some(lacking)}; give that too"
        )


def _halves(step: Step) -> list[Step]:
    """Smaller steps, of which some are made from fewer tensors: the experts of a stack."""
    source, count = step.source, len(_files_of(step.source))
    if isinstance(source, Joined):
        return list(step.unjoined())
    for dim, size in enumerate(source.shape):
        halves = [step.narrow(dim, 0, size // 2), step.narrow(dim, size // 2, size - size // 2)]
        if size > 1 and any(len(_files_of(half.source)) < count for half in halves):
            return halves
    return []


def _is_given(value: LazyTensor, files: set[ByteSource]) -> bool:
    """Wholly or in part. The outline has no tensor that is made from nothing, as padding is."""
    used = _files_of(value)
    return not used or not used.isdisjoint(files)


def _files_of(value: LazyTensor) -> set[ByteSource]:
    return {part.file for part in value.stored_parts()}
