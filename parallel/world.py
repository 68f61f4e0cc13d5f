"""Starting torch.distributed for a caller who has not, and leaving it when the process ends.

A gloo worker thread drops a collective's tensors after the caller has gone on, and needs the GIL
for that. If Python is shutting down by then, the process aborts. `destroy_process_group` does not
prevent it: the workers end only when the last reference to their group goes.
"""

import atexit
import os
import socket
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.rendezvous import rendezvous

from shardload.loader.core.errors import UsageError
from shardload.loader.core.host import may_restart, ranks_on_this_machine, world_size
from shardload.loader.ranks.connections import (
    dropped_after_silence,
    interface_with,
    own_address_towards,
)
from shardload.loader.ranks.groups import of_this_attempt
from shardload.loader.ranks.heartbeat import is_disconnected, silence_seconds

COLLECTIVE_TIMEOUT = timedelta(minutes=10)
"""How long a rank waits for the others in a collective. Loads use none."""
STORE_TIMEOUT = timedelta(minutes=30)
"""How long it waits for them to arrive and to load, which may include a download."""

_HEARTBEAT_LEAD_SECONDS = 10  # A heartbeat can say more about a lost host, so it goes first.
_GLOO_WORKER = "pt_gloo_runloop"
_LOOK_SECONDS = 0.01  # Longer than the 5 ms after which a thread that waits for the GIL wakes.
_MAX_LOOKS = 200


def start_world(device: torch.device, let_go: Callable[[dist.ProcessGroup], None]) -> None:
    """Meet the other ranks. At exit, `let_go` must drop the caller's references to the world."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # NCCL connects at its first collective, which keeps its set-up out of the load.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    may_span_hosts = ranks_on_this_machine() < world_size()
    patience = silence_seconds() + _HEARTBEAT_LEAD_SECONDS
    watched = dropped_after_silence if may_span_hosts else nullcontext
    try:
        with watched(patience):
            store, rank, size = next(rendezvous("env://", timeout=STORE_TIMEOUT))
        if may_restart():  # gloo would find the addresses of the last attempt's ranks.
            store = of_this_attempt(store, rank, size)
        if may_span_hosts:
            _choose_interface(store, rank, size)
        with watched(patience):
            dist.init_process_group(
                backend, timeout=STORE_TIMEOUT, store=store, rank=rank, world_size=size
            )
    except ValueError as error:  # Some schedulers set WORLD_SIZE, and not the rest.
        raise UsageError(
            f"WORLD_SIZE is set, but the ranks cannot meet: {error}; "
            "start them with torchrun, or unset it"
        ) from None
    world = dist.distributed_c10d._get_default_group()
    world.set_timeout(COLLECTIVE_TIMEOUT)  # The store keeps its own.
    atexit.register(_leave_world, weakref.ref(world), device, let_go)


def _choose_interface(store: Store, rank: int, size: int) -> None:
    """gloo listens at the address of the host's name, which on Debian is a loopback address."""
    own = own_address_towards(os.environ["MASTER_ADDR"])
    keys = [f"shardload/address/{each}" for each in range(size)]
    store.set(keys[rank], own or "")
    if os.environ.get("GLOO_SOCKET_IFNAME") or own_address_towards(socket.gethostname()):
        return
    # On its own host, MASTER_ADDR may be that very name. The others know an address that works.
    if own is None and (other := next(filter(None, store.multi_get(keys)), None)):
        own = own_address_towards(other.decode())
    if own and (interface := interface_with(own)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def lost_ranks() -> list[int]:
    """The ranks of the world whose processes are known to have ended."""
    if not dist.is_initialized():
        return []
    others = (rank for rank in range(dist.get_world_size()) if rank != dist.get_rank())
    return [rank for rank in others if is_disconnected(dist.group.WORLD, rank)]


def abort_world() -> None:
    """Leave at once. On NCCL, `destroy_process_group` may wait for the others to call it too."""
    dist.distributed_c10d._abort_process_group()


def _leave_world(
    started: Callable[[], dist.ProcessGroup | None],
    device: torch.device,
    let_go: Callable[[dist.ProcessGroup], None],
) -> None:
    """Never waits for another rank to leave: an exit hook cannot tell sys.exit(1) from success."""
    if (world := started()) is None:
        return
    if world is dist.group.WORLD:  # Else the script has destroyed it.
        crashed = hasattr(sys, "last_value")  # Set by an uncaught exception.
        if device.type == "cuda" and not crashed:
            with suppress(RuntimeError):  # A GPU that has failed will finish nothing more.
                torch.cuda.synchronize(device)  # The others need the collectives queued here.
        abort_world()
    let_go(world)


@atexit.register  # On import, so that it runs after `_leave_world`.
def _wait_for_idle_gloo_workers() -> None:
    """For the groups that others still hold: a script, a traceback, or torch itself.

    Some of torch's modules keep the world as a default argument, and transformers imports them.
    """
    for _ in range(_MAX_LOOKS):
        if not (before := _gloo_workers()):
            return
        time.sleep(_LOOK_SECONDS)
        # A thread that slept through all that time, while the GIL was free, does not want it.
        if _gloo_workers() == before and all(
            state == psutil.STATUS_SLEEPING for state, _ in before
        ):
            return


def _gloo_workers() -> list[tuple[str, int]]:
    """The state of each, and how often it has gone to sleep."""
    workers: list[tuple[str, int]] = []
    for thread in psutil.Process().threads():
        with suppress(psutil.Error):  # It has ended meanwhile.
            if (task := psutil.Process(thread.id)).name() == _GLOO_WORKER:
                workers.append((task.status(), task.num_ctx_switches().voluntary))
    return workers
