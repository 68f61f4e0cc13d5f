"""Which ranks take part in an agreement, and the keys in the store that are theirs alone."""

import time
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch.distributed as dist
from torch._C._distributed_c10d import (  # Where their annotations are.
    PrefixStore,
    ProcessGroup,
    Store,
)
from torch.distributed.device_mesh import DeviceMesh

from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.core.waiting import wait_until
from shardload.loader.ranks.heartbeat import ended, is_disconnected

_PROBE_SECONDS = 2.0


def of_this_attempt(store: Store, rank: int, size: int, group: ProcessGroup | None = None) -> Store:
    """A part of `store` that no earlier process has used. All ranks make this call.

    torchrun keeps its store when it starts the ranks again. TORCHELASTIC_RESTART_COUNT cannot name
    the attempt, since each machine counts only its own failures.
    """
    meeting, word = PrefixStore("shardload/attempt", store), uuid.uuid4().hex

    def wait(done: Callable[[], bool], awaited: Collection[int]) -> None:
        timeout = store.timeout  # type: ignore[attr-defined]
        deadline = time.monotonic() + timeout.total_seconds()
        while not wait_until(done, _PROBE_SECONDS):
            if lost := [other for other in awaited if is_disconnected(group, other)]:
                raise CheckpointError(ended(lost[0]))
            if time.monotonic() > deadline:
                raise CheckpointError(f"ranks {sorted(awaited)} did not arrive within {timeout}")

    if rank:
        meeting.set(f"asks/{rank}", word)
        wait(lambda: meeting.check([f"answer/{word}"]), [0])
        prefix = meeting.get(f"answer/{word}").decode()
        meeting.set(f"{prefix}/{rank}", "")
        return PrefixStore(prefix, store)
    absent = set(range(1, size))

    def answer_all() -> bool:
        # A question may be that of a dead process. Then the living one asks later.
        for other in sorted(absent):
            if meeting.check([f"{word}/{other}"]):
                absent.remove(other)
            elif meeting.check([f"asks/{other}"]):
                meeting.set(f"answer/{meeting.get(f'asks/{other}').decode()}", word)
        return not absent

    wait(answer_all, absent)
    return PrefixStore(word, store)


@dataclass(frozen=True)
class StoreRanks:
    rank: int
    size: int
    store: Store
    process_group: dist.ProcessGroup | None


def process_group_of(group: object) -> ProcessGroup:
    """The caller's process group, or the one behind a mesh of one dimension."""
    is_outside = isinstance(group, DeviceMesh) and group.get_coordinate() is None
    # That number is what `new_group` gives to the ranks that it leaves out.
    if is_outside or (isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER):
        raise UsageError("this rank is not in the given group; only its members may use it")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise UsageError(
                f"the group is a mesh of {group.ndim} dimensions; give the one that splits the "
                'model, as in mesh["tp"]'
            )
        return group.get_group()
    if not isinstance(group, ProcessGroup):
        raise UsageError(
            f"a {type(group).__name__} is no group; give a ProcessGroup, a DeviceMesh of one "
            "dimension, or a ParallelGroup"
        )
    return group


def ranks_in(mesh: DeviceMesh) -> StoreRanks:
    return ranks_among(mesh.mesh.flatten().tolist(), mesh.get_group() if mesh.ndim == 1 else None)


def ranks_among(members: Iterable[int], group: dist.ProcessGroup | None = None) -> StoreRanks:
    """Some ranks of the world. They need no `group`: making one would involve all the others."""
    world, members = dist.group.WORLD, sorted(members)
    assert world is not None
    if group := world if len(members) == world.size() else group:
        return StoreRanks(group.rank(), group.size(), group.get_group_store(), group)
    store = PrefixStore(f"ranks {members}", world.get_group_store())
    return StoreRanks(members.index(world.rank()), len(members), store, None)
