"""Where the copies of a plan go, and the memory for that."""

import itertools
import mmap
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.devices import FittingSize, require_free_memory
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.values import LazyTensor
from shardload.loader.plan.dtensors import with_local
from shardload.loader.plan.planner import Target
from shardload.loader.ranks.agreement import Agreement
from shardload.loader.ranks.checks import require_host_memory
from shardload.loader.storage.job import Advance
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.moving import mark_written

_ALIGNMENT = 64  # What torch's allocator gives, and its vectorised kernels prefer.
_SMALL_BYTES = 16 << 10


def allocate_like(templates: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Uninitialised contiguous tensors with the shapes and dtypes of `templates`.

    First touch of the memory is most of a warm load on a CPU, and several times cheaper on huge
    pages. Separate allocations would each begin and end in small pages, so the tensors share one
    mapping. Each still has a storage of its own, and gives its pages back when it is dropped.
    """
    sizes = [t.nbytes if device.type == "cpu" and t.nbytes > _SMALL_BYTES else 0 for t in templates]
    *offsets, total = 0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)
    arena = _map_arena(total) if total else None
    return [
        _carve(arena, offset, template) if arena is not None and size else _empty(template, device)
        for template, offset, size in zip(templates, offsets, sizes, strict=True)
    ]


def _empty(template: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(template.shape, dtype=template.dtype, device=device)
    except torch.OutOfMemoryError:
        raise CheckpointError(
            f"the weights do not fit in the memory of {device}; use more ranks or a narrower dtype"
        ) from None


def _map_arena(size: int) -> mmap.mmap:
    try:
        arena = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise CheckpointError(
            f"{size / 1e9:,.1f} GB of weights do not fit in this machine's memory; "
            "use a narrower dtype, or spread the ranks over more machines"
        ) from None
    with suppress(OSError):  # A kernel without huge pages costs only speed.
        arena.madvise(mmap.MADV_HUGEPAGE)
    return arena


def _carve(arena: mmap.mmap, offset: int, template: torch.Tensor) -> torch.Tensor:
    end = offset + template.nbytes
    memory = memoryview(arena)[offset:end]
    first, last = offset + -offset % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if first < last:
        release = weakref.finalize(memory, arena.madvise, mmap.MADV_DONTNEED, first, last - first)
        release.atexit = False  # Other exit handlers may still read the weights.
    return torch.frombuffer(memory, dtype=template.dtype).view(template.shape).detach()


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

    def check(self, reading: ReadContext, advance: Advance) -> None:
        """After the move, refuse values that the engine could not check on their way."""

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
        require_free_memory(device, sum(like.nbytes for like in templates), fitting)
        by_device[device] = iter(allocate_like(templates, device))
    return [next(by_device[need.device]) for need in needs]
