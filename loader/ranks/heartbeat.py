"""Telling a rank that is gone from one that is slow or late.

Two signs are used. The kernel closes gloo's connections to a process that ends, even to one that
has not come to the load yet. And a thread of each rank in a load or a server counts up in the
store, whatever the rank itself is doing, which stops when its machine or its network fails. That
thread needs the GIL, so the ranks next to it on its machine count for it too, while it is running.
If the machine that fails holds the store, no count can be read, so each beat has a deadline.
"""

import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store  # Where its annotations are.

from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.host import is_running_here, own_process
from shardload.loader.ranks.connections import address_of, answered_within

SILENCE_VARIABLE = "SHARDLOAD_SILENCE_SECONDS"
BEAT_SECONDS = 0.5

_SILENCE_SECONDS = "20"
_BEATS_WITHOUT_CONNECTION = 4
_LATE_BEATS = 6
_LEFT = -(2**62)
_PROBE_TAG = 0x5AD10AD
_JOIN_SECONDS = 5.0


def is_disconnected(group: dist.ProcessGroup | None, rank: int) -> bool:
    """Whether gloo has lost its connection to `rank`. False for a group without gloo."""
    if group is None or "gloo" not in str(dist.get_backend_config(group)):
        return False
    if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":  # The probe would wait to connect.
        return False
    if os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL":
        return False  # That mode compares how many operations the ranks have started.
    try:
        # Nobody sends with this tag, and nobody waits for it. On a closed connection it raises.
        group.recv([torch.empty(1, device="cpu")], rank, _PROBE_TAG)
    except RuntimeError:
        return True
    return False


class Heartbeat:
    """Beats within a `with` block, and calls `on_loss` with a message on what is gone.

    It watches the next ranks, up to one that beats and so watches those after it. With
    `watches_all`, it watches every rank. A lone rank has no store, and watches only its torchrun.
    """

    def __init__(
        self,
        store: Store | None,
        rank: int,
        size: int,
        on_loss: Callable[[str], object],
        *,
        group: dist.ProcessGroup | None = None,
        watches_all: bool = False,
    ) -> None:
        self._store, self._rank, self._size, self._group = store, rank, size, group
        self._on_loss, self._patience, self._watches_all = on_loss, silence_seconds(), watches_all
        self._counts, self._silences = [0] * size, [0] * size
        self._processes: dict[int, str] = {}
        self._hosts: dict[int, str] = {}
        self._answered = time.monotonic()
        self._parent = os.getppid()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)

    @staticmethod
    def keys(rank: int) -> tuple[str, str, str]:
        """Of its count, and of the names of its process and its host."""
        return f"heartbeat/{rank}", f"process/{rank}", f"host/{rank}"

    def __enter__(self) -> None:
        if self._store is not None:
            count, name, host = self.keys(self._rank)
            self._store.set(host, os.fsencode(socket.gethostname()).decode(errors="replace"))
            self._store.set(name, own_process())
            self._store.add(count, 1)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join(_JOIN_SECONDS)
        self._group = None  # A traceback that holds this must not keep gloo's threads alive.
        if self._store is not None:
            with suppress(dist.DistError):
                self._store.add(self.keys(self._rank)[0], _LEFT)

    def late_ranks(self) -> list[int]:
        return [rank for rank, silence in enumerate(self._silences) if silence >= _LATE_BEATS]

    def first_loss(self) -> str | None:
        """What fell silent a while ago, if anything. A rank that ends now has ended over that."""
        if late := self.late_ranks():
            return self._silent(max(late, key=self._silences.__getitem__))
        if self._store and time.monotonic() - self._answered > _LATE_BEATS * BEAT_SECONDS:
            return store_lost(self._store, self._rank)
        return None

    def _run(self) -> None:
        # `on_loss` may need the store too. ValueError is for a group that was destroyed.
        with suppress(dist.DistError, ValueError):
            while not self._stopped.wait(BEAT_SECONDS):
                if message := self._beat():
                    self._on_loss(message)
                    return

    def _beat(self) -> str | None:
        if dist.is_torchelastic_launched() and os.getppid() != self._parent:
            return "torchrun has gone"  # Only one machine's holds the store.
        if (store := self._store) is None:
            return None
        try:
            with answered_within(self._patience, store):
                store.add(self.keys(self._rank)[0], 1)
                self._answered = time.monotonic()
                self._beat_for_adjacent_ranks(store)
                return self._look_ahead(store)
        except dist.DistError:
            return self.first_loss() or store_lost(store, self._rank)

    def _beat_for_adjacent_ranks(self, store: Store) -> None:
        for other in (self._rank - 1, self._rank + 1):
            count, name, _ = self.keys(other)
            if other not in self._processes and store.check([name]):
                self._processes[other] = store.get(name).decode()
            if is_running_here(self._processes.get(other, "")):
                store.add(count, 1)

    def _look_ahead(self, store: Store) -> str | None:
        for step in range(1, self._size):
            other = (self._rank + step) % self._size
            before, count = self._counts[other], store.add(self.keys(other)[0], 0)
            self._counts[other] = count
            if count < 0:
                continue
            if count != before:
                self._silences[other] = 0
                if self._watches_all:
                    continue
                return None
            # Counted in our own beats: a machine that was suspended has lost nobody.
            silence = self._silences[other] = self._silences[other] + 1
            if count and other not in self._hosts:  # Now, as the store may go with that rank.
                self._hosts[other] = store.get(self.keys(other)[2]).decode()
            if silence % _BEATS_WITHOUT_CONNECTION == 0 and is_disconnected(self._group, other):
                return ended(other)
            if count and silence * BEAT_SECONDS >= self._patience:
                return self._silent(other)
        return None

    def _silent(self, rank: int) -> str:
        host = f" {quote(self._hosts[rank])}" if rank in self._hosts else ""
        return (
            f"rank {rank} is gone: it has given no sign of life for "
            f"{self._silences[rank] * BEAT_SECONDS:.0f} s; "
            f"look at its log and its host{host}, or raise {SILENCE_VARIABLE}"
        )


def ended(rank: int) -> str:
    return (
        f"rank {rank} is gone: its process has ended, or its host cannot be reached; its log has "
        "the cause, or else the kernel's, if it ran out of memory"
    )


def store_lost(store: Store, rank: int) -> str:
    host = f" at {quote(address[0])}" if (address := address_of(store)) else ""
    return (
        f"rank {rank} lost its connection to the ranks' store{host}, so rank 0 or its launcher "
        "is gone; look at that host, its log and the network"
    )


def silence_seconds() -> int:
    text = os.environ.get(SILENCE_VARIABLE, "").strip() or _SILENCE_SECONDS
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < 2:
        raise UsageError(f"{SILENCE_VARIABLE} is {quote(text)}; give a whole number from 2 up")
    return int(text)
