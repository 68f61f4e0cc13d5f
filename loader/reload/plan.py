"""Which blocks of which parameters a reload must write."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.values import Joined, LazyTensor, Shape, replaced
from shardload.loader.load import Load, Provenance, as_model_names_it
from shardload.loader.planning.changes import is_same, stamp
from shardload.loader.planning.plan import Step
from shardload.loader.planning.regions import Misfit
from shardload.loader.planning.slots import ShardId, Slot, Slots
from shardload.loader.ranks.fingerprint import fingerprint
from shardload.loader.system.collector import collector_paused

Change = tuple[Slot, Step]


@collector_paused()
def plan_changes(
    load: Load, model: nn.Module, slots: Slots, old: Provenance | None, new: Provenance
) -> list[Change]:
    """Changes that every rank has found sound. Without `old`, everything counts as changed."""
    with load.report.timing("plan"):
        checkpoint = as_model_names_it(model, new.prepared)
        before = as_model_names_it(model, old.prepared).tensors if old else {}
        stamps = old.stamps if old else {}
        written = {s for name, s in slots.by_name.items() if stamps.get(name) != stamp(s.tensor)}
        changed: Mapping[str, LazyTensor] = checkpoint.tensors
        changes = None
        if before.keys() == changed.keys():
            changed = {
                name: value
                for name, value in changed.items()
                if value is not before[name] and not is_same(value, before[name])
            }
            changes = None if written else _plan_few(changed, before, slots)
    with load.report.timing("check"):
        # Machines have their own copies of the files, so they may differ on what has changed.
        digest = None if changes is None else ""
        if changes is not None and load.agreement.connected:
            digest = fingerprint(_only(checkpoint, changed))
        agreed = all(other == digest for other in load.agreement.exchange(digest))
    if changes is None or not agreed:
        return _plan_all(load, model, slots, new, changed, written)
    load.report.source, load.report.notes = checkpoint.source, list(checkpoint.notes)
    return changes


def _plan_all(
    load: Load,
    model: nn.Module,
    slots: Slots,
    new: Provenance,
    changed: Collection[str],
    written: set[Slot],
) -> list[Change]:
    plan = load.checked_plan(model, slots, new)
    untied = [target.name for target in plan.targets if target.untied]
    refuse_if(
        [f"{quote(name)} differs from the tensor that it is tied to" for name in untied],
        f"{plan.source} would untie parameters that share memory; load it as a new model",
    )
    return [
        (target.slots[0], step)
        for target in plan.targets
        for step in target.steps
        if step.name in changed or not written.isdisjoint(target.slots)
    ]


def _plan_few(
    changed: Mapping[str, LazyTensor], before: Mapping[str, LazyTensor], slots: Slots
) -> list[Change] | None:
    """The steps of the changed tensors alone, or None where only a whole plan can judge them.

    A tensor with the name and shape of one that passed all checks goes to the same place.
    """
    routes = slots.routes()
    tied = {slot for group in slots.ties() if len(group) > 1 for slot in group}
    changes = []
    for name, value in changed.items():
        slot, shard_id = routes.get(name, (None, None))
        if slot is None or slot in tied or value.shape != before[name].shape:
            return None
        try:
            new, old = (_writes(slot, shard_id, side) for side in (value, before[name]))
        except Misfit:
            return None
        for (start, source), (_, previous) in zip(new, old, strict=True):
            changes += [(slot, step) for step in _differing(Step(name, source, start), previous)]
    return changes


def _writes(slot: Slot, shard_id: ShardId, value: LazyTensor) -> list[tuple[Shape, LazyTensor]]:
    whole = slot.stand_in()
    slot.plan(whole, value, shard_id)
    return whole.writes


def _differing(step: Step, previous: LazyTensor) -> Iterator[Step]:
    """The parts of a step that differ from what is there: single experts, of a stack of them."""
    name, source, start = step
    if not source.numel() or is_same(source, previous):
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
