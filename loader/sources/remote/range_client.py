"""What a server must offer for one file: a range of it, and which version that is a part of."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from shardload.loader.core.errors import CheckpointError

STALL_SECONDS = 20.0
"""A connection that is silent for so long is given up, and the request is repeated."""
CHUNK_BYTES = 1 << 20


class Version(NamedTuple):
    size: int
    etag: str | None = None
    modified: str | None = None
    """The Last-Modified of a server that gives no ETag."""


class RangeResponse(NamedTuple):
    version: Version
    start: int
    stop: int
    """The range that the server says it is sending."""
    chunks: Iterator[memoryview]
    """Each is valid until the next is asked for. They may end early."""


class RangeClient(ABC):
    """`str` names the file, without secrets."""

    digest = ""
    """Of the file's bytes, once a reply has stated one."""

    @property
    def identity(self) -> str:
        """Files with the same identity and the same ETag have the same bytes. Holds no secret."""
        return str(self)

    @abstractmethod
    def get(
        self, start: int, stop: int, version: Version | None
    ) -> AbstractContextManager[RangeResponse]:
        """One request. If another might succeed, it raises a `RetryableError`."""


class Missing(CheckpointError):
    def __init__(self, file: object) -> None:
        super().__init__(f"{file} is missing; check the address, or upload it again")


class Denied(CheckpointError):
    """Without the right to list, S3 also says this of a file that is missing."""


class Unlistable(Denied):
    """A folder with an object whose name obstore refuses. Its other files can still be read."""


class Replaced(CheckpointError):
    def __init__(self, file: object) -> None:
        super().__init__(
            f"{file} was replaced or deleted after its folder was opened; "
            "load again when nothing is writing to it"
        )


def no_ranges(file: object) -> CheckpointError:
    return CheckpointError(
        f"the server of {file} does not serve byte ranges; download the model first"
    )


def empty_response() -> RangeResponse:
    """For the status 416, with which servers refuse any range of an empty file."""
    return RangeResponse(Version(0), 0, 0, iter(()))
