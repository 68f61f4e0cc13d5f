"""The ranks that share a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.device_mesh import DeviceMesh

from shardload.loader.core.devices import Device, choose_device
from shardload.loader.core.errors import UsageError
from shardload.loader.core.host import world_size
from shardload.loader.ranks.agreement import SharedFailure, digest
from shardload.loader.ranks.checks import require_own_gpus
from shardload.loader.ranks.groups import process_group_of
from shardload.parallel.splits import share
from shardload.parallel.world import start_world

# By id, since a set would keep only one of several equal groups.
_HOLDERS: WeakValueDictionary[int, ParallelGroup] = WeakValueDictionary()


@dataclass(frozen=True)
class ParallelGroup:
    """One rank of `size`. Without a process group it can plan and load, but not communicate."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise UsageError(f"there is no rank {self.rank} in a group of {self.size}")
        if self.process_group is not None:
            _HOLDERS[id(self)] = self

    def __deepcopy__(self, memo: object) -> ParallelGroup:
        return self  # Copies of a model talk to the same ranks.

    @classmethod
    def of(cls, group: AnyGroup | None, device: Device = "auto") -> ParallelGroup:
        """What the keyword `group` stands for. None is `from_env`."""
        if group is None:
            return cls.from_env(device)
        return group if isinstance(group, ParallelGroup) else cls.from_process_group(group)

    @classmethod
    def from_process_group(
        cls, process_group: dist.ProcessGroup | DeviceMesh | None = None
    ) -> ParallelGroup:
        """Wrap one of the caller's process groups, by default the world."""
        if process_group is None:
            process_group = dist.distributed_c10d._get_default_group()
        chosen = process_group_of(process_group)
        return cls(chosen.rank(), chosen.size(), chosen)

    @classmethod
    def from_env(cls, device: Device = "auto") -> ParallelGroup:
        """torchrun's ranks, else one rank. Starts torch.distributed if the caller has not."""
        if not dist.is_initialized():
            if world_size() == 1:
                return cls()
            place = choose_device(device)
            start_world(place, _let_go)
            if place.type == "cuda":
                require_own_gpus(cls.from_process_group(), place)
        return cls.from_process_group()

    @property
    def store(self) -> Store | None:
        return self.process_group.get_group_store() if self.process_group else None

    def share(self, total: int) -> range:
        """This rank's part of `total` items."""
        return share(total, self.size, self.rank)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks. It may overwrite `tensor`."""
        if self.size > 1:
            tensor = tensor.contiguous()
            dist.all_reduce(tensor, group=self._connected())
            return _without_backward(tensor, tensor)
        return tensor

    def all_gather(self, tensor: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
        """The ranks' tensors, joined along their last dimension, whose sizes are `widths`."""
        if self.size == 1:
            return tensor
        padded = torch.nn.functional.pad(tensor, (0, max(widths) - tensor.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=self._connected())
        parts = [part[..., :width] for part, width in zip(parts, widths, strict=True)]
        return _without_backward(torch.cat(parts, dim=-1), tensor)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite `tensor` with rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, group=self._connected(), group_src=0)
        return tensor

    def require_same(self, terms: Mapping[str, object], device: Device | None = None) -> None:
        """Refuse on all ranks unless each has the same values. `device` is the model's.

        It uses a collective: a reload may be in an agreement on another thread.
        """
        if self.size == 1:
            return
        if "cpu:" in str(dist.get_backend_config(self._connected())):
            device = "cpu"
        device = device or choose_device()
        ours = torch.tensor([[int(digest(v)[:15], 16)] for v in terms.values()], device=device)
        gathered = self.all_gather(ours, [1] * self.size).tolist()
        problems = [
            f"{name} on ranks {others} is not that of rank 0"
            for name, seen in zip(terms, gathered, strict=True)
            if (others := [rank for rank, each in enumerate(seen) if each != seen[0]])
        ]
        if problems:
            raise SharedFailure("the ranks disagree; all must make the same call:", problems)

    def _connected(self) -> dist.ProcessGroup:
        if self.process_group is None:
            raise UsageError(
                f"rank {self.rank} of {self.size} has no process group, so it can load but not "
                "run; start the ranks with torchrun, or use ParallelGroup.from_process_group"
            )
        return self.process_group


AnyGroup = ParallelGroup | dist.ProcessGroup | DeviceMesh


def _without_backward(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Autograd does not see a collective, and would give one rank's share of each gradient."""
    if source.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        result = result + source.flatten()[:0].sum()  # Adds zero, to join the graph.
        result.register_hook(_refuse_gradient)
    return result


def _refuse_gradient(gradient: torch.Tensor) -> None:
    raise UsageError("a model that is split over ranks has no backward pass; load it on one rank")


def _let_go(process_group: dist.ProcessGroup) -> None:
    """A model in a global would keep the group's threads alive into Python's shutdown."""
    for group in list(_HOLDERS.values()):
        if group.process_group is process_group:
            object.__setattr__(group, "process_group", None)
