"""Telling a rank that is gone from one that is slow or late.

Two signs are used. The kernel closes gloo's connections to a process that ends, even to one that
has not come to the load yet. And a thread of each rank in a load counts up in the store, whatever
the rank itself is doing, which stops when its machine or its network fails. That thread
needs the GIL, so the rank's neighbours on its machine count for it too, as long as it is running.
"""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store  # Where its annotations are.

from shardload.loader.core.errors import UsageError, quote
from shardload.loader.system.processes import is_running_here, own_process

SILENCE_VARIABLE = "SHARDLOAD_SILENCE_SECONDS"
BEAT_SECONDS = 0.5

_SILENCE_SECONDS = "20"
_BEATS_WITHOUT_CONNECTION = 4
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


class Pulse:
    """Beats from `start` to `stop`, and calls `on_loss` with the news of a rank that is gone."""

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        group: dist.ProcessGroup | None,
        on_loss: Callable[[str], object],
    ) -> None:
        self._store, self._rank, self._size, self._group = store, rank, size, group
        self._on_loss, self._patience = on_loss, _silence_seconds()
        self._counts, self._silences = [0] * size, [0] * size
        self._processes: dict[int, str] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pulse", daemon=True)

    @staticmethod
    def key(rank: int) -> str:
        return f"pulse/{rank}"

    @staticmethod
    def keys(rank: int) -> tuple[str, str]:
        """Of its count, and of the name of its process."""
        return Pulse.key(rank), f"process/{rank}"

    def start(self) -> None:
        self._store.set(self.keys(self._rank)[1], own_process())
        self._store.add(self.key(self._rank), 1)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_JOIN_SECONDS)
        self._group = None  # A traceback that holds this must not keep gloo's threads alive.
        self._store.add(self.key(self._rank), _LEFT)

    def _run(self) -> None:
        # The rank itself learns of a lost store. ValueError is for a group that was destroyed.
        with suppress(dist.DistError, ValueError):
            while not self._stopped.wait(BEAT_SECONDS):
                self._store.add(self.key(self._rank), 1)
                self._beat_for_neighbours()
                if news := self._look_ahead():
                    self._on_loss(news)
                    return

    def _beat_for_neighbours(self) -> None:
        for other in (self._rank - 1, self._rank + 1):
            count, name = self.keys(other)
            if other not in self._processes and self._store.check([name]):
                self._processes[other] = self._store.get(name).decode()
            if is_running_here(self._processes.get(other, "")):
                self._store.add(count, 1)

    def _look_ahead(self) -> str | None:
        """Watch the next ranks, up to one that beats and so watches those after it."""
        for step in range(1, self._size):
            other = (self._rank + step) % self._size
            before, count = self._counts[other], self._store.add(self.key(other), 0)
            self._counts[other] = count
            if count < 0:
                continue
            if count != before:
                self._silences[other] = 0
                return None
            # Counted in our own beats: a machine that was suspended has lost nobody.
            silence = self._silences[other] = self._silences[other] + 1
            if silence % _BEATS_WITHOUT_CONNECTION == 0 and is_disconnected(self._group, other):
                return ended(other)
            if count and silence * BEAT_SECONDS >= self._patience:
                return (
                    f"rank {other} is gone: it has given no sign of life for {self._patience} s; "
                    f"look at its log and its machine, or raise {SILENCE_VARIABLE}"
                )
        return None


def ended(rank: int) -> str:
    return (
        f"rank {rank} is gone: its process has ended; its log has the cause, "
        "or else the kernel's, if it ran out of memory"
    )


def _silence_seconds() -> int:
    text = os.environ.get(SILENCE_VARIABLE, "").strip() or _SILENCE_SECONDS
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < 2:
        raise UsageError(f"{SILENCE_VARIABLE} is {quote(text)}; give a whole number from 2 up")
    return int(text)
