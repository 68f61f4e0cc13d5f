"""A file on the Hub, of which only the ranges that are asked for are fetched."""

import re
from contextlib import AbstractContextManager

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
)

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.limits import MAX_HEADER_BYTES
from shardload.loader.sources.hub_errors import ask_hub, explained

BLOCK_BYTES = 64 << 10
"""Ranges are fetched and kept in blocks. The first holds the whole header of most shards."""

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_RANGE_PAST_END = 416
_RETRIES = 3


class HubFile:
    """A `ByteSource` for headers. It has no descriptor, so its tensors cannot be read."""

    def __init__(self, repository: str, commit: str, name: str, token: str | bool | None) -> None:
        self._repository, self._commit, self._name, self._token = repository, commit, name, token
        self._blocks: dict[int, bytes] = {}
        self._size = -1

    def __str__(self) -> str:
        return f"{self._repository}/{self._name}"

    @property
    def size(self) -> int:
        if self._size < 0:
            self._fetch(0, 1)
        return self._size

    def read(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        first, skipped = divmod(offset, BLOCK_BYTES)
        numbers = range(first, (offset + length - 1) // BLOCK_BYTES + 1)
        if absent := [number for number in numbers if number not in self._blocks]:
            self._fetch(absent[0], absent[-1] + 1)
        return b"".join(self._blocks[number] for number in numbers)[skipped : skipped + length]

    def opened(self) -> AbstractContextManager[int]:
        raise CheckpointError(
            f"only the header of {self} was fetched; open it without headers_only"
        )

    def read_ahead(self) -> None:
        """Fetch what opening it will ask for, so that many shards can do so at once."""
        start = self.read(0, 9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] == b"{" and length <= MAX_HEADER_BYTES:
            self.read(8, length)

    def _fetch(self, first: int, stop: int) -> None:
        with explained(self._repository, self._commit):
            data, self._size = ask_hub(
                lambda: self._request(first * BLOCK_BYTES, stop * BLOCK_BYTES)
            )
        for at in range(0, len(data), BLOCK_BYTES):
            self._blocks[first + at // BLOCK_BYTES] = data[at : at + BLOCK_BYTES]

    def _request(self, start: int, stop: int) -> tuple[bytes, int]:
        """That range, as far as the file reaches, and the file's size."""
        headers = build_hf_headers(token=self._token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET",
            huggingface_hub.hf_hub_url(self._repository, self._name, revision=self._commit),
            headers=headers,
            follow_redirects=True,  # The token does not follow to another host.
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            max_retries=_RETRIES,
            retry_on_status_codes=(),  # `ask_hub` does that.
        ) as response:
            if response.status_code == _RANGE_PAST_END and start == 0:
                return b"", 0
            hf_raise_for_status(response)
            # A server may answer a range with the whole file, which serves for its beginning.
            whole = f"bytes 0-0/{response.headers.get('Content-Length')}"
            served = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", whole))
            if not served or int(served[1]) != start:
                raise CheckpointError(
                    f"the server of {self} does not serve byte ranges; download the model first"
                )
            size = int(served[2])
            wanted = min(stop, size) - start
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > wanted:
                    break
        if len(data) < wanted or self._size not in (-1, size):
            raise CheckpointError(f"the server sent a wrong part of {self}; try again")
        return bytes(data[:wanted]), size
