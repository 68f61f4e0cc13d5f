"""The formats of weight files. A new one is a module with a reader, and an entry here."""

from collections.abc import Callable
from dataclasses import dataclass

from shardload.loader.core.deferred import deferred
from shardload.loader.core.files import ByteSource, refuse_placeholder
from shardload.loader.formats import other, safetensors
from shardload.loader.formats.shard import SNIFFED_BYTES, Shard


@dataclass(frozen=True)
class FileFormat:
    name: str
    suffixes: tuple[str, ...]
    """They choose among the files of a folder. How a file is read depends on its content."""
    read: Callable[[ByteSource, bytes, str | None], Shard | None]
    """Gets a file, its first bytes and the user's `key`. None if the file is of another format."""
    one_model_per_folder: bool = False
    """Whether several files make up one model even if they have neither an index nor numbers."""
    standalone: bool = False
    """Whether each file, or numbered series, is a model with its own config and tokenizer."""


FORMATS = [  # A folder that holds several is read in the first.
    FileFormat("safetensors", (".safetensors",), safetensors.read_shard, one_model_per_folder=True),
    FileFormat(
        "torch",
        (".bin", ".pt", ".pth", ".ckpt", ".tar"),
        deferred("shardload.loader.formats.torch_file:read_shard"),
    ),
    FileFormat(
        "GGUF", (".gguf",), deferred("shardload.loader.formats.gguf:read_shard"), standalone=True
    ),
]


def read_file(file: ByteSource, key: str | None) -> Shard:
    """The format is told by content: names such as .tar and .bin say little."""
    start = file.read(0, SNIFFED_BYTES)
    refuse_placeholder(file, start)
    for entry in FORMATS:
        if shard := entry.read(file, start, key):
            return shard
    other.refuse_other_format(file, start)
    # A header may start with a blank. Of any other file, this says what is wrong with it.
    return safetensors.read_as_safetensors(file, key)


def readable_suffixes() -> tuple[str, ...]:
    """Of the formats whose files make up a model together with the rest of their folder."""
    return tuple(suffix for entry in FORMATS if not entry.standalone for suffix in entry.suffixes)


def standalone_suffixes() -> tuple[str, ...]:
    return tuple(suffix for entry in FORMATS if entry.standalone for suffix in entry.suffixes)


def weight_suffixes() -> tuple[str, ...]:
    """Also those of the formats that models are often published in, and that are not read."""
    return (*readable_suffixes(), *standalone_suffixes(), ".h5", ".msgpack")
