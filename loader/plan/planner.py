"""The plan of one rank: plain data that says where every element of every parameter comes from."""

import itertools
import math
import operator
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint, Contents, derived, names_in
from shardload.loader.core.copies import Copy, by_name
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.errors import CheckpointError, NameFinder, quote, refuse_if
from shardload.loader.core.names import WRAPPERS, any_contains, matches, respelled
from shardload.loader.core.report import Note, notes_for
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.core.views import Stack, kind_of
from shardload.loader.plan.declarations import absence_note
from shardload.loader.plan.entries import Routes, ShardId, StateEntries, StateEntry
from shardload.loader.plan.model import build_notes, with_defaults
from shardload.loader.plan.regions import TensorMismatch, is_taking_runs
from shardload.loader.quant.methods import is_blank_bias
from shardload.loader.quant.recipe import is_quantized


@dataclass
class Matching:
    received: dict[StateEntry, dict[ShardId, str]] = field(default_factory=dict)
    """For each entry, the checkpoint's name for the whole (shard id None) or for each part."""
    values: dict[StateEntry, list[LazyTensor]] = field(default_factory=dict)
    """The tensors of those names, in their order."""
    unexpected: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def match_names(
    model: nn.Module, entries: StateEntries, names: Mapping[str, LazyTensor]
) -> Matching:
    """Each entry takes its tensors, all at once. Only what is left is looked at name by name."""
    routes, matching = entries.routes(), Matching()
    tensors = names.tensors if isinstance(names, Contents) else names
    left = dict(tensors)
    origins: dict[str, str] = {}
    _take(entries, routes, left, origins, matching)
    if not matching.received or any_contains(left, *WRAPPERS):  # Else respelling changes none.
        trunk, matching = with_defaults(model).base_model_prefix, Matching()
        for name, known in respelled(tensors, routes, trunk, matching.problems).items():
            if origins.setdefault(known, name) != name:
                matching.problems.append(_both(name, origins[known], known))
        left = {known: tensors[name] for known, name in origins.items()}
        _take(entries, routes, left, origins, matching)
    for known, name in origins.items():
        if known != name and known not in left:
            matching.notes.append(Note("renamed", name, f"the model calls it {known}"))
    finder = None
    for known in left:
        name = origins.get(known, known)
        if entries.computes(known):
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


def _take(
    entries: StateEntries,
    routes: Routes,
    left: dict[str, LazyTensor],
    origins: Mapping[str, str],
    matching: Matching,
) -> None:
    """Move to `matching` what has a place. `origins` has the checkpoint's names, if they differ."""

    def take(entry: StateEntry, wanted: list[str], shard_ids: Collection[ShardId]) -> None:
        values: list[Any] = [*map(left.pop, wanted, itertools.repeat(None))]
        if not all(values):
            wanted = [*itertools.compress(wanted, values)]
            shard_ids, values = [*itertools.compress(shard_ids, values)], [*filter(None, values)]
        if not values:
            return
        found = [*map(origins.get, wanted, wanted)] if origins else wanted
        parts = matching.received.setdefault(entry, {})
        taken = matching.values.setdefault(entry, [])
        if len(new := dict(zip(shard_ids, found, strict=True))) < len(found) or new.keys() & parts:
            for shard_id, name, known, value in zip(shard_ids, found, wanted, values, strict=True):
                if parts.setdefault(shard_id, name) == name:
                    taken.append(value)
                else:  # A layer has given one shard id two names.
                    matching.problems.append(_both(name, parts[shard_id], known))
        else:
            parts |= new
            taken += values

    for name, entry in entries.by_name.items():
        if name in left:
            take(entry, [name], [None])
    for entry in routes.fusing:
        take(entry, entry.part_names, entry.parts.values())


def _both(name: str, other: str, known: str) -> str:
    return f"{quote(name)} and {quote(other)} are both {quote(known)}; drop one"


def absent_names(entry: StateEntry, received: Collection[ShardId]) -> list[str]:
    """The tensors that `entry` still needs, given those of its shard ids that it has."""
    if None in received or 0 < len(entry.parts) == len(received):
        return []
    if not entry.parts:
        return [entry.name]
    return [
        entry.scope + part for part, shard_id in entry.parts.items() if shard_id not in received
    ]


ALLOWED_MISSING = "missing, as allowed: it keeps its values"


@dataclass(frozen=True, eq=False)
class Target:
    """A tensor to fill, and the entries that are to hold it."""

    entries: Sequence[StateEntry]
    sources: Mapping[ShardId, str]
    copies: Sequence[Copy[LazyTensor]]
    """One may stand for many experts. `by_name` takes those apart."""
    tied: Sequence["Target"] = ()
    """Entries tied to these for which the checkpoint has tensors too. Only values can decide."""
    untied: bool = False
    """Whether it needs memory of its own, because its values differ from the tied one's."""
    stored: int = 0
    """The number of elements in its sources, before they are sliced."""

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
            gathers = getattr(type(target.entries[0].module), "gathers", False)
            is_whole = target.tensor.numel() >= target.stored
            kind = "whole" if is_whole else "gathered" if gathers else "split"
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
        first, *others = (_plan_entry(plan, entry, matching, allow_missing) for entry in fed)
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
    plan: _Draft, entry: StateEntry, matching: Matching, allow_missing: Collection[str]
) -> Target:
    shape, element = tuple(entry.tensor.shape), element_of(entry.tensor.dtype)
    problems_before, is_foreign = len(plan.problems), entry.is_foreign
    sources, stored = matching.received[entry], 0
    copies: list[Copy[LazyTensor]] = []
    runs = _runs(entry, sources, matching.values[entry])[::-1]
    while runs:
        shard_id, name, value = runs.pop()
        try:
            # What a foreign loader writes is known only once it has run, and is checked then.
            writes = [] if is_foreign else entry.plan(name, value, shard_id)
        except TensorMismatch as mismatch:
            if isinstance(value, Stack) and value.names:  # Each gets a message of its own.
                ids = zip(shard_id[0], itertools.repeat(shard_id[1]))
                runs += reversed([*zip(ids, value.names, value.members, strict=True)])
                continue
            plan.problems.append(f"{quote(name)} {mismatch.predicate}")
            stored += value.numel()
            continue
        stored += value.numel()
        if (writes or is_foreign) and value.element is not element:
            cast = dict.fromkeys(n for copy in writes for n in copy.names) or [name]
            plan.notes += notes_for("cast", cast, f"{value.element.name} to {element.name}")
        copies += [copy for copy in writes if all(copy.source.shape)]
    if None in sources and len(sources) > 1:
        part = next(name for shard_id, name in sources.items() if shard_id is not None)
        plan.problems.append(f"{quote(sources[None])} and its part {quote(part)} are both stored")
    complete = not _note_absent(plan, entry, sources, allow_missing)
    if len(plan.problems) == problems_before and not is_foreign:
        plan.problems += _coverage_problems(entry.name, shape, copies, complete)
    return Target([entry], sources, copies, stored=stored)


def _runs(
    entry: StateEntry, sources: Mapping[Any, str], values: Sequence[LazyTensor]
) -> list[tuple[Any, str, LazyTensor]]:
    """What its loader is called with. If it takes runs, neighbours of one kind come as a stack."""
    if None in sources or not is_taking_runs(entry.loader):
        return [*zip(sources, sources.values(), values, strict=True)]
    names, ids = [*sources.values()], [*sources]
    runs: list[tuple[Any, str, LazyTensor]] = []
    first = 0
    shifts = map(operator.sub, map(operator.itemgetter(0), ids), itertools.count())
    marks = zip(shifts, map(operator.itemgetter(1), ids), map(kind_of, values), strict=True)
    for _, run in itertools.groupby(marks):
        stop, (index, part) = first + len([*run]), ids[first]
        if stop - first == 1:
            runs.append((ids[first], names[first], values[first]))
        else:
            stack = Stack.of(values[first:stop], names[first:stop])
            runs.append(((range(index, index + stop - first), part), names[first], stack))
        first = stop
    return runs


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
                if len(single := [*by_name(copies)]) > len(copies):
                    return _coverage_problems(name, shape, single, complete)
                return [f"{quote(copy.name)} and {quote(other.name)} overlap in {quote(name)}"]
        reaching.append((copy, stop))
    unwritten = math.prod(shape) - sum(copy.source.numel() for copy in copies)
    if unwritten and complete:
        return [
            f"its weight loader leaves {unwritten:,} elements of {quote(name)} unwritten; "
            "only what it passes to write(param, ...) counts"
        ]
    return []
