"""The plan of one rank: plain data that says where every element of every parameter comes from."""

import math
import operator
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint, derived, names_in
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.errors import CheckpointError, NameFinder, quote, refuse_if
from shardload.loader.core.names import matches, respelled
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.plan.declarations import absence_note
from shardload.loader.plan.entries import ShardId, StateEntries, StateEntry
from shardload.loader.plan.model import build_notes, with_defaults
from shardload.loader.plan.regions import TensorMismatch
from shardload.loader.quant.methods import is_blank_bias
from shardload.loader.quant.recipe import is_quantized


@dataclass
class Matching:
    received: dict[StateEntry, dict[ShardId, str]] = field(default_factory=dict)
    """For each entry, the checkpoint's name for the whole (shard id None) or for each part."""
    unexpected: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def match_names(
    model: nn.Module, entries: StateEntries, names: Mapping[str, LazyTensor]
) -> Matching:
    routes = entries.routes()
    matching = Matching()
    trunk, finder = with_defaults(model).base_model_prefix, None
    for name, known in respelled(names, routes, trunk, matching.problems).items():
        if known in routes:
            entry, shard_id = routes[known]
            parts = matching.received.setdefault(entry, {})
            if shard_id in parts:
                matching.problems.append(
                    f"{quote(name)} and {quote(parts[shard_id])} are both {quote(known)}; drop one"
                )
            parts[shard_id] = name
            if known != name:
                matching.notes.append(Note("renamed", name, f"the model calls it {known}"))
        elif entries.computes(known):
            matching.notes.append(Note("skipped", name, "a buffer that the model computes"))
        elif is_blank_bias(names, name):
            matching.notes.append(Note("skipped", name, "zeros, for a layer that has no bias"))
        else:
            finder = finder or NameFinder(routes)
            nearest = finder.nearest(known)
            hint = f"; the nearest name there is {quote(nearest)}" if nearest else ""
            matching.unexpected.append(name)
            matching.problems.append(f"{quote(name)} has no place in the model{hint}")
    return matching


def absent_names(entry: StateEntry, received: Collection[ShardId]) -> list[str]:
    """The tensors that `entry` still needs, given the shard ids that it has."""
    if None in received:
        return []
    if not entry.parts:
        return [entry.name]
    return [name for name, shard_id in entry.parts.items() if shard_id not in received]


ALLOWED_MISSING = "missing, as allowed: it keeps its values"


@dataclass(frozen=True, eq=False)
class Target:
    """A tensor to fill, and the entries that are to hold it."""

    entries: Sequence[StateEntry]
    sources: Mapping[ShardId, str]
    copies: Sequence[Copy[LazyTensor]]
    tied: Sequence["Target"] = ()
    """Entries tied to these for which the checkpoint has tensors too. Only values can decide."""
    untied: bool = False
    """Whether it needs memory of its own, because its values differ from the tied one's."""

    @property
    def name(self) -> str:
        return self.entries[0].name

    @property
    def tensor(self) -> torch.Tensor:
        return self.entries[0].tensor

    @property
    def needs_memory(self) -> bool:
        return self.untied or self.tensor.is_meta

    @property
    def can_be_packed(self) -> bool:
        return self.tensor.dim() in (2, 3) and any(is_quantized(c.source) for c in self.copies)


@dataclass(frozen=True)
class Plan:
    """Made from headers: it takes no reads, no memory and no other rank."""

    checkpoint: Checkpoint
    targets: Sequence[Target]
    notes: Sequence[Note] = ()
    problems: Sequence[str] = ()
    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()

    @property
    def bytes_read(self) -> int:
        return sum(copy.source.stored_bytes() for target in self.targets for copy in target.copies)

    @property
    def bytes_held(self) -> int:
        return sum(target.tensor.nbytes for target in self.targets)

    def sources(self) -> Iterator[LazyTensor]:
        """The whole tensors from which this rank takes anything."""
        names = {name for target in self.targets for name in target.sources.values()}
        yield from map(self.checkpoint.__getitem__, names)

    def bytes_by_split(self) -> dict[str, int]:
        """A layer has `gathers = True` if it is split, but gathers its output from all ranks."""
        sizes = dict.fromkeys(("split", "gathered", "whole"), 0)
        for target in self.targets:
            stored = sum(self.checkpoint[name].numel() for name in target.sources.values())
            gathers = getattr(type(target.entries[0].module), "gathers", False)
            kind = (
                "whole" if target.tensor.numel() >= stored else "gathered" if gathers else "split"
            )
            sizes[kind] += target.tensor.nbytes
        return sizes

    def check(self) -> None:
        refuse_if(self.problems, f"{self.checkpoint.source} does not fit the model")


@dataclass
class _Draft:
    notes: list[Note]
    problems: list[str]
    missing: list[str]


def make_plan(
    model: nn.Module,
    entries: StateEntries,
    checkpoint: Checkpoint,
    allow_missing: Collection[str] = (),
) -> Plan:
    """Run every weight loader on placeholders. It reads no tensor, and gathers all problems."""
    given, matching = checkpoint, match_names(model, entries, checkpoint)
    if matching.unexpected and checkpoint.spare_files:
        checkpoint = _without_idle_files(checkpoint, set(matching.unexpected))
        matching = match_names(model, entries, checkpoint)
    plan = _Draft([*checkpoint.notes, *build_notes(model), *matching.notes], matching.problems, [])
    targets = []
    for tied in entries.ties():
        fed = [entry for entry in tied if entry in matching.received]
        if not fed:
            is_kept = not tied[0].tensor.is_meta and not matches(tied[0].name, allow_missing)
            if is_kept and (note := absence_note(model, tied[0])):
                plan.notes.append(note)
            else:
                _note_absent(plan, tied[0], (), allow_missing)
            continue
        first, *others = (
            _plan_entry(plan, entry, matching.received[entry], checkpoint, allow_missing)
            for entry in fed
        )
        if len(tied) > 1:
            unfed = [entry for entry in tied if entry not in matching.received]
            first = replace(first, entries=[*first.entries, *unfed], tied=others)
        targets.append(first)
    plan.problems += [
        f"the buffer {quote(name)} is on the meta device, and no checkpoint fills it; "
        "build the model with only its parameters there"
        for name, buffer in entries.transient.items()
        if buffer.is_meta
    ]
    plan.problems += [
        f"{quote(name)} is missing, or is no tensor. To load without it, list it in "
        "allow_missing, and call the module's set_extra_state yourself"
        for name in checkpoint.lacks
        if not matches(name, allow_missing)
    ]
    if plan.problems:
        plan.problems[:0] = with_defaults(model).explain_mismatch(checkpoint)
    return Plan(given, targets, plan.notes, plan.problems, plan.missing, matching.unexpected)


def with_ties_settled(plan: Plan, differing: Collection[tuple[str, str]]) -> Plan:
    """Each tied tensor joins a target with its values, or becomes a target of its own."""
    targets, untied, notes = [], [], list(plan.notes)
    for target in plan.targets:
        distinct = [replace(target, tied=()) if target.tied else target]
        for other in target.tied:
            equal = (i for i, t in enumerate(distinct) if (t.name, other.name) not in differing)
            if (index := next(equal, None)) is None:
                notes.append(_untying(other.entries[0], distinct, plan.checkpoint.source))
                distinct.append(replace(other, untied=True))
                continue
            same = distinct[index]
            distinct[index] = replace(same, entries=[*same.entries, *other.entries])
            reason = f"equal to {same.name}, to which it is tied"
            notes += [Note("skipped", name, reason) for name in other.sources.values()]
        targets.append(distinct[0])
        untied += distinct[1:]
    return replace(plan, targets=targets + untied, notes=notes)


def _untying(own: StateEntry, distinct: Sequence[Target], source: str) -> Note:
    first = distinct[0].name
    if own.dtensor is not None:  # FSDP would tie them again.
        raise CheckpointError(
            f"{quote(own.name)} and {quote(first)} differ in {source}, but are one DTensor in "
            "the model; untie them before you shard it, or drop one tensor"
        )
    for entry in (entry for other in distinct for entry in other.entries):
        if entry.module is own.module and entry.attribute == own.attribute:
            raise CheckpointError(
                f"{quote(own.name)} and {quote(entry.name)} differ in {source}, "
                "but the model uses one module for both; give it two, or drop one tensor"
            )
    reason = f"the model ties it to {first}, but the checkpoint's values differ: both are kept"
    return Note("warning", own.name, reason)


def _without_idle_files(checkpoint: Checkpoint, unexpected: set[str]) -> Checkpoint:
    """Without each spare file that the model has no use for, such as a trainer's value head."""
    for file in checkpoint.spare_files:
        if (names := names_in(checkpoint, file)) and names <= unexpected:
            note = Note("ignored_file", posixpath.basename(str(file)), "not part of the model")
            kept = {name: value for name, value in checkpoint.items() if name not in names}
            checkpoint = derived(checkpoint, kept, [note])
    return checkpoint


def _plan_entry(
    plan: _Draft,
    entry: StateEntry,
    sources: Mapping[ShardId, str],
    checkpoint: Checkpoint,
    allow_missing: Collection[str],
) -> Target:
    shape, element = tuple(entry.tensor.shape), element_of(entry.tensor.dtype)
    problems_before, is_foreign = len(plan.problems), entry.is_foreign
    copies: list[Copy[LazyTensor]] = []
    for shard_id, name in sources.items():
        value = checkpoint[name]
        try:
            # What a foreign loader writes is known only once it has run, and is checked then.
            writes = [] if is_foreign else entry.plan(name, value, shard_id)
        except TensorMismatch as mismatch:
            plan.problems.append(f"{quote(name)} {mismatch.predicate}")
            continue
        if (writes or is_foreign) and value.element is not element:
            plan.notes.append(Note("cast", name, f"{value.element.name} to {element.name}"))
        copies += [copy for copy in writes if all(copy.source.shape)]
    if None in sources and len(sources) > 1:
        part = next(name for shard_id, name in sources.items() if shard_id is not None)
        plan.problems.append(f"{quote(sources[None])} and its part {quote(part)} are both stored")
    complete = not _note_absent(plan, entry, sources, allow_missing)
    if len(plan.problems) == problems_before and not is_foreign:
        plan.problems += _coverage_problems(entry.name, shape, copies, complete)
    return Target([entry], sources, copies)


def _note_absent(
    plan: _Draft, entry: StateEntry, received: Collection[ShardId], allow_missing: Collection[str]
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


def _coverage_problems(
    name: str, shape: Shape, copies: list[Copy[LazyTensor]], complete: bool
) -> list[str]:
    """Blocks that lie inside a tensor, do not overlap and have its volume cover it exactly."""
    reaching: list[tuple[Copy[LazyTensor], Shape]] = []
    for copy in sorted(copies, key=operator.attrgetter("start")) if len(copies) > 1 else ():
        stop = copy.stop
        reaching = [(other, end) for other, end in reaching if not shape or end[0] > copy.start[0]]
        for other, end in reaching:
            if all(map(operator.lt, copy.start, end)) and all(map(operator.lt, other.start, stop)):
                return [f"{quote(copy.name)} and {quote(other.name)} overlap in {quote(name)}"]
        reaching.append((copy, stop))
    unwritten = math.prod(shape) - sum(copy.source.numel() for copy in copies)
    if unwritten and complete:
        return [
            f"its weight loader leaves {unwritten:,} elements of {quote(name)} unwritten; "
            "only what it passes to write(param, ...) counts"
        ]
    return []
