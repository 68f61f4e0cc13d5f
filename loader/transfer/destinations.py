"""Where the copies of a plan go, and the memory for that."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast, get_args

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.report import LoadReport, Note
from shardload.loader.core.values import LazyTensor
from shardload.loader.engine.job import Advance
from shardload.loader.engine.reading import Reading
from shardload.loader.planning.dtensors import with_local
from shardload.loader.planning.fillable import Packed
from shardload.loader.planning.plan import Plan, Target
from shardload.loader.quantized import is_quantized
from shardload.loader.ranks.agreement import Agreement
from shardload.loader.ranks.memory_check import host_shortage, require_host_memory
from shardload.loader.system.devices import FittingSize, free_bytes, require_room
from shardload.loader.transfer.memory import allocate_like
from shardload.loader.transfer.moving import mark_written

Quantized = Literal["auto", "packed", "dequantize"]

SHARE_FOR_WEIGHTS = 0.8
"""Of the free memory, for "auto". The rest is room to run: activations and the KV cache."""


class Allocation(NamedTuple):
    like: torch.Tensor
    """It has the shape and the dtype."""
    device: torch.device


class Destination:
    """Takes some targets of a plan. All that can fail comes before `commit`."""

    overwrites = False
    """Whether the model may change before the commit."""
    needs: Sequence[Allocation] = ()
    devices: Collection[torch.device] = ()
    """Where the weights will be."""
    bytes_held = 0
    bytes_borrowed = 0
    """Of sources that `check` reads where they lie, and `commit` copies."""

    def reserve(self, memory: Iterator[torch.Tensor]) -> list[Copy[LazyTensor]]:
        """Take a tensor for each of `needs`. Returns the copies that are to run now."""
        raise NotImplementedError

    def check(self, reading: Reading, advance: Advance) -> None:
        """After the move, refuse values that the engine could not judge on their way."""

    def commit(self) -> None:
        """Give the model the weights. It allocates nothing."""
        raise NotImplementedError

    def discard(self) -> None:
        """Give back what must not wait for the garbage collector."""


class Parameters(Destination):
    """The model's own tensors, or new ones for those that have no memory of their own."""

    overwrites = True

    def __init__(self, targets: Sequence[Target], device: torch.device) -> None:
        self._targets = targets
        self._fresh: dict[Target, torch.Tensor] = {}
        places = {t: device if t.tensor.is_meta else t.tensor.device for t in targets}
        self.needs = [Allocation(t.tensor, places[t]) for t in targets if t.needs_memory]
        self.bytes_held = sum(target.tensor.nbytes for target in targets)

    def reserve(self, memory: Iterator[torch.Tensor]) -> list[Copy[LazyTensor]]:
        self._fresh = {target: next(memory) for target in self._targets if target.needs_memory}
        tensors = {target: self._fresh.get(target, target.tensor) for target in self._targets}
        self.devices = {tensor.device for tensor in tensors.values()}
        mark_written(tensors.values())
        return [
            Copy(copy.name, copy.source, tensor, copy.start)
            for target, tensor in tensors.items()
            for copy in target.copies
        ]

    def commit(self) -> None:
        """A new tensor goes to all its places, with the old one's class and attributes."""
        for target, tensor in self._fresh.items():
            old = target.tensor
            if (dtensor := target.entries[0].dtensor) is not None:
                tensor = with_local(dtensor, tensor)
            elif type(old) is not torch.Tensor:
                tensor = torch.Tensor._make_subclass(type(old), tensor, old.requires_grad)
            vars(tensor).update(vars(old))
            for entry in target.entries:
                entry.install(tensor)


def allocate(
    needs: Sequence[Allocation], agreement: Agreement, fitting: FittingSize | None, is_staged: bool
) -> list[torch.Tensor]:
    """Or refuse, and name a load that would fit. All ranks make this call."""
    on_host = [like for like, device in needs if device.type == "cpu"]
    own = sum(like.nbytes for like in on_host)

    def cure(needed: int, available: int) -> str:
        if is_staged:
            return "free some, or load the model anew"
        ways = []
        narrow = sum(
            t.numel() * min(t.itemsize, 2) if t.is_floating_point() else t.nbytes for t in on_host
        )
        if own and (narrowed := needed * narrow // own) <= available:
            ways.append(f"use the dtype bfloat16, which needs about {narrowed / 1e6:,.0f} MB")
        if own and fitting and (size := fitting(available)):
            ways.append(f"spread it over {size} such machines, with one rank on each")
        return ", or ".join([*ways, "free some memory"])

    require_host_memory(own, agreement, "staging the reload" if is_staged else "the model", cure)
    by_device = {}
    for device in dict.fromkeys(need.device for need in needs):
        templates = [need.like for need in needs if need.device == device]
        require_room(device, sum(like.nbytes for like in templates), fitting)
        by_device[device] = iter(allocate_like(templates, device))
    return [next(by_device[need.device]) for need in needs]


def quantized_mode(given: object) -> Quantized:
    mode = str(given).strip().lower()
    if mode not in get_args(Quantized):
        raise UsageError(f"quantized is {quote(given)}; use auto, packed or dequantize")
    return cast(Quantized, mode)


def with_room_to_run(nbytes: int) -> int:
    """The free memory from which "auto" dequantizes weights of this size."""
    return int(nbytes / SHARE_FOR_WEIGHTS)


def keeps_packed(
    plan: Plan,
    mode: Quantized | None,
    device: torch.device,
    agreement: Agreement,
    report: LoadReport,
) -> tuple[Plan, bool]:
    """All ranks make this call, and choose alike. The report gets the choice and its reason."""
    if mode is None or not any(map(is_quantized, plan.checkpoint.tensors.values())):
        return plan, False
    packs, reason = mode == "packed", "as asked"
    if mode == "auto":
        shortage = _shortage(with_room_to_run(plan.bytes_held), device, agreement)
        packs = shortage is not None
        reason = f"since {shortage or 'that fits in memory with room to run'}"
    report.backends["quantized weights"] = f"{'packed' if packs else 'dequantized'}, {reason}"
    return replace(plan, notes=list(map(_at_each_use, plan.notes))) if packs else plan, packs


def packed_apart(
    targets: Sequence[Target],
    packs: bool,
    device: torch.device | None,
    allow_values: Collection[str],
    keep_equal: bool = False,
) -> tuple[list[Target], list[Destination]]:
    """The ordinary targets, and a destination for any that are packed or, with `packs`, can be."""
    packed = {
        t: None for t in targets if isinstance(t.tensor, Packed) or (packs and t.can_be_packed)
    }
    if not packed:
        return list(targets), []
    from shardload.loader.transfer.packing import Packing

    others = [target for target in targets if target not in packed]
    return others, [Packing(packed, device, allow_values, keep_equal)]


def _at_each_use(note: Note) -> Note:
    if note.kind == "cast" and note.reason.startswith("dequantized"):
        return note._replace(reason=f"{note.reason} at each use")
    return note


def _shortage(needed: int, device: torch.device, agreement: Agreement) -> str | None:
    job = "running them dequantized"
    if device.type == "cpu":
        shortage = host_shortage(needed, agreement, job)
        return shortage.text if shortage else None
    for rank, (needed_there, free) in enumerate(agreement.exchange([needed, free_bytes(device)])):
        if free is not None and needed_there > free:
            return (
                f"{job} needs {needed_there / 1e6:,.0f} MB on the GPU of rank {rank}, and "
                f"{free / 1e6:,.0f} MB are free"
            )
    return None
