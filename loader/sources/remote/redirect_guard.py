"""Keeping obstore from following a redirect to another host.

It has no setting for that. It passes on a session token, an encryption key and a signed query at
once, and the Authorization header if that host redirects to itself. So every host but those that
it needs gets a proxy of ours, which hangs up. obstore takes only one proxy, so what must go through
the user's is relayed to that.
"""

import asyncio
import functools
import os
import selectors
import socket
import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from urllib.parse import urlsplit

from shardload.loader.sources.remote.web import proxy_for

_CHUNK_BYTES = 1 << 20


class RedirectGuard:
    """A proxy on loopback, which passes connections for `hosts` on to `proxy`, and no others."""

    def __init__(self, proxy: str, hosts: frozenset[str]) -> None:
        self._proxy, self._hosts = urlsplit(proxy), hosts
        self.refusals = 0
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        # obstore sends the login, so the guard gives other users of this machine nothing.
        login = "".join(self._proxy.netloc.rpartition("@")[:2])
        self.url = f"http://{login}127.0.0.1:{listener.getsockname()[1]}"
        loop = asyncio.SelectorEventLoop(selectors.PollSelector())  # A fork would share epoll's.
        serving = asyncio.start_server(self._relay, sock=listener, limit=_CHUNK_BYTES)
        self._server = loop.create_task(serving)
        threading.Thread(target=loop.run_forever, name="redirect guard", daemon=True).start()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A client uses one connection for one host, so the first line decides."""
        with closing(writer), suppress(OSError, ValueError):
            line = await reader.readline()
            _, target, _ = line.decode().split()
            if urlsplit(target if "://" in target else f"//{target}").hostname not in self._hosts:
                self.refusals += 1
                return
            secure = self._proxy.scheme == "https"
            port = self._proxy.port or (443 if secure else 80)
            answers, requests = await asyncio.open_connection(
                self._proxy.hostname, port, ssl=secure, limit=_CHUNK_BYTES
            )
            requests.write(line)
            await asyncio.gather(_copy(reader, requests), _copy(answers, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()


def guard_for(addresses: Iterable[str]) -> tuple[RedirectGuard, dict[str, str]]:
    """With the options by which obstore's client reaches only the hosts of these addresses."""
    proxies = {urlsplit(address).hostname or "": proxy_for(address) for address in addresses}
    relayed = frozenset(host for host, proxy in proxies.items() if proxy)
    guard = _shared(os.getpid(), next(filter(None, proxies.values()), ""), relayed)
    return guard, {"proxy_url": guard.url, "proxy_excludes": ",".join(proxies.keys() - relayed)}


@functools.cache
def _shared(process: int, proxy: str, hosts: frozenset[str]) -> RedirectGuard:
    """A fork lacks its parent's thread, so each process has its own."""
    return RedirectGuard(proxy, hosts)
