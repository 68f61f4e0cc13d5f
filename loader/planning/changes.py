"""Which blocks of which parameters a reload must write."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.copies import Copy
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.values import Joined, LazyTensor, replaced
from shardload.loader.planning.entries import StateEntries, StateEntry
from shardload.loader.planning.fillable import Packed
from shardload.loader.planning.plan import Plan, Target
from shardload.loader.planning.regions import Misfit

Values = Mapping[str, LazyTensor]


def changed_since(before: Values, now: Values) -> Values:
    """All of them, unless both have the same names."""
    if before.keys() != now.keys():
        return now
    return {n: v for n, v in now.items() if v is not before[n] and v.key() != before[n].key()}


def only_changed(plan: Plan, changed: Collection[str], written: set[StateEntry]) -> Plan:
    """The copies of `changed` tensors, and all those of entries that were `written` to."""
    targets = []
    for target in plan.targets:
        copies = [copy for copy in target.copies if copy.name in changed]
        # A packed parameter is laid out anew, and finds for itself which of its parts stay.
        if not written.isdisjoint(target.entries) or (copies and isinstance(target.tensor, Packed)):
            targets.append(target)
        elif copies:
            targets.append(replace(target, copies=copies))
    return replace(plan, targets=targets)


def refuse_untying(plan: Plan) -> None:
    source = plan.checkpoint.source
    untied = [target.name for target in plan.targets if target.untied]
    refuse_if(
        [f"{quote(name)} differs from the tensor that it is tied to" for name in untied],
        f"{source} would untie parameters that share memory; load it as a new model",
    )


def plan_few(
    checkpoint: Checkpoint, changed: Values, before: Values, entries: StateEntries
) -> Plan | None:
    """The copies of the changed tensors alone, or None where only a whole plan can judge them.

    A tensor with the name and shape of one that passed all checks goes to the same place.
    """
    if before.keys() != checkpoint.tensors.keys():
        return None
    routes = entries.routes()
    tied = {entry for group in entries.ties() if len(group) > 1 for entry in group}
    targets = []
    for name, value in changed.items():
        entry, shard_id = routes.get(name, (None, None))
        if entry is None or entry in tied or value.shape != before[name].shape:
            return None
        if isinstance(entry.tensor, Packed):
            return None
        try:
            new, old = (entry.plan(name, side, shard_id) for side in (value, before[name]))
        except Misfit:
            return None
        pairs = zip(new, old, strict=True)
        if copies := [part for copy, was in pairs for part in _differing(copy, was.source)]:
            targets.append(Target([entry], {shard_id: name}, copies))
    return Plan(checkpoint, targets, checkpoint.notes)


def _differing(copy: Copy[LazyTensor], previous: LazyTensor) -> Iterator[Copy[LazyTensor]]:
    """The parts of a copy that differ from what is there: single experts, of a stack of them."""
    source = copy.source
    if not source.numel() or source is previous or source.key() == previous.key():
        return
    joined = source if isinstance(source, Joined) else previous
    if not isinstance(joined, Joined):
        yield copy
        return
    axis = joined.dim + len(copy.start) - len(source.shape)
    for position, part in joined.placed_parts():
        new, old = (
            part if side is joined else side.narrow(joined.dim, position, part.shape[joined.dim])
            for side in (source, previous)
        )
        start = replaced(copy.start, axis, copy.start[axis] + position)
        yield from _differing(Copy(copy.name, new, copy.tensor, start), old)


def with_only(checkpoint: Checkpoint, tensors: Mapping[str, LazyTensor]) -> Checkpoint:
    used = {part.file for value in tensors.values() for part in value.stored_parts()}
    files = tuple(file for file in checkpoint.files if file in used)
    return replace(checkpoint, tensors=tensors, files=files)
