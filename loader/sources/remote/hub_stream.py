"""A repository on the Hub, read where it lies and not through the cache."""

from collections.abc import Collection
from typing import NoReturn
from urllib.parse import urlsplit

import huggingface_hub
import urllib3
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.sources.hub_errors import gated
from shardload.loader.sources.remote.file import RemoteFile
from shardload.loader.sources.remote.range_client import Denied
from shardload.loader.sources.remote.web import Connections, WebClient, basic_login
from shardload.loader.sources.retry import HUB


class HubStore:
    """A `RemoteStore` for one commit."""

    def __init__(
        self, repository: str, commit: str, files: Collection[str], token: str | bool | None
    ) -> None:
        self.repository, self.commit, self._files = repository, commit, files
        self.headers, self.connections = build_hf_headers(token=token), Connections()

    def name_of(self, key: str) -> str:
        return f"hf://{self.repository}/{key}".rstrip("/")

    def client(self, key: str) -> "_HubClient":
        return _HubClient(self, key, self.name_of(key))

    def listing(self, prefix: str) -> dict[str, str | None]:
        inside = (name.removeprefix(prefix) for name in self._files if name.startswith(prefix))
        return dict.fromkeys("".join(name.partition("/")[:2]) for name in inside)


class HeaderOnlyFile(RemoteFile):
    """For `headers_only`. It is named as its download would be."""

    def __init__(self, store: HubStore, key: str) -> None:
        super().__init__(_HubClient(store, key, f"{store.repository}/{key}"), HUB)

    def opened(self) -> NoReturn:
        raise CheckpointError(
            f"only the header of {self} was fetched; open it without headers_only"
        )


class _HubClient(WebClient):
    def __init__(self, store: HubStore, key: str, name: str) -> None:
        url = huggingface_hub.hf_hub_url(store.repository, key, revision=store.commit)
        headers = store.headers | basic_login(url, "authorization")  # A mirror may have a login.
        super().__init__(name, url, headers, store.connections)
        self._repository = store.repository

    @property
    def identity(self) -> str:
        """Without the commit: the Hub's ETags are digests, so a reload can skip what stayed."""
        return str(self)

    def _observe(self, url: str, response: urllib3.BaseHTTPResponse) -> None:
        status, headers = response.status, response.headers
        if urlsplit(url).netloc != urlsplit(self._url).netloc:
            return
        if headers.get("X-Error-Code") == "GatedRepo":
            raise gated(self._repository)
        if status in (401, 403):
            raise Denied(f"the Hub answered {status} for {quote(str(self))}; check HF_TOKEN")
        stated = headers.get("X-Linked-Etag") or (status < 300 and headers.get("ETag"))
        if stated and not self.digest:
            self.digest = stated.removeprefix("W/").strip('"')
