"""What writers need of a place in the output: a `Path`, or its like in a bucket."""

from typing import IO, Literal, Protocol, Self


class Target(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> Self: ...

    def __truediv__(self, name: str, /) -> Self: ...

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None: ...

    def open(self, mode: Literal["xb"]) -> IO[bytes]:
        """A new file. It may be unable to seek."""
