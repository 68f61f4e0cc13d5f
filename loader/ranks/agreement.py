"""How ranks reach one outcome: through the c10d store, without collectives.

A closing collective would hold one rank's failure back until the others had loaded everything,
and making a group of our own can deadlock inside a caller's subgroup.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, Protocol, Self

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store  # Where their annotations are.

from shardload.loader.core.errors import CheckpointError

_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 5.0
_MESSAGE_BYTES = 4 << 20  # A TCPStore drops the connection of whoever sends it more than 8 MiB.


class Ranks(Protocol):
    """What the loader needs of a `ParallelGroup`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def store(self) -> Store | None:
        """None where no other process takes part."""


class SharedFailure(CheckpointError):
    """An error that is not this rank's own: another's, or the verdict of all."""


class Agreement:
    """A `with` block that all ranks enter. If it fails on one, it soon fails on all."""

    def __init__(self, ranks: Ranks | None) -> None:
        self.rank, self.size = (ranks.rank, ranks.size) if ranks else (0, 1)
        self._store = ranks.store if ranks and ranks.size > 1 else None
        self._rounds = 0
        self._polled = 0.0

    @property
    def connected(self) -> bool:
        return self._store is not None

    def __enter__(self) -> Self:
        if self._store is not None:
            # Ranks enter their agreements in one order, so their counts name the same one.
            number = self._store.add(f"shardload/count/{self.rank}", 1)
            self._store = PrefixStore(f"shardload/{number}", self._store)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (store := self._store) is None:
            return
        with suppress(dist.DistError):  # Without the store there is nobody left to tell.
            if error is not None and not isinstance(error, SharedFailure):
                ours = isinstance(error, CheckpointError)
                reason = f"rank {self.rank}: {error if ours else repr(error)}"
                store.compare_set("failure", "", reason)
                if ours:
                    error.args = (reason,)
            store.add("left", 1)
            if self.rank == 0:  # It may host the store, which ends with its process.
                _wait(lambda: store.add("left", 0) == self.size, _FAREWELL_SECONDS)
        if isinstance(error, dist.DistNetworkError):
            raise SharedFailure(
                f"rank {self.rank} lost its connection to the other ranks; "
                "the log of rank 0, or of its launcher, has the cause"
            ) from error

    def poll(self) -> None:
        """Raise if another rank has failed. Cheap enough to call in any loop."""
        if self._store is None or time.monotonic() - self._polled < _POLL_SECONDS:
            return
        self._polled = time.monotonic()
        if self._store.check(["failure"]):
            raise SharedFailure(self._store.get("failure").decode(errors="replace"))

    def exchange(self, value: Any = None) -> list[Any]:
        """Wait for every rank to get here, and return their JSON values in rank order."""
        if (store := self._store) is None:
            return [json.loads(json.dumps(value))]
        self._rounds += 1
        keys = [f"{self._rounds}/{rank}" for rank in range(self.size)]
        text = json.dumps(value)
        for start in range(0, len(text), _MESSAGE_BYTES):
            store.set(f"{keys[self.rank]}/{start}", text[start : start + _MESSAGE_BYTES])
        store.set(keys[self.rank], str(len(text)))

        def all_arrived() -> bool:
            # Arrival comes first: a round that all completed must succeed for all.
            if arrived := store.check(keys):
                return arrived
            self.poll()
            return False

        timeout = store.timeout  # type: ignore[attr-defined]
        if not _wait(all_arrived, timeout.total_seconds()):
            late = [rank for rank, key in enumerate(keys) if not store.check([key])]
            raise CheckpointError(f"ranks {late} did not answer within {timeout}")
        return [_received(store, key) for key in keys]


def _received(store: Store, key: str) -> Any:
    starts = range(0, int(store.get(key)), _MESSAGE_BYTES)
    return json.loads(b"".join(store.get(f"{key}/{start}") for start in starts))


def _wait(done: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(0.0005 + waited / 20, _POLL_SECONDS))
    return True
