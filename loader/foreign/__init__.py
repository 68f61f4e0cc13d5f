"""Loading for `weight_loader`s that we do not own.

They may read a parameter back, write it twice or keep what they get, so nothing is deferred:
they are lent real tensors (lending.py), and watched while they work (watch.py).
"""

import dataclasses
from collections.abc import Collection, Mapping
from contextlib import closing

import torch
import torch.distributed as dist
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.patterns import matches
from shardload.loader.core.values import Joined, LazyTensor
from shardload.loader.foreign.cropping import cropped
from shardload.loader.foreign.extents import Extent
from shardload.loader.foreign.lending import in_file_order
from shardload.loader.foreign.watch import Watch
from shardload.loader.load import PROVENANCES, Load, Provenance, as_model_names_it, value_check
from shardload.loader.planning.names import absent_names, match_names
from shardload.loader.planning.regions import Region, plannable
from shardload.loader.planning.slots import ShardId, Slot, Slots, find_slots

Sources = Mapping[Slot, Mapping[ShardId, str]]


def fill_foreign(
    load: Load, model: nn.Module, slots: Slots, origin: Provenance, device: torch.device
) -> None:
    """The planner checks all names, allocates, and fills what it can; then the loaders run."""
    checkpoint = as_model_names_it(model, origin.prepared)
    received = match_names(model, slots, checkpoint).received
    foreign = {n for slot in received if slot.is_foreign for n in received[slot].values()}
    progress = _Progress(load, sum(checkpoint[name].nbytes for name in foreign))
    planned = dataclasses.replace(load, progress=progress.planned)
    planned.fill(model, _with_stand_ins(slots), origin, device)
    del PROVENANCES[model]  # The weights are not those of `origin` yet.

    sources = _follow_allocation(model, slots, received)
    check = value_check(model, slots, origin)
    reading = dataclasses.replace(load.reading(check), alone=False)  # Loans need the page cache.
    tensors = {slot.name: slot.tensor for slot in sources}
    watch = Watch(tensors, reading, load.agreement.poll, ring=load.ring)
    with load.report.timing("move"), closing(watch):
        _run_loaders(watch, checkpoint, sources, progress)
        watch.finish()
        watch.release_files(model)
    with load.report.timing("check"):
        reading.judge()
        strict = {s: n for s, n in sources.items() if not matches(s.name, origin.allow_missing)}
        problems = _unwritten(watch, strict, origin.allow_missing)
        problems += _oversized(load, watch, strict)
        refuse_if(
            problems,
            f"{checkpoint.source} does not fit the model; if that is intended, as with padding, "
            "name the parameters in allow_missing",
        )
    load.report.backends |= {**watch.backends, "loaders": "the model's own, on mapped tensors"}
    for loan in watch.lender.loans:
        copied = sum(part.nbytes for part in {part for part, _, _ in loan.copies})
        load.report.bytes_read += copied if loan.mapped and copied else loan.value.nbytes
    load.report.notes += slots.unplanned()
    load.agree(check)
    PROVENANCES[model] = origin


@dataclasses.dataclass
class _Progress:
    """One count over both halves of the load. A lent tensor counts whole."""

    load: Load
    foreign_total: int
    planned_total: int = 0
    lent: int = 0

    def planned(self, done: int, total: int) -> None:
        self.planned_total = total
        if self.load.progress:
            self.load.progress(done + self.lent, total + self.foreign_total)

    def add_lent(self, count: int) -> None:
        self.lent += count
        self.load.agreement.poll()
        self.planned(self.planned_total, self.planned_total)


def _with_stand_ins(slots: Slots) -> Slots:
    """For the planner, each foreign loader claims its whole tensor and copies nothing."""

    def stand_in(slot: Slot) -> Slot:
        shapes = iter([tuple(slot.tensor.shape)])

        @plannable
        def claim(param: Region, weight: LazyTensor, shard_id: ShardId = None) -> None:
            param.writes.append((param.start, Joined((), 0, next(shapes, (0,)), param.element)))

        return dataclasses.replace(slot, loader=claim) if slot.is_foreign else slot

    by_name = {name: stand_in(slot) for name, slot in slots.by_name.items()}
    return dataclasses.replace(slots, by_name=by_name)


def _follow_allocation(model: nn.Module, slots: Slots, received: Sources) -> Sources:
    """The slots left to load, with the tensors that they hold now. A tie is loaded once."""
    sources = {}
    for tied in find_slots(model).ties():
        before = next((b for s in tied if (b := slots.by_name[s.name]) in received), None)
        if before and before.is_foreign:
            tensor = getattr(before.module, before.attribute)
            tensor.__class__ = type(before.tensor)  # Loaders call methods of their subclasses.
            sources[dataclasses.replace(before, tensor=tensor)] = received[before]
    return sources


def _run_loaders(
    watch: Watch, checkpoint: Checkpoint, sources: Sources, progress: _Progress
) -> None:
    routes = {name: (slot, shard) for slot in sources for shard, name in sources[slot].items()}
    values = ((name, checkpoint[name]) for name in in_file_order(checkpoint, routes))
    with closing(watch.lender.lend(values)) as tensors:
        for name, tensor in tensors:
            slot, shard_id = routes[name]
            with watch.loading():
                slot.load(slot.tensor, tensor, shard_id)
            progress.add_lent(tensor.nbytes)
    progress.add_lent(progress.foreign_total - progress.lent)  # The twins that were left out.


def _unwritten(watch: Watch, sources: Sources, allowed: Collection[str]) -> list[str]:
    unused = {loan.name for loan in watch.lender.loans if not loan.used}
    problems = []
    for slot, names in sources.items():
        tensor = getattr(slot.module, slot.attribute)  # A loader may have replaced it.
        if tensor is None or (written := watch.written_bytes(tensor)) == tensor.nbytes:
            continue
        if not written:
            problems.append(f"the weight loader of {quote(slot.name)} wrote nothing")
        elif dropped := [name for name in names.values() if name in unused]:
            problems += [
                f"the weight loader of {quote(slot.name)} left out {quote(name)}"
                for name in dropped
                if not matches(name, allowed)
            ]
        elif not absent_names(slot, names):
            count = (tensor.nbytes - written) // tensor.element_size()
            problems.append(
                f"the weight loader of {quote(slot.name)} left {count:,} of its "
                f"{tensor.numel():,} elements unwritten"
            )
    return problems


def _oversized(load: Load, watch: Watch, sources: Sources) -> list[str]:
    modules = {slot.name: slot.module for slot in sources}
    ranks = dist.get_world_size() if dist.is_initialized() else None
    if load.agreement.size > 1:
        ranks = load.agreement.size

    def shares(name: str, place: Extent) -> int | None:
        if name not in modules:
            return None
        declared = getattr(modules[name], "tp_size", None)
        return declared if isinstance(declared, int) else ranks

    return cropped(watch.lender.loans, shares)
