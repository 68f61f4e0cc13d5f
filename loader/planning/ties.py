"""Tied parameters for which the checkpoint has a tensor each: they stay tied only if equal."""

import itertools
from collections.abc import Callable, Collection
from contextlib import closing

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, blocks
from shardload.loader.engine.ahead import fetched_ahead, remote_needs
from shardload.loader.engine.reading import Reading
from shardload.loader.planning.plan import Plan, Target
from shardload.loader.transfer import read_tensor

Pair = tuple[str, str]


def find_differences(
    plan: Plan,
    checkpoint: Checkpoint,
    part: int,
    parts: int,
    poll: Callable[[], None],
    own_slices: bool = False,
) -> list[Pair]:
    """The tied pairs that differ in this one of `parts` shares of their blocks.

    With `own_slices` the share is what the plan reads, since the rank may have no more.
    """

    def differ(a: Target, b: Target) -> bool:
        if own_slices and [(s.start, s.stop) for s in a.steps] == [
            (s.start, s.stop) for s in b.steps
        ]:
            pairs = zip(a.steps, b.steps, strict=True)
            return any(_values_differ(x.source, y.source, 0, 1, poll) for x, y in pairs)
        return a.sources.keys() != b.sources.keys() or any(
            _values_differ(checkpoint[name], checkpoint[b.sources[shard]], part, parts, poll)
            for shard, name in a.sources.items()
        )

    return [
        (a.name, b.name)
        for target in plan.targets
        for a, b in itertools.combinations((target, *target.tied_copies), 2)
        if differ(a, b)
    ]


def settle_ties(plan: Plan, differences: Collection[Pair]) -> None:
    """Give each tied copy to a target with its values, or make it a target of its own."""
    for target in list(plan.targets):
        distinct = [target]
        for copy in target.tied_copies:
            same = next((t for t in distinct if (t.name, copy.name) not in differences), None)
            if same is None:
                _untie(plan, copy, distinct)
                continue
            same.entries += copy.entries
            reason = f"equal to {same.name}, to which it is tied"
            plan.notes += [Note("skipped", name, reason) for name in copy.sources.values()]
        target.tied_copies = []


def _untie(plan: Plan, copy: Target, distinct: list[Target]) -> None:
    own, first = copy.entries[0], distinct[0].name
    if own.dtensor is not None:  # FSDP would tie them again.
        raise CheckpointError(
            f"{quote(own.name)} and {quote(first)} differ in {plan.source}, but are one DTensor in "
            "the model; untie them before you shard it, or drop one tensor"
        )
    for entry in (entry for other in distinct for entry in other.entries):
        if entry.module is own.module and entry.attribute == own.attribute:
            raise CheckpointError(
                f"{quote(own.name)} and {quote(entry.name)} differ in {plan.source}, "
                "but the model uses one module for both; give it two, or drop one tensor"
            )
    copy.untied = True
    distinct.append(copy)
    plan.targets.append(copy)
    reason = f"the model ties it to {first}, but the checkpoint's values differ: both are kept"
    plan.notes.append(Note("warning", own.name, reason))


def _values_differ(
    a: LazyTensor, b: LazyTensor, part: int, parts: int, poll: Callable[[], None]
) -> bool:
    if a is b or a == b:  # Views of the same bytes, as torch files store ties.
        return False
    if a.shape != b.shape:
        return True
    ours = itertools.islice(blocks(a.shape), part, None, parts)
    pairs, reading = [(a.crop(*block), b.crop(*block)) for block in ours], Reading()
    with closing(fetched_ahead(pairs, lambda pair: remote_needs(*pair), reading, poll)) as arrivals:
        for pair in arrivals:
            poll()
            left, right = (read_tensor(side, reading=reading) for side in pair)
            reading.judge()
            common = torch.promote_types(left.dtype, right.dtype) if a.dtype != b.dtype else a.dtype
            left, right = (side.to(common).reshape(-1).view(torch.uint8) for side in (left, right))
            if left.numpy().tobytes() != right.numpy().tobytes():
                return True
    return False
