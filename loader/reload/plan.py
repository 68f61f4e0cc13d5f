"""Which blocks of which parameters a reload must write."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from torch import nn

from shardload.loader.context.changes import stamp
from shardload.loader.context.lifetime import Load
from shardload.loader.context.provenance import Provenance
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.values import Joined, LazyTensor, Shape, replaced
from shardload.loader.load import checked_plan
from shardload.loader.packed import is_packed
from shardload.loader.planning.entries import ShardId, StateEntries, StateEntry
from shardload.loader.planning.model import with_defaults
from shardload.loader.planning.plan import Plan, Step
from shardload.loader.planning.regions import Misfit
from shardload.loader.ranks.fingerprint import fingerprint
from shardload.loader.received import was_received
from shardload.loader.system.collector import collector_paused

Rewrite = tuple[StateEntry, Step]


@collector_paused()
def plan_rewrites(
    load: Load, model: nn.Module, entries: StateEntries, old: Provenance | None, new: Provenance
) -> list[Rewrite]:
    """Rewrites that every rank has found sound. Without `old`, everything counts as changed."""
    if old and was_received(old.base):  # Its tensors are gone, and a load hook might ask for them.
        old = None
    with load.report.timing("plan"):
        adapt = with_defaults(model).adapt_checkpoint
        checkpoint = adapt(new.prepared)
        entries.effects[:] = checkpoint.effects
        before: Mapping[str, LazyTensor] = {}
        with suppress(CheckpointError):  # A load hook may need values, from files that are gone.
            before = adapt(old.prepared).tensors if old else {}
        stamps = old.stamps if old else {}
        written = {s for name, s in entries.by_name.items() if stamps.get(name) != stamp(s.tensor)}
        changed: Mapping[str, LazyTensor] = checkpoint.tensors
        rewrites = None
        if before.keys() == changed.keys():
            changed = {
                name: value
                for name, value in changed.items()
                if value is not before[name] and value.key() != before[name].key()
            }
            rewrites = None if written else _plan_few(changed, before, entries)
    with load.report.timing("check"):
        # Machines have their own copies of the files, so they may differ on what has changed.
        digest = None if rewrites is None else ""
        if rewrites is not None and load.agreement.connected:
            digest = fingerprint(_only(checkpoint, changed))
        agreed = all(other == digest for other in load.agreement.exchange(digest))
    if rewrites is None or not agreed:
        return _plan_all(load, model, entries, new, changed, written)
    load.report.source, load.report.notes = checkpoint.source, list(checkpoint.notes)
    return rewrites


def _plan_all(
    load: Load,
    model: nn.Module,
    entries: StateEntries,
    new: Provenance,
    changed: Collection[str],
    written: set[StateEntry],
) -> list[Rewrite]:
    plan = checked_plan(load, model, entries, new)
    refuse_untying(plan)
    rewrites = []
    for target in plan.targets:
        entry, steps = target.entries[0], [step for step in target.steps if step.name in changed]
        # A packed parameter is laid out anew, and finds for itself which of its parts stay.
        if not written.isdisjoint(target.entries) or (steps and is_packed(entry.tensor)):
            steps = target.steps
        rewrites += [(entry, step) for step in steps]
    return rewrites


def refuse_untying(plan: Plan) -> None:
    untied = [target.name for target in plan.targets if target.untied]
    refuse_if(
        [f"{quote(name)} differs from the tensor that it is tied to" for name in untied],
        f"{plan.source} would untie parameters that share memory; load it as a new model",
    )


def _plan_few(
    changed: Mapping[str, LazyTensor], before: Mapping[str, LazyTensor], entries: StateEntries
) -> list[Rewrite] | None:
    """The steps of the changed tensors alone, or None where only a whole plan can judge them.

    A tensor with the name and shape of one that passed all checks goes to the same place.
    """
    routes = entries.routes()
    tied = {entry for group in entries.ties() if len(group) > 1 for entry in group}
    rewrites = []
    for name, value in changed.items():
        entry, shard_id = routes.get(name, (None, None))
        if entry is None or entry in tied or value.shape != before[name].shape:
            return None
        if is_packed(entry.tensor):
            return None
        try:
            new, old = (_writes(entry, shard_id, side) for side in (value, before[name]))
        except Misfit:
            return None
        for (start, source), (_, previous) in zip(new, old, strict=True):
            rewrites += [(entry, step) for step in _differing(Step(name, source, start), previous)]
    return rewrites


def _writes(
    entry: StateEntry, shard_id: ShardId, value: LazyTensor
) -> list[tuple[Shape, LazyTensor]]:
    whole = entry.stand_in()
    entry.plan(whole, value, shard_id)
    return whole.writes


def _differing(step: Step, previous: LazyTensor) -> Iterator[Step]:
    """The parts of a step that differ from what is there: single experts, of a stack of them."""
    name, source, start = step
    if not source.numel() or source is previous or source.key() == previous.key():
        return
    joined = source if isinstance(source, Joined) else previous
    if not isinstance(joined, Joined):
        yield step
        return
    axis = joined.dim + len(start) - len(source.shape)
    for position, part in joined.placed_parts():
        new, old = (
            part if side is joined else side.narrow(joined.dim, position, part.shape[joined.dim])
            for side in (source, previous)
        )
        yield from _differing(Step(name, new, replaced(start, axis, start[axis] + position)), old)


def _only(checkpoint: Checkpoint, tensors: Mapping[str, LazyTensor]) -> Checkpoint:
    used = {part.file for value in tensors.values() for part in value.stored_parts()}
    files = tuple(file for file in checkpoint.files if file in used)
    return dataclasses.replace(checkpoint, tensors=tensors, files=files)
