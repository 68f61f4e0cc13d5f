"""What the reader of a format makes of one file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardload.loader.core.checkpoint import Checkpoint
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
