"""The part of `load_model` that runs foreign loaders, and checks what they did."""

import dataclasses
from collections.abc import Collection, Mapping

import torch.distributed as dist
from torch import nn

from shardload.loader.context.lifetime import Load
from shardload.loader.context.provenance import Provenance
from shardload.loader.context.value_check import value_check
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.patterns import matches
from shardload.loader.core.values import Joined, LazyTensor
from shardload.loader.foreign.cropping import cropped
from shardload.loader.foreign.driver import Driver
from shardload.loader.foreign.extents import Extent
from shardload.loader.foreign.feed import in_file_order
from shardload.loader.planning.entries import ShardId, StateEntries, StateEntry, find_entries
from shardload.loader.planning.model import with_defaults
from shardload.loader.planning.names import absent_names, match_names
from shardload.loader.planning.regions import Region, plannable

Sources = Mapping[StateEntry, Mapping[ShardId, str]]


class ForeignLoaders:
    """The second half of a load. Make it before the planned half, which `progress` counts too."""

    def __init__(
        self, load: Load, model: nn.Module, entries: StateEntries, origin: Provenance
    ) -> None:
        self._load, self._model, self._entries, self._origin = load, model, entries, origin
        self._checkpoint = checkpoint = with_defaults(model).adapt_checkpoint(origin.prepared)
        self._received = received = match_names(model, entries, checkpoint).received
        names = {n for entry in received if entry.is_foreign for n in received[entry].values()}
        self.progress = _Progress(load, sum(checkpoint[name].nbytes for name in names))

    def run(self) -> None:
        load, model, entries, origin = self._load, self._model, self._entries, self._origin
        sources = _follow_allocation(model, entries, self._received)
        check = value_check(model, entries, origin)
        reading = load.reading(check)
        driver = Driver(model, reading, load.report, load.agreement.poll, ring=load.ring)
        with load.report.timing("move"), driver:
            _run_loaders(driver, self._checkpoint, sources, self.progress)
        self.progress.finish()
        with load.report.timing("check"):
            reading.judge()
            strict = {s: n for s, n in sources.items() if not matches(s.name, origin.allow_missing)}
            problems = _unwritten(driver, strict, origin.allow_missing)
            problems += _oversized(load, driver, strict)
            refuse_if(
                problems,
                f"{self._checkpoint.source} does not fit the model; if that is intended, as with "
                "padding, name the parameters in allow_missing",
            )
        load.report.notes += entries.unplanned()
        load.agree(check)


@dataclasses.dataclass
class _Progress:
    """One count over both halves of the load. A tensor that is fed to a loader counts whole."""

    load: Load
    foreign_total: int
    planned_total: int = 0
    fed: int = 0

    def planned(self, done: int, total: int) -> None:
        self.planned_total = total
        if self.load.progress:
            self.load.progress(done + self.fed, total + self.foreign_total)

    def add_fed(self, count: int) -> None:
        self.fed += count
        self.load.agreement.poll()
        self.planned(self.planned_total, self.planned_total)

    def finish(self) -> None:
        self.add_fed(self.foreign_total - self.fed)  # The tied copies that were left out.


def with_stand_ins(entries: StateEntries) -> StateEntries:
    """For the planner, each foreign loader claims its whole tensor and copies nothing."""

    def stand_in(entry: StateEntry) -> StateEntry:
        shapes = iter([tuple(entry.tensor.shape)])

        @plannable
        def claim(param: Region, weight: LazyTensor, shard_id: ShardId = None) -> None:
            param.writes.append((param.start, Joined((), 0, next(shapes, (0,)), param.element)))

        return dataclasses.replace(entry, loader=claim) if entry.is_foreign else entry

    by_name = {name: stand_in(entry) for name, entry in entries.by_name.items()}
    return dataclasses.replace(entries, by_name=by_name)


def _follow_allocation(model: nn.Module, entries: StateEntries, received: Sources) -> Sources:
    """The entries left to load, with the tensors that they hold now. A tie is loaded once."""
    sources = {}
    for tied in find_entries(model).ties():
        before = next((b for s in tied if (b := entries.by_name[s.name]) in received), None)
        if before and before.is_foreign:
            tensor = getattr(before.module, before.attribute)
            sources[dataclasses.replace(before, tensor=tensor)] = received[before]
    return sources


def _run_loaders(
    driver: Driver, checkpoint: Checkpoint, sources: Sources, progress: _Progress
) -> None:
    routes = {name: (entry, shard) for entry in sources for shard, name in sources[entry].items()}
    for name in in_file_order(checkpoint, routes):
        entry, shard_id = routes[name]
        with driver.watching():
            entry.load(entry.tensor, driver.feed(name, checkpoint[name]), shard_id)
        progress.add_fed(checkpoint[name].nbytes)


def _unwritten(driver: Driver, sources: Sources, allowed: Collection[str]) -> list[str]:
    unused = {fed.name for fed in driver.history if not fed.used}
    problems = []
    for entry, names in sources.items():
        tensor = getattr(entry.module, entry.attribute)  # A loader may have replaced it.
        if tensor is None or (written := driver.writes.bytes_in(tensor)) == tensor.nbytes:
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


def _oversized(load: Load, driver: Driver, sources: Sources) -> list[str]:
    modules = {entry.name: entry.module for entry in sources}
    ranks = dist.get_world_size() if dist.is_initialized() else None
    if load.agreement.size > 1:
        ranks = load.agreement.size

    def shares(name: str, place: Extent) -> int | None:
        if name not in modules:
            return None
        declared = getattr(modules[name], "tp_size", None)
        return declared if isinstance(declared, int) else ranks

    return cropped(driver.history, shares)
