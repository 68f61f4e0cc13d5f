"""The ranks of torch's groups and meshes, in the form that an `Agreement` takes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store  # Where their annotations are.

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class StoreRanks:
    rank: int
    size: int
    store: Store
    process_group: dist.ProcessGroup | None


def ranks_in(mesh: "DeviceMesh") -> StoreRanks:
    return ranks_among(mesh.mesh.flatten().tolist(), mesh.get_group() if mesh.ndim == 1 else None)


def ranks_among(members: Iterable[int], group: dist.ProcessGroup | None = None) -> StoreRanks:
    """Some ranks of the world. They need no `group`: making one would involve all the others."""
    world, members = dist.group.WORLD, sorted(members)
    assert world is not None
    if group := world if len(members) == world.size() else group:
        return StoreRanks(group.rank(), group.size(), group.get_group_store(), group)
    store = PrefixStore(f"ranks {members}", world.get_group_store())
    return StoreRanks(members.index(world.rank()), len(members), store, None)
