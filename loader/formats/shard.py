"""What the reader of a format makes of one file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor

SNIFFED_BYTES = 512
"""How much of a file's start tells its format."""


class Assembly(NamedTuple):
    """For a format whose headers describe the model. A config.json beside it is not read."""

    function: Callable[[Checkpoint, Sequence[Any]], Checkpoint]
    """Makes the user's checkpoint from the tensors of all files, and the `header` of each."""
    header: Any


class Shard(NamedTuple):
    file: ByteSource
    tensors: Mapping[str, LazyTensor]
    metadata: Mapping[str, str] = {}
    notes: Sequence[Note] = ()
    unreadable: Mapping[str, str] = {}
    """Why each tensor that is not plain, such as a sparse one, is not among `tensors`."""
    assembly: Assembly | None = None


class Merged(NamedTuple):
    """What the reader of a sharded format makes of all ranks' files."""

    tensors: Mapping[str, LazyTensor]
    files: tuple[ByteSource, ...]
    notes: Sequence[Note] = ()


def require_one_step(counters: Iterable[tuple[ByteSource, Mapping[str, Any]]]) -> None:
    """Two saves of a run have one layout, so only what each file counts tells them apart."""
    firsts: dict[str, tuple[ByteSource, Any]] = {}
    for file, own in counters:
        for name, count in own.items():
            first, expected = firsts.setdefault(name, (file, count))
            if count != expected:
                raise CheckpointError(
                    f"{first} and {file} are of different steps: {quote(name)} is "
                    f"{quote(expected)} and {quote(count)}; let the save finish, or take all "
                    "files from one save"
                )
