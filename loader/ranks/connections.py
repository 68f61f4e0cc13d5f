"""The TCP connections of torch's store and of gloo, which torch gives no deadline.

A host that loses its network or its power closes nothing. A call to it then blocks in native code
until the kernel gives up, after a quarter of an hour. Only the socket itself can end that wait.
"""

import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore  # Where their annotations are.

_TICK_SECONDS = 0.5
_PROBE_SECONDS = 5
_LONGEST_MILLISECONDS = 2**31 - 1


def address_of(store: Store) -> tuple[str, int] | None:
    """Of its server. None for a store of another kind, such as a file."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, TCPStore) else None


@contextmanager
def answered_within(seconds: float, store: Store) -> Iterator[Callable[[], None]]:
    """For calls that wait for no rank. If they take longer, all calls to `store` raise.

    It gives a function that starts the time again.
    """
    done, waited = threading.Event(), 0.0

    def restart() -> None:
        nonlocal waited
        waited = 0.0

    def watch() -> None:
        nonlocal waited
        while not done.wait(_TICK_SECONDS):
            waited += _TICK_SECONDS  # Not by the clock: a suspended machine has not waited.
            if waited >= seconds and _is_launcher_stopped():
                restart()
            elif waited >= seconds:
                return _hang_up(store)

    with suppress(RuntimeError):  # At the limit on threads, the calls go unwatched.
        threading.Thread(target=watch, name="store deadline", daemon=True).start()
    try:
        yield restart
    finally:
        done.set()


def _is_launcher_stopped() -> bool:
    """Ctrl-Z stops the launcher, and so its store, but not the ranks. They wait for `fg`."""
    with suppress(psutil.Error):
        return psutil.Process(os.getppid()).status() == psutil.STATUS_STOPPED
    return False


def _hang_up(store: Store) -> None:
    if address := address_of(store):
        for each in _sockets(lambda connection: connection.raddr.port == address[1]):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@contextmanager
def dropped_after_silence(seconds: float) -> Iterator[None]:
    """Have the kernel close the connections made in this block once their host stops answering.

    The other host's kernel answers the probes, so a rank may be busy or stopped for any time.
    """
    before = set(psutil.Process().net_connections("tcp"))
    yield
    milliseconds = min(int(seconds * 1000), _LONGEST_MILLISECONDS)
    for each in _sockets(lambda new: new not in before and new.laddr.ip != new.raddr.ip):
        with suppress(OSError):  # A sandbox may not have these options.
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _sockets(chosen: Callable[[Any], bool]) -> Iterator[socket.socket]:
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and chosen(connection):
            # With that flag, Python leaves the blocking mode alone, which the duplicate shares.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            with suppress(OSError), socket.fromfd(connection.fd, connection.family, kind) as each:
                yield each


def own_address_towards(host: str) -> str | None:
    """None if that is a loopback address, or if no route leads there. Nothing is sent."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                own = str(probe.getsockname()[0])
                return None if ipaddress.ip_address(own).is_loopback else own
    return None


def interface_with(address: str) -> str | None:
    found = psutil.net_if_addrs().items()
    return next((name for name, own in found if any(a.address == address for a in own)), None)
