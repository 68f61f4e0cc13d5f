"""Keeping only this rank's slices of a tensor that passes by.

The plan needs all names, so it comes after the last tensor. What it will ask for is predicted from
the layers' loaders, and from a plan for the model's last checkpoint. The rest is a placeholder,
so a wrong prediction ends in a refusal, never in wrong values.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress

import torch
from torch import nn

from shardload.loader.adapters.prepare import prepare
from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.core.names import unwrapped, without_wrapper
from shardload.loader.core.values import Joined, LazyTensor, Shape, Stored, row_major_strides
from shardload.loader.plan.entries import StateEntries
from shardload.loader.plan.model import dequantizes_for, in_layout_of, with_defaults
from shardload.loader.plan.planner import make_plan
from shardload.loader.storage.tensors import Placeholder, placeholders_for

Box = tuple[range, ...]
"""A block of a tensor."""

_SMALL_BYTES = 16 << 10  # Preparing a checkpoint reads some small tensors whole.


class SlicePredictor:
    def __init__(
        self,
        model: nn.Module,
        entries: StateEntries,
        last: Checkpoint | None,
        allow_missing: Collection[str],
        adapters: Sequence[OpenAdapter],
    ) -> None:
        self._model, self._entries, self._last, self._adapters = model, entries, last, adapters
        self._allow_missing = allow_missing
        self._routes = entries.routes()
        stored = last and sum(math.prod(value.shape) for value in last.tensors.values())
        is_whole = stored == sum(tied[0].tensor.numel() for tied in entries.ties())
        self._keeps_all = is_whole or entries.has_foreign

    def boxes(self, name: str, tensor: torch.Tensor) -> list[Box]:
        """The blocks that this rank will need. All of the tensor, where nothing tells."""
        if self._keeps_all or tensor.nbytes <= _SMALL_BYTES:
            return [_whole(tuple(tensor.shape))]
        value = Placeholder.tensor(name, tuple(tensor.shape), element_of(tensor.dtype))
        name = without_wrapper(name)
        name = name if name in self._routes else unwrapped(name)
        last = self._as_last_time.get((name, value.shape))
        if last and _whole(value.shape) in last:
            return last
        known = last, self._by_loader(name, value)
        if known == (None, None):
            return [_whole(value.shape)]
        return [box for boxes in known for box in boxes or ()]

    def _by_loader(self, name: str, value: Stored) -> list[Box] | None:
        if self._adapters or name not in self._routes:
            return None
        entry, shard_id = self._routes[name]
        try:
            copies = entry.plan(name, value, shard_id)
        except CheckpointError:
            return None
        parts = (part for copy in copies for part in copy.source.stored_parts())
        return [_box_of(part, value) for part in parts if part.numel()]

    @functools.cached_property
    @gc_paused()
    def _as_last_time(self) -> dict[tuple[str, Shape], list[Box]]:
        """It knows conversions, quantization and adapters, which involve several tensors."""
        if self._last is None:
            return {}
        model, entries = self._model, self._entries
        stored = placeholders_for(self._last)
        parts: dict[object, list[Stored]] = defaultdict(list)
        with suppress(CheckpointError):  # Some schemes need values. The true plan has the errors.
            layout, floats = functools.partial(in_layout_of, model), dequantizes_for(entries)
            prepared = prepare(stored, self._adapters, dequantize=floats, layout=layout)
            checkpoint = with_defaults(model).adapt_checkpoint(prepared)
            plan = make_plan(model, entries, checkpoint, self._allow_missing)
            plan.check()
            targets = (t for first in plan.targets for t in (first, *first.tied))
            for copy in (copy for target in targets for copy in target.copies):
                for part in copy.source.stored_parts():
                    parts[part.file].append(part)
            return {
                (name, value.shape): [_box_of(p, value) for p in parts[value.file] if p.numel()]
                for name, value in stored.items()
                if isinstance(value, Stored)
            }
        return {}


@functools.lru_cache(maxsize=256)
def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _box_of(part: Stored, whole: Stored) -> Box:
    """A block of `whole` that holds all of `part`, which may be any view of it."""
    if part.element.bits != whole.element.bits:
        return _whole(whole.shape)
    if part.shape == whole.shape:
        return _whole(whole.shape)
    first = _index(part.offset // part.element.size, whole.shape)
    last = first
    for size, stride in zip(part.shape, part.strides, strict=True):
        last = [
            at + (size - 1) * by for at, by in zip(last, _index(stride, whole.shape), strict=True)
        ]
    if any(at >= size for at, size in zip(last, whole.shape, strict=True)):
        return _whole(whole.shape)  # It runs from the end of one row into the next.
    return tuple(range(a, b + 1) for a, b in zip(first, last, strict=True))


def _index(position: int, shape: Shape) -> list[int]:
    index = []
    for stride in row_major_strides(shape):
        index.append(position // stride)
        position %= stride
    return index


def kept(
    name: str, tensor: torch.Tensor, boxes: Sequence[Box], copy: Callable[[torch.Tensor], Stored]
) -> LazyTensor:
    """With the shape of `tensor`, and copies of at least the `boxes`."""
    if not tensor.numel() or _whole(tuple(tensor.shape)) in boxes:
        return copy(tensor)
    element = element_of(tensor.dtype)

    def from_dim(dim: int, block: torch.Tensor) -> LazyTensor:
        if dim == block.dim():
            return copy(block)
        parts: list[LazyTensor] = []
        for run, is_needed in _runs((box[dim] for box in boxes), block.shape[dim]):
            part = block.narrow(dim, run.start, len(run))
            absent = functools.partial(Placeholder.tensor, name, tuple(part.shape), element)
            parts.append(from_dim(dim + 1, part) if is_needed else absent())
        return parts[0] if len(parts) == 1 else Joined(tuple(parts), dim, (*block.shape,), element)

    return from_dim(0, tensor)


def _runs(needed: Iterable[range], size: int) -> list[tuple[range, bool]]:
    """All of `range(size)` in as few runs as there can be, each with whether it is needed."""
    runs: list[tuple[range, bool]] = []
    end = 0
    for run in sorted(needed, key=lambda run: run.start):
        start = run.start
        if start > end:
            runs.append((range(end, start), False))
        elif runs:
            start = runs.pop()[0].start
        end = max(end, run.stop)
        runs.append((range(start, end), True))
    return runs + [(range(end, size), False)] * (end < size)
