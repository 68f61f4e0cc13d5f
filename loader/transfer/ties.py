"""Tied parameters for which the checkpoint has a tensor each: they stay tied only if equal."""

import itertools
from collections.abc import Callable
from contextlib import closing

import torch

from shardload.loader.core.values import LazyTensor, blocks
from shardload.loader.engine.ahead import fetched_ahead, remote_needs
from shardload.loader.engine.reading import Reading
from shardload.loader.planning.plan import Plan, Target
from shardload.loader.sources.tensors import was_received
from shardload.loader.transfer.moving import read_tensor


def differing_ties(
    plan: Plan, part: int, parts: int, poll: Callable[[], None]
) -> list[tuple[str, str]]:
    """The tied pairs that differ in this one of `parts` shares of their blocks."""
    checkpoint = plan.checkpoint

    def differ(a: Target, b: Target) -> bool:
        # Of tensors that were given in memory, the rank may have only what its plan reads.
        boxes = ([(copy.start, copy.stop) for copy in side.copies] for side in (a, b))
        if was_received(checkpoint) and a.copies and next(boxes) == next(boxes):
            pairs = zip(a.copies, b.copies, strict=True)
            return any(_values_differ(x.source, y.source, 0, 1, poll) for x, y in pairs)
        return a.sources.keys() != b.sources.keys() or any(
            _values_differ(checkpoint[name], checkpoint[b.sources[shard]], part, parts, poll)
            for shard, name in a.sources.items()
        )

    return [
        (a.name, b.name)
        for target in plan.targets
        for a, b in itertools.combinations((target, *target.tied), 2)
        if differ(a, b)
    ]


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
