"""Adapters have the names of the model in memory, and a merged model has those of the files."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import torch

from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote_some
from shardload.loader.core.surgery import derived
from shardload.loader.core.values import LazyTensor, blocks
from shardload.loader.prepare import Layout, adapted, adapted_under_either_naming


def adapted_as_stored(
    base: Checkpoint, adapters: Sequence[OpenAdapter], layout: Layout | None
) -> Checkpoint:
    """Loading the result gives the weights that loading `base` with the adapters gives."""
    try:
        in_memory = layout(base) if layout else base
    except CheckpointError:  # No model can be built for it, so the files' names are all there is.
        in_memory = base
    expected, fitting = adapted_under_either_naming(in_memory, base, adapters)
    if layout is None or fitting is base:
        return expected
    changed = {name: value for name, value in expected.items() if value is not in_memory.get(name)}

    uses = Counter(map(id, base.values()))
    homes = {id(value): name for name, value in base.items() if uses[id(value)] == 1}
    if all(id(in_memory.get(name)) in homes for name in changed):  # At most renamed.
        tensors = {homes[id(in_memory[name])]: value for name, value in changed.items()}
        notes = expected.notes[len(in_memory.notes) :]
        result = derived(base, {**base.tensors, **tensors}, notes, expected.files)
        return dataclasses.replace(result, config=expected.config)

    rearranged = [name for name in changed if id(in_memory.get(name)) not in homes]
    refusal = CheckpointError(
        f"{base.source} stores {quote_some(rearranged, 2)} in another layout than the model has, "
        "and merge cannot write the adapter's change in that one; load the base with the adapter"
    )
    try:
        result = adapted(base, adapters)
        loaded = layout(result)
    except CheckpointError as error:
        raise refusal from error
    if not all(name in loaded and _agree(loaded[name], expected[name]) for name in expected):
        raise refusal
    return result


def _agree(one: LazyTensor, other: LazyTensor) -> bool:
    """But for the order of a sum, which may change the last bit."""
    if one is other or one.key() == other.key():
        return True
    if one.shape != other.shape:
        return False
    for start, shape in blocks(one.shape):
        left, right = (side.crop(start, shape).read() for side in (one, other))
        step = torch.finfo(left.dtype).eps if left.is_floating_point() else 0
        left, right = left.float(), right.float()
        if not torch.allclose(left, right, step, 1e-5 * float(right.abs().max()), equal_nan=True):
            return False
    return True
