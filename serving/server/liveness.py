"""Noticing a rank that has died or frozen, even while this one waits for it in a collective."""

import os
import threading
from collections.abc import Callable

import torch.distributed as dist

from shardload.parallel.group import ParallelGroup

BEAT_SECONDS = 0.5
# Silence is counted in beats, not by the clock: a machine that was suspended has lost nobody.
LATE_BEATS = 6
LOST_BEATS = 30


class Liveness:
    """A thread on each rank counts up in the c10d store, and watches the others' counts."""

    def __init__(self, group: ParallelGroup, on_loss: Callable[[str], None]) -> None:
        self._group, self._on_loss = group, on_loss
        self._silence = [0] * group.size
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="liveness", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def silent_ranks(self, beats: int = LATE_BEATS) -> list[int]:
        return [rank for rank, silence in enumerate(self._silence) if silence >= beats]

    def _watch(self) -> None:
        store, counts, parent = self._group.store, [0] * self._group.size, os.getppid()
        while not self._done.wait(BEAT_SECONDS):
            # Only one machine's torchrun holds the store, and a lone rank has no use for it.
            if dist.is_torchelastic_launched() and os.getppid() != parent:
                self._on_loss("torchrun has gone")
            if store is None:
                continue
            try:
                for rank, before in enumerate(counts):
                    counts[rank] = store.add(f"shardload/beat/{rank}", rank == self._group.rank)
                    self._silence[rank] = self._silence[rank] + 1 if counts[rank] == before else 0
            except dist.DistError:
                self._on_loss("torchrun's store has gone")
            if lost := self.silent_ranks(LOST_BEATS):
                self._on_loss(f"ranks {lost} have stopped answering")
