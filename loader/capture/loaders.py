"""The part of `load_model` that runs foreign loaders, and checks what they did."""

import dataclasses
from collections.abc import Callable, Collection, Mapping

import torch.distributed as dist
from torch import nn

from shardload.loader.capture.coverage import cropped
from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.capture.records import in_file_order
from shardload.loader.core.errors import quote
from shardload.loader.core.names import matches
from shardload.loader.plan.entries import ShardId, StateEntries, StateEntry, find_entries
from shardload.loader.plan.planner import Plan, absent_names, match_names
from shardload.loader.transfer.extents import Extent

Sources = Mapping[StateEntry, Mapping[ShardId, str]]


class ForeignLoaders:
    """They run once the plan has checked all names, allocated, and filled what it can."""

    def __init__(self, model: nn.Module, entries: StateEntries, plan: Plan) -> None:
        self._model, self._entries, self._checkpoint = model, entries, plan.checkpoint
        received = match_names(model, entries, plan.checkpoint).received
        self._sources: Sources = {e: names for e, names in received.items() if e.is_foreign}
        self._received = received
        names = {name for names in self._sources.values() for name in names.values()}
        self.nbytes = sum(plan.checkpoint[name].nbytes for name in names)
        """A tensor that is given to a loader counts whole."""
        self.heading = (
            f"{plan.checkpoint.source} does not fit the model; if that is intended, as with "
            "padding, name the parameters in allow_missing"
        )

    def run(self, recorder: CopyRecorder, advance: Callable[[int], None]) -> None:
        checkpoint, left = self._checkpoint, self.nbytes
        self._sources = sources = _follow_allocation(self._model, self._entries, self._received)
        routes = {name: (e, shard) for e in sources for shard, name in sources[e].items()}
        for name in in_file_order(checkpoint, routes):
            entry, shard_id = routes[name]
            with recorder.watching():
                entry.load(entry.tensor, recorder.feed(name, checkpoint[name]), shard_id)
            left -= checkpoint[name].nbytes
            advance(checkpoint[name].nbytes)
        recorder.settle()
        advance(left)  # The tied tensors that were left out.

    def problems(
        self, allow_missing: Collection[str], ranks: int, recorder: CopyRecorder
    ) -> list[str]:
        strict = {e: n for e, n in self._sources.items() if not matches(e.name, allow_missing)}
        return _unwritten(recorder, strict, allow_missing) + _oversized(ranks, recorder, strict)


def _follow_allocation(model: nn.Module, entries: StateEntries, received: Sources) -> Sources:
    """The entries left to load, with the tensors that they hold now. A tie is loaded once."""
    sources = {}
    for tied in find_entries(model).ties():
        before = next((b for s in tied if (b := entries.by_name[s.name]) in received), None)
        if before and before.is_foreign:
            tensor = getattr(before.module, before.attribute)
            sources[dataclasses.replace(before, tensor=tensor)] = received[before]
    return sources


def _unwritten(recorder: CopyRecorder, sources: Sources, allowed: Collection[str]) -> list[str]:
    unused = {fed.name for fed in recorder.history if not fed.used}
    problems = []
    for entry, names in sources.items():
        tensor = getattr(entry.module, entry.attribute)  # A loader may have replaced it.
        if tensor is None or (written := recorder.writes.bytes_in(tensor)) == tensor.nbytes:
            continue
        if not written:
            problems.append(f"the weight loader of {quote(entry.name)} wrote nothing")
        elif dropped := [name for name in names.values() if name in unused]:
            problems += [
                f"the weight loader of {quote(entry.name)} left out {quote(name)}"
                for name in dropped
                if not matches(name, allowed)
            ]
        elif not absent_names(entry, names):
            count = (tensor.nbytes - written) // tensor.element_size()
            problems.append(
                f"the weight loader of {quote(entry.name)} left {count:,} of its "
                f"{tensor.numel():,} elements unwritten"
            )
    return problems


def _oversized(size: int, recorder: CopyRecorder, sources: Sources) -> list[str]:
    modules = {entry.name: entry.module for entry in sources}
    ranks = dist.get_world_size() if dist.is_initialized() else None
    if size > 1:
        ranks = size

    def shares(name: str, place: Extent) -> int | None:
        if name not in modules:
            return None
        declared = getattr(modules[name], "tp_size", None)
        return declared if isinstance(declared, int) else ranks

    return cropped(recorder.history, shares)
