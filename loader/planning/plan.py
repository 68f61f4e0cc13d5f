"""The plan of one rank: plain data that says where every element of every parameter comes from."""

import math
import operator
import posixpath
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.patterns import matches
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import derived, names_in
from shardload.loader.core.values import Joined, LazyTensor, Shape, replaced
from shardload.loader.planning.declarations import absence_note
from shardload.loader.planning.entries import ShardId, StateEntries, StateEntry
from shardload.loader.planning.model import build_notes, with_defaults
from shardload.loader.planning.names import absent_names, match_names
from shardload.loader.planning.regions import Misfit

ALLOWED_MISSING = "missing, as allowed: it keeps its values"


class Step(NamedTuple):
    """`source`, a slice of the checkpoint's tensor `name`, goes to index `start` of a target."""

    name: str
    source: LazyTensor
    start: Shape

    @property
    def stop(self) -> Shape:
        extent = (1,) * (len(self.start) - len(self.source.shape)) + self.source.shape
        return tuple(map(operator.add, self.start, extent))

    def narrow(self, dim: int, first: int, length: int) -> "Step":
        return self._part(self.source.narrow(dim, first, length), dim, first)

    def unjoined(self) -> Iterator["Step"]:
        """The same writes, from sources that are neither concatenations nor empty."""
        if isinstance(source := self.source, Joined):
            for position, part in source.placed_parts():
                yield from self._part(part, source.dim, position).unjoined()
        elif source.numel():
            yield self

    def _part(self, source: LazyTensor, dim: int, first: int) -> "Step":
        axis = dim + len(self.start) - len(self.source.shape)
        return Step(self.name, source, replaced(self.start, axis, self.start[axis] + first))


@dataclass(eq=False)
class Target:
    """A tensor to fill, and the entries that are to hold it."""

    entries: list[StateEntry]
    sources: Mapping[ShardId, str]
    steps: list[Step]
    tied_copies: list["Target"] = field(default_factory=list)
    """Entries tied to these for which the checkpoint has tensors too. Only values can decide."""
    untied: bool = False
    """Whether it needs memory of its own, because its values differ from the tied one's."""

    @property
    def name(self) -> str:
        return self.entries[0].name

    @property
    def needs_memory(self) -> bool:
        return self.untied or self.entries[0].tensor.is_meta


@dataclass
class Plan:
    source: str
    targets: list[Target]
    notes: list[Note]
    problems: list[str]
    missing: list[str]
    unexpected: list[str]

    @property
    def bytes_read(self) -> int:
        return sum(step.source.stored_bytes() for target in self.targets for step in target.steps)

    @property
    def bytes_held(self) -> int:
        return sum(target.entries[0].tensor.nbytes for target in self.targets)

    def check(self) -> None:
        refuse_if(self.problems, f"{self.source} does not fit the model")


def make_plan(
    model: nn.Module,
    entries: StateEntries,
    checkpoint: Checkpoint,
    allow_missing: Collection[str] = (),
) -> Plan:
    """Run every weight loader on stand-ins. It reads no tensor, and gathers all problems."""
    entries.effects[:] = checkpoint.effects
    matching = match_names(model, entries, checkpoint)
    if matching.unexpected and checkpoint.spare_files:
        checkpoint = _without_idle_files(checkpoint, set(matching.unexpected))
        matching = match_names(model, entries, checkpoint)
    notes = [*checkpoint.notes, *build_notes(model), *matching.notes]
    plan = Plan(checkpoint.source, [], notes, matching.problems, [], matching.unexpected)
    for tied in entries.ties():
        fed = [entry for entry in tied if entry in matching.received]
        if not fed:
            is_kept = not tied[0].tensor.is_meta and not matches(tied[0].name, allow_missing)
            if is_kept and (note := absence_note(model, tied[0])):
                plan.notes.append(note)
            else:
                _note_absent(plan, tied[0], (), allow_missing)
            continue
        first, *copies = (
            _plan_entry(plan, entry, matching.received[entry], checkpoint, allow_missing)
            for entry in fed
        )
        first.entries += [entry for entry in tied if entry not in matching.received]
        first.tied_copies = copies
        plan.targets.append(first)
    plan.problems += [
        f"the buffer {quote(name)} is on the meta device, and no checkpoint fills it; "
        "build the model with only its parameters there"
        for name, buffer in entries.transient.items()
        if buffer.is_meta
    ]
    if plan.problems:
        plan.problems[:0] = with_defaults(model).explain_misfit(checkpoint)
    return plan


def _without_idle_files(checkpoint: Checkpoint, unexpected: set[str]) -> Checkpoint:
    """Without each spare file that the model has no use for, such as a trainer's value head."""
    for file in checkpoint.spare_files:
        if (names := names_in(checkpoint, file)) and names <= unexpected:
            note = Note("ignored_file", posixpath.basename(str(file)), "not part of the model")
            kept = {name: value for name, value in checkpoint.items() if name not in names}
            checkpoint = derived(checkpoint, kept, [note])
    return checkpoint


def _plan_entry(
    plan: Plan,
    entry: StateEntry,
    sources: Mapping[ShardId, str],
    checkpoint: Checkpoint,
    allow_missing: Collection[str],
) -> Target:
    whole = entry.stand_in()
    shape, element = whole.shape, whole.element
    problems_before = len(plan.problems)
    steps = []
    for shard_id, name in sources.items():
        value = checkpoint[name]
        try:
            entry.plan(whole, value, shard_id)
        except Misfit as misfit:
            plan.problems.append(f"{quote(name)} {misfit.predicate}")
        if whole.writes and value.element is not element:
            plan.notes.append(Note("cast", name, f"{value.element.name} to {element.name}"))
        for start, source in whole.writes:
            if all(source.shape):
                steps.append(Step(name, source, start))
        whole.writes.clear()
    if None in sources and len(sources) > 1:
        part = next(name for shard_id, name in sources.items() if shard_id is not None)
        plan.problems.append(f"{quote(sources[None])} and its part {quote(part)} are both stored")
    complete = not _note_absent(plan, entry, sources, allow_missing)
    if len(plan.problems) == problems_before:
        plan.problems += _coverage_problems(entry.name, shape, steps, complete)
    return Target([entry], sources, steps)


def _note_absent(
    plan: Plan, entry: StateEntry, received: Collection[ShardId], allow_missing: Collection[str]
) -> list[str]:
    absent = absent_names(entry, received)
    for name in absent:
        allowed = matches(name, allow_missing) or matches(entry.name, allow_missing)
        if allowed and not entry.tensor.is_meta:
            plan.notes.append(Note("skipped", name, ALLOWED_MISSING))
            continue
        plan.missing.append(name)
        why = ", and on the meta device it has no values to keep" if allowed else ""
        plan.problems.append(f"{quote(name)} is missing{why}")
    return absent


def _coverage_problems(name: str, shape: Shape, steps: list[Step], complete: bool) -> list[str]:
    """Blocks that lie inside a tensor, do not overlap and have its volume cover it exactly."""
    reaching: list[tuple[Step, Shape]] = []
    for step in sorted(steps, key=operator.attrgetter("start")) if len(steps) > 1 else ():
        stop = step.stop
        reaching = [(other, end) for other, end in reaching if not shape or end[0] > step.start[0]]
        for other, end in reaching:
            if all(map(operator.lt, step.start, end)) and all(map(operator.lt, other.start, stop)):
                return [f"{quote(step.name)} and {quote(other.name)} overlap in {quote(name)}"]
        reaching.append((step, stop))
    unwritten = math.prod(shape) - sum(step.source.numel() for step in steps)
    if unwritten and complete:
        return [
            f"its weight loader leaves {unwritten:,} elements of {quote(name)} unwritten; "
            "only what it passes to write(param, ...) counts"
        ]
    return []
