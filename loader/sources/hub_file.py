"""A file on the Hub, of which only the header is fetched. It needs no package but the Hub's."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NoReturn

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from shardload.loader.core.errors import CheckpointError
from shardload.loader.sources.hub_errors import ask_hub, explained
from shardload.loader.sources.remote.file import RemoteFile
from shardload.loader.sources.remote.link import Reply, Version, empty_reply, no_ranges
from shardload.loader.sources.retry import MAX_SECONDS

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_RANGE_PAST_END = 416
_RETRIES = 3


class HubFile(RemoteFile):
    def __init__(self, repository: str, commit: str, name: str, token: str | bool | None) -> None:
        super().__init__(_Ranges(repository, commit, name, token), MAX_SECONDS)

    def opened(self) -> NoReturn:
        raise CheckpointError(
            f"only the header of {self} was fetched; open it without headers_only"
        )


@dataclass(frozen=True)
class _Ranges:
    repository: str
    commit: str
    name: str
    token: str | bool | None = field(repr=False)

    def __str__(self) -> str:
        return f"{self.repository}/{self.name}"

    @property
    def identity(self) -> str:
        return str(self)

    def get(self, start: int, stop: int, version: Version | None) -> AbstractContextManager[Reply]:
        with explained(self.repository, self.commit):
            return nullcontext(ask_hub(lambda: self._request(start, stop)))

    def _request(self, start: int, stop: int) -> Reply:
        headers = build_hf_headers(token=self.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            huggingface_hub.hf_hub_url(self.repository, self.name, revision=self.commit),
            headers=headers,
            follow_redirects=True,  # The token does not follow to another host.
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            max_retries=_RETRIES,
            retry_on_status_codes=(),  # `ask_hub` does that.
        ) as response:
            if response.status_code == _RANGE_PAST_END and start == 0:
                return empty_reply()
            hf_raise_for_status(response)
            # A server may answer a range with the whole file, which serves for its beginning.
            whole = f"bytes 0-0/{response.headers.get('Content-Length')}"
            served = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", whole))
            if not served:
                raise no_ranges(self)
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > stop - start:
                    break
        first, size = int(served[1]), int(served[2])
        return Reply(Version(size), first, first + len(data), iter([memoryview(data)]))
