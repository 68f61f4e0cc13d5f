"""Ranks agree on everything that shapes the result, and learn within seconds that one is gone.

Whatever ranks do together, they do in an `Agreement`. They give `require_same` each input that
could make their parts disagree, and a `Heartbeat` watches for a rank that can no longer report.

All this goes through the c10d store, without collectives. A closing collective would hold one
rank's failure back until the others had loaded everything, and making a group of our own can
deadlock inside a caller's subgroup.
"""

import dataclasses
import functools
import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from importlib import metadata
from types import TracebackType
from typing import Any, Protocol, Self, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store  # Where their annotations are.
from torch.distributed.device_mesh import DeviceMesh

from shardload.loader.core.errors import CheckpointError, quote, redacted
from shardload.loader.core.host import may_restart
from shardload.loader.core.waiting import current_poll, polling, wait_until
from shardload.loader.ranks.connections import answered_within
from shardload.loader.ranks.groups import StoreRanks, of_this_attempt, process_group_of
from shardload.loader.ranks.heartbeat import Heartbeat, silence_seconds, store_lost

_LIBRARIES = ("torch", "transformers", "diffusers")


def plain(value: object) -> Any:
    """As JSON that is equal in all processes for equal values."""
    if isinstance(value, str | int | None):
        return value
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(plain, value), key=str)
    if isinstance(value, Sequence):
        return list(map(plain, value))
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    text = str(value)
    # An address differs among processes.
    return getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in text else text


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()


def differences(by_rank: Sequence[Mapping[str, Any]], within: str = "") -> list[str]:
    """A line for each name whose value is not the same on all ranks."""
    lines = []
    for name in dict.fromkeys(name for terms in by_rank for name in terms):
        values = [terms.get(name) for terms in by_rank]
        if not (others := [rank for rank, value in enumerate(values) if value != values[0]]):
            continue
        if tables := [value for value in values if isinstance(value, dict)]:
            if len(tables) == len(values):
                lines += differences(tables, f"{within}{name}: ")
                continue
            values = ["present" if isinstance(value, dict) else value for value in values]
        other = values[others[0]]
        alike = [rank for rank in others if values[rank] == other]
        lines.append(
            f"{within}{name} is {_shown(values[0])} on rank 0, but {_shown(other)} on ranks {alike}"
        )
    return lines


def _shown(value: object) -> str:
    return "absent" if value is None else quote(value)


@functools.cache
def versions() -> tuple[str | None, dict[str, str]]:
    """Ours, and those of the installed libraries that compute a model."""
    found = {}
    for name in ("shardload", *_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).partition("+")[0]
    return found.pop("shardload", None), found


_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 5.0
_MESSAGE_BYTES = 4 << 20  # A TCPStore drops the connection of whoever sends it more than 8 MiB.

_CONNECTIONS: WeakKeyDictionary[dist.ProcessGroup, tuple[Store, Store]] = WeakKeyDictionary()


class Ranks(Protocol):
    """What the loader needs of a `ParallelGroup`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def store(self) -> Store | None:
        """None where no other process takes part."""


Group = Ranks | dist.ProcessGroup | DeviceMesh
"""What a caller may give as `group`."""


def as_ranks(group: Group) -> Ranks:
    if hasattr(group, "store"):
        return cast(Ranks, group)
    own = process_group_of(group)
    return StoreRanks(own.rank(), own.size(), own.get_group_store(), own)


class SharedFailure(CheckpointError):
    """An error that is not this rank's own: another's, or the verdict of all."""


class Agreement:
    """A `with` block that all ranks enter. If it fails on one, it soon fails on all."""

    def __init__(self, ranks: Ranks | None) -> None:
        self.rank, self.size = (ranks.rank, ranks.size) if ranks else (0, 1)
        self._store = ranks.store if ranks and ranks.size > 1 else None
        self._ranks, self._rounds = ranks, 0
        self._written: list[str] = []
        self._watching = ExitStack()
        self._polled = 0.0
        self._callers_poll = current_poll()

    @property
    def connected(self) -> bool:
        return self._store is not None

    def __enter__(self) -> Self:
        if self._store is None:
            return self
        group = getattr(self._ranks, "process_group", None)
        try:
            stores = _CONNECTIONS.get(group) if group else None
            stores = stores or _connect(self._store, self.rank, self.size, group)
            if group:
                _CONNECTIONS[group] = stores
            # Ranks enter their agreements in one order, so their counts name the same one.
            with answered_within(silence_seconds(), stores[1]):
                number = stores[1].add(f"shardload/count/{self.rank}", 1)
                self._store, beside = (PrefixStore(f"shardload/{number}", each) for each in stores)
                on_loss = functools.partial(_fail, beside)
                heartbeat = Heartbeat(beside, self.rank, self.size, on_loss, group=group)
                self._watching.enter_context(heartbeat)
        except dist.DistNetworkError as error:
            raise self._cut_off() from error
        self._watching.enter_context(polling(self.poll))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (store := self._store) is None:
            return
        deadline = answered_within(silence_seconds() + _FAREWELL_SECONDS, store)
        # Without the store there is nobody left to tell.
        with suppress(dist.DistError), deadline as restart_deadline:
            with self._watching:
                if error is not None and not isinstance(error, SharedFailure):
                    ours = isinstance(error, CheckpointError)
                    reason = f"rank {self.rank}: {error if ours else redacted(repr(error))}"
                    _fail(store, reason)
                    if ours:
                        error.args = (reason,)
            self._leave(store, restart_deadline)
        if isinstance(error, dist.DistNetworkError):
            raise self._cut_off() from error

    def _leave(self, store: Store, restart_deadline: Callable[[], None]) -> None:
        """The last rank to leave deletes the keys of all."""
        store.set(f"keys/{self.rank}", json.dumps(self._written))
        if store.add("left", 1) == self.size:
            for rank in range(self.size):
                restart_deadline()
                written = json.loads(store.get(f"keys/{rank}"))
                for key in (*written, *Heartbeat.keys(rank), f"keys/{rank}"):
                    store.delete_key(key)
            store.delete_key("failure")
            store.delete_key("left")
        elif self.rank == 0:  # It may host the store, which ends with its process.
            wait_until(lambda: not store.check(["left"]), _FAREWELL_SECONDS)

    def _cut_off(self) -> SharedFailure:
        assert self._store is not None
        return SharedFailure(store_lost(self._store, self.rank))

    def poll(self) -> None:
        """Raise if another rank has failed, or the caller gives up. Cheap enough for any loop."""
        if self._callers_poll:
            self._callers_poll()
        if self._store is None or time.monotonic() - self._polled < _POLL_SECONDS:
            return
        self._polled = time.monotonic()
        if self._store.check(["failure"]):
            raise SharedFailure(self._store.get("failure").decode(errors="replace"))

    def require_same(self, terms: Mapping[str, object]) -> None:
        """Refuse on all ranks unless each has the same value under each name."""
        if self.connected:
            refuse_differences(self.exchange(plain(terms)))

    def exchange(self, value: Any = None) -> list[Any]:
        """Wait for every rank to get here, and return their JSON values in rank order."""
        if (store := self._store) is None:
            return [json.loads(json.dumps(value))]
        self._rounds += 1
        keys = [f"{self._rounds}/{rank}" for rank in range(self.size)]
        text = json.dumps(value)
        for start in range(0, len(text), _MESSAGE_BYTES):
            self._written.append(f"{keys[self.rank]}/{start}")
            store.set(self._written[-1], text[start : start + _MESSAGE_BYTES])
        self._written.append(keys[self.rank])
        store.set(keys[self.rank], str(len(text)))

        def all_arrived() -> bool:
            # Arrival comes first: a round that all completed must succeed for all.
            if arrived := store.check(keys):
                return arrived
            self.poll()
            if store.check(["left"]) and not store.check(keys) and not store.check(["failure"]):
                raise CheckpointError("another rank has left early; all must make the same calls")
            return False

        timeout = store.timeout  # type: ignore[attr-defined]
        if not wait_until(all_arrived, timeout.total_seconds()):
            late = [rank for rank, key in enumerate(keys) if not store.check([key])]
            raise CheckpointError(f"ranks {late} did not answer within {timeout}")
        return _received(store, keys)


def _fail(store: Store, reason: str) -> None:
    store.compare_set("failure", "", reason)  # The first reason is the cause of the others.


def _received(store: Store, keys: list[str]) -> list[Any]:
    """Two requests for all: one for each key would grow with the square of the ranks."""
    starts = [range(0, int(length), _MESSAGE_BYTES) for length in store.multi_get(keys)]
    names = [f"{key}/{start}" for key, each in zip(keys, starts, strict=True) for start in each]
    parts = iter(store.multi_get(names))
    return [json.loads(b"".join(next(parts) for _ in each)) for each in starts]


def refuse_differences(by_rank: Sequence[Mapping[str, Any]]) -> None:
    if problems := differences(by_rank):
        raise SharedFailure(
            "the ranks disagree; give each the same arguments, files and software:", problems
        )


def _connect(
    store: Store, rank: int, size: int, group: dist.ProcessGroup | None
) -> tuple[Store, Store]:
    """Two connections. A thread that waits in the first must not hold up the heartbeat."""
    if may_restart():
        store = of_this_attempt(store, rank, size, group)
    store.check(["shardload"])  # If the store is gone this raises, while `clone` would wait.
    try:
        return store, store.clone()  # type: ignore[attr-defined]
    except RuntimeError:  # A store of the caller's making.
        return store, store
