"""Files on a web server, over HTTP or HTTPS."""

import base64
import hashlib
import os
import re
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import quote as percent_encoded
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import exceptions

from shardload.loader.core.errors import (
    CheckpointError,
    UsageError,
    keep_secret,
    quote,
    redacting_logs,
)
from shardload.loader.storage import remote_file
from shardload.loader.storage.remote_file import (
    Denied,
    Missing,
    RangeClient,
    RangeResponse,
    Replaced,
    Version,
)
from shardload.loader.storage.retry import RetryableError, is_busy

_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18})")
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 8
_IDLE_CONNECTIONS = 256
_SHORT_BODY_BYTES = 16 << 10
_NOT_CONNECTED = (exceptions.ConnectTimeoutError, exceptions.ProxyError)


class Connections:
    """Kept open between requests, and made through the proxy that the environment names."""

    def __init__(self) -> None:
        self._pools: dict[tuple[int, str, str], urllib3.PoolManager] = {}

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str]) -> Iterator[urllib3.BaseHTTPResponse]:
        """One request. It follows no redirect."""
        try:
            with redacting_logs("urllib3"):
                response = self._pool(url).request(
                    "GET",
                    url,
                    headers=headers,
                    timeout=remote_file.STALL_SECONDS,
                    retries=False,
                    redirect=False,
                    preload_content=False,
                    decode_content=False,
                )
            try:
                yield response
                if 0 <= _length(response) <= _SHORT_BODY_BYTES:
                    response.drain_conn()
            finally:
                response.close()  # A connection whose answer was read is back in the pool.
                response.release_conn()
        except _NOT_CONNECTED as error:
            reason = quote(str(error.__cause__ or error))
            raise RetryableError(
                f"no connection could be made ({reason})", connected=False
            ) from None
        except exceptions.TimeoutError:
            raise RetryableError("the server fell silent") from None
        except exceptions.LocationValueError:
            raise CheckpointError(f"{quote(url)} is not a valid address") from None
        except exceptions.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise CheckpointError(
                    f"the certificate of {urlsplit(url).hostname} is not trusted: "
                    f"{quote(str(error))}; name its authority's file in SSL_CERT_FILE"
                ) from None
            raise RetryableError("the connection broke") from None

    def _pool(self, url: str) -> urllib3.PoolManager:
        # A fork must not use its parent's connections: each could get the other's bytes.
        key = os.getpid(), *_origin(url)
        if key not in self._pools:
            if proxy := proxy_for(url):
                login = basic_login(proxy, "Proxy-Authorization")
                self._pools[key] = urllib3.ProxyManager(
                    proxy, proxy_headers=login, maxsize=_IDLE_CONNECTIONS
                )
            else:
                self._pools[key] = urllib3.PoolManager(maxsize=_IDLE_CONNECTIONS)
        return self._pools[key]


def proxy_for(url: str) -> str | None:
    """The one that the environment names."""
    (scheme, host), proxies = _origin(url), urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or (scheme not in proxies and proxy.startswith("socks")):  # No client speaks it.
        return None
    if urllib.request.proxy_bypass(host):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    keep_secret(urlsplit(proxy).password)
    return proxy


class WebClient(RangeClient):
    """`headers`, which may hold a token, go only to the server of `url`."""

    def __init__(
        self, name: str, url: str, headers: Mapping[str, str], connections: Connections
    ) -> None:
        self._name, self._url, self._headers, self._connections = name, url, headers, connections
        self._resolved = url  # Where redirects last led. The Hub limits how often it is asked.

    def __str__(self) -> str:
        return self._name

    @property
    def identity(self) -> str:
        return hashlib.sha256(self._url.encode()).hexdigest()

    @contextmanager
    def get(self, start: int, stop: int, version: Version | None) -> Iterator[RangeResponse]:
        asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        url = self._resolved
        may_have_expired = url != self._url
        for _ in range(_MAX_REDIRECTS):
            headers = asked | dict(self._headers if _origin(url) == _origin(self._url) else {})
            with self._connections.get(url, headers) as response:
                self._observe(url, response)
                if response.status in _REDIRECTS and "Location" in response.headers:
                    url = self._redirected(url, response.headers["Location"])
                elif may_have_expired and response.status in (400, 401, 403, 404, 410):
                    url, may_have_expired = self._url, False
                else:
                    reply = self._reply(response, version)
                    self._resolved = url
                    yield reply
                    return
        raise CheckpointError(f"the server of {self} redirects without end; check the address")

    def _observe(self, url: str, response: urllib3.BaseHTTPResponse) -> None:
        """Sees each answer first, and may raise."""

    def _redirected(self, url: str, location: str) -> str:
        try:
            target = urljoin(url, location)
            scheme, _ = _origin(target)
        except ValueError:
            scheme = ""
        if scheme not in ("https", _origin(url)[0]):
            raise CheckpointError(
                f"the server of {self} redirects to {quote(location)}, which is not a secure "
                "address; give that address itself if you trust it"
            )
        return target

    def _reply(self, response: urllib3.BaseHTTPResponse, version: Version | None) -> RangeResponse:
        status, headers = response.status, response.headers
        if status == 416:
            if version:
                raise Replaced(self)
            return remote_file.empty_response()
        if status not in (200, 206):
            raise self._failure(status, headers)
        served = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        chunks: Iterator[memoryview] = (
            memoryview(c) for c in response.stream(remote_file.CHUNK_BYTES)
        )
        if headers.get("Content-Encoding", "identity") != "identity":
            raise remote_file.no_ranges(self)
        if served:
            start, last, size = map(int, served.groups())
            if _length(response) not in (-1, last + 1 - start):
                raise RetryableError("the answer was not as long as its range")
            return RangeResponse(_version(size, headers), start, last + 1, chunks)
        if status == 206:
            raise remote_file.no_ranges(self)
        # The whole file, which serves for its beginning.
        if (size := _length(response)) < 0:
            whole = response.read(remote_file.CHUNK_BYTES)
            if len(whole) == remote_file.CHUNK_BYTES:
                raise remote_file.no_ranges(self)
            size, chunks = len(whole), iter([memoryview(whole)])
        return RangeResponse(_version(size, headers), 0, size, chunks)

    def _failure(self, status: int, headers: Mapping[str, str]) -> Exception:
        if is_busy(status):
            return RetryableError(f"the server answered {status}", headers)
        if status in (404, 410):
            return Missing(self)
        if status in (400, 401, 403):
            return Denied(
                f"access to {self} is denied (the server answered {status}); "
                "check the address, and sign it anew if it has expired"
            )
        return CheckpointError(f"the request for {self} failed: the server answered {status}")


class WebStore:
    """A `RemoteStore`. The login and the query of its address go with every request."""

    def __init__(self, address: str) -> None:
        try:
            parts, (scheme, host) = urlsplit(address), _origin(address)
            if not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise UsageError(f"{quote(address)} is not a valid address") from None
        self.key = unquote(parts.path).lstrip("/")
        self._root, self._query = f"{scheme}://{host}", parts.query and f"?{parts.query}"
        self._path = parts.path
        self._login, self._connections = basic_login(address, "Authorization"), Connections()

    def name_of(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def client(self, key: str) -> WebClient:
        # A signature may cover the path just as it is spelled.
        path = self._path if key == self.key else f"/{percent_encoded(key)}"
        url = self._root + path + self._query
        return WebClient(self.name_of(key), url, self._login, self._connections)

    def listing(self, prefix: str) -> None:
        return None


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2].lower()


def basic_login(url: str, header: str) -> dict[str, str]:
    parts = urlsplit(url)
    if parts.username is None:
        return {}
    keep_secret(password := unquote(parts.password or ""))
    login = f"{unquote(parts.username)}:{password}"
    return {header: f"Basic {base64.b64encode(login.encode()).decode()}"}


def _length(response: urllib3.BaseHTTPResponse) -> int:
    stated = response.headers.get("Content-Length", "")
    return int(stated) if re.fullmatch("[0-9]{1,18}", stated) else -1


def _version(size: int, headers: Mapping[str, str]) -> Version:
    """Every reply is compared with the first, which needs no If-Match on the way of a redirect."""
    etag = headers.get("ETag")
    if etag and not etag.startswith("W/"):
        return Version.stated(size, etag, headers.get("Last-Modified"))
    return Version(size, None, headers.get("Last-Modified") or etag)
