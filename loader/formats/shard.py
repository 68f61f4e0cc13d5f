"""What the reader of a format makes of one file."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardload.loader.core.files import ByteSource
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor

SNIFFED_BYTES = 512
"""How much of a file's start tells its format."""


class Shard(NamedTuple):
    file: ByteSource
    tensors: Mapping[str, LazyTensor]
    metadata: Mapping[str, str] = {}
    notes: Sequence[Note] = ()
    unreadable: Mapping[str, str] = {}
    """Why each tensor that is not plain, such as a sparse one, is not among `tensors`."""
