"""Keeping obstore from following a redirect to another host.

It has no setting for that. It passes on a session token, an encryption key and a signed query at
once, and the Authorization header if that host redirects to itself. So every host but those that
it needs gets a proxy that refuses all connections.
"""

import functools
import socket
import urllib.request
from collections.abc import Iterable
from urllib.parse import urlsplit


def redirect_guard(addresses: Iterable[str]) -> dict[str, str]:
    """Options for obstore's client, with which it reaches only the hosts of these addresses."""
    places = [urlsplit(address) for address in addresses]
    if any(_needs_a_proxy(place.scheme, place.netloc) for place in places):
        return {}
    hosts = ",".join(filter(None, (place.hostname for place in places)))
    return {"proxy_url": f"http://{_address()}", "proxy_excludes": hosts}


def was_stopped(details: str) -> bool:
    """Whether an error of obstore's is that of a request to another host."""
    return bool(_dead_end.cache_info().currsize) and _address() in details


def _needs_a_proxy(scheme: str, host: str) -> bool:
    """obstore takes only one, so the user's leaves no room for ours."""
    proxies = urllib.request.getproxies()
    return bool(proxies.keys() & {scheme, "all"}) and not urllib.request.proxy_bypass(host)


def _address() -> str:
    return "{}:{}".format(*_dead_end().getsockname())


@functools.cache
def _dead_end() -> socket.socket:
    """It never listens, and keeps others from the port."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    return holder
