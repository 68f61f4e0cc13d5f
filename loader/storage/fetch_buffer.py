"""The ranks that fetch together: the memory that they share, and their messages for each other.

The memory is a memfd, and the messages go through sockets in the abstract namespace. Neither has a
name in any file system, so the size of /dev/shm does not matter, and the kernel frees both when
the last rank ends, however it ends. Ranks that cannot reach each other's sockets fetch alone.
"""

import mmap
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from shardload.loader.core.host import machine_id
from shardload.loader.storage.fetch_schedule import FetchBudget, host_bytes, own_bytes

_NEWS = struct.Struct("32s?qq")  # Any process may send to such a socket, so a token comes first.
_RETRY_SECONDS = 0.001


class Peers(Protocol):
    """What is needed of an `Agreement`."""

    @property
    def rank(self) -> int: ...

    def exchange(self, value: Any = None) -> list[Any]: ...


@dataclass
class SharedFetchBuffer:
    budget: FetchBudget
    memory: mmap.mmap
    peers: Peers | None = None
    inbox: socket.socket | None = None
    addresses: dict[int, str] = field(default_factory=dict)
    """Of the other ranks that share the memory."""
    token: bytes = b""
    _has_hung_up: bool = False

    @property
    def rank(self) -> int:
        return self.peers.rank if self.peers else 0

    def gather(self, value: Any) -> dict[int, Any]:
        """All peers make this call. Each gets the values of those that share its memory."""
        values = self.peers.exchange(value if self.addresses else None) if self.peers else []
        return {rank: values[rank] for rank in self.addresses} | {self.rank: value}

    def notify(self, is_fetch: bool, number: int, waiting: Callable[[], object]) -> None:
        """Sending also makes what this rank wrote to the memory visible to the others."""
        messages = _NEWS.pack(self.token, is_fetch, self.rank, number)
        for address in self.addresses.values():
            assert self.inbox
            while True:
                try:
                    self.inbox.sendto(messages, socket.MSG_DONTWAIT, address)
                except BlockingIOError:
                    waiting()
                    time.sleep(_RETRY_SECONDS)
                    continue
                except ConnectionError:  # It has finished, or the agreement will say that it died.
                    pass
                break

    def messages(self) -> Iterator[tuple[bool, int, int]]:
        """What the others `notify`, each with its rank, until `hang_up`."""
        assert self.inbox
        while not self._has_hung_up:
            data = self.inbox.recv(_NEWS.size)
            if len(data) == _NEWS.size and data.startswith(self.token):
                yield _NEWS.unpack(data)[1:]

    def hang_up(self) -> None:
        self._has_hung_up = True
        if self.inbox:
            self.inbox.shutdown(socket.SHUT_RD)


@contextmanager
def rendezvous(
    peers: Peers | None, local_world_size: int = 1, streams: int = 1
) -> Iterator[SharedFetchBuffer]:
    """All `peers` make this call. A process may divide its memory among several `streams`."""
    with ExitStack() as cleanup:
        host = _join(peers, cleanup) if peers else _alone(own_bytes(local_world_size) // streams)
        try:
            yield host
        finally:
            with suppress(BufferError):  # Then it goes with its last view.
                host.memory.close()


def _alone(nbytes: int, peers: Peers | None = None) -> SharedFetchBuffer:
    budget = FetchBudget.of(nbytes)
    memory = mmap.mmap(-1, budget.slots * budget.span_bytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return SharedFetchBuffer(budget, memory, peers)


def _join(peers: Peers, cleanup: ExitStack) -> SharedFetchBuffer:
    """The first rank of each network namespace makes the memory, and sends it to the others."""
    address, machine = f"\0shardload-{secrets.token_hex(16)}", machine_id()
    inbox, place = None, address
    with suppress(OSError):
        inbox = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        inbox.bind(address)
        place = f"{machine} {_network_namespace()}"
    offer = machine, place, address, secrets.token_hex(16), host_bytes()
    machines, places, addresses, tokens, allowed = zip(*peers.exchange(offer), strict=True)
    members = [rank for rank, theirs in enumerate(places) if theirs == place]
    for_each = min(allowed[rank] for rank in members) // machines.count(machine)
    budget, token = (
        FetchBudget.of(for_each * len(members), len(members)),
        tokens[members[0]].encode(),
    )
    size, descriptor = budget.slots * budget.span_bytes, None
    others = {rank: addresses[rank] for rank in members if rank != peers.rank}
    if inbox and others and peers.rank == members[0]:
        with suppress(OSError):
            cleanup.callback(os.close, made := os.memfd_create("shardload-spans"))
            os.ftruncate(made, size)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", made))]
            for theirs in others.values():
                inbox.sendmsg([token], rights, socket.MSG_DONTWAIT, theirs)
            descriptor = made
    was_sent = peers.exchange(descriptor is not None)[members[0]]
    if not inbox or not was_sent:
        return _alone(for_each, peers)
    while descriptor is None:
        data, received, _, _ = socket.recv_fds(inbox, len(token), 1)
        for each in received:
            os.set_inheritable(each, False)
            cleanup.callback(os.close, each)
        if data == token and not received:
            raise OSError("the ranks' shared memory did not arrive; raise the limit on open files")
        descriptor = received[0] if data == token else None
    return SharedFetchBuffer(budget, mmap.mmap(descriptor, size), peers, inbox, others, token)


def _network_namespace() -> int:
    return os.stat("/proc/self/ns/net").st_ino
