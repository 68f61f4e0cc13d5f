"""The formats of weight files. A new one is a module with a reader, and an entry here."""

from collections.abc import Callable
from dataclasses import dataclass

from shardload.loader.core.deferred import deferred
from shardload.loader.core.files import ByteSource, Folder, refuse_placeholder
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.formats import other, safetensors
from shardload.loader.formats.shard import SNIFFED_BYTES, Merged, Shard

_NOTHING = "(?!)"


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


@dataclass(frozen=True)
class ShardedFormat:
    """How a trainer saves a model in pieces. The patterns are regular expressions for names."""

    name: str
    files: str
    """A folder with one of these is in this format."""
    read: Callable[[Folder, str | None, JsonObject | None], Merged | None]
    """Gets the folder, the user's `key` and the config. None if the files are ordinary ones."""
    bystanders: str = _NOTHING
    """The trainer's other files that are named like weights."""
    pointer: tuple[str, str] | None = None
    """A file that names the newest save, and how its text becomes the path of that folder."""
    subfolder: str | None = None
    """Where the trainer puts the pieces, within the folder of one step."""
    config_subfolder: str | None = None
    below_config: str = _NOTHING
    """A folder of such a name has its config and tokenizer in the folder above."""


_SHARDED = "shardload.loader.formats.sharded"
SHARDED_FORMATS = [
    ShardedFormat(
        "DCP",
        r"(__\d+)?\.metadata(\.tmp)?|.*\.distcp",
        deferred(f"{_SHARDED}.dcp:read"),
        subfolder="pytorch_model_fsdp_0",  # From accelerate, and so from transformers' Trainer.
        below_config=r"pytorch_model_fsdp_\d+",
    ),
    ShardedFormat(
        "DCP safetensors",
        safetensors.SHARD_OF_A_RANK,
        deferred(f"{_SHARDED}.dcp_safetensors:read"),
        subfolder="sharded",
        below_config="sharded",
    ),
    ShardedFormat(
        "FSDP rank files",
        r"model_world_size_\d+_rank_\d+\.pt",
        deferred(f"{_SHARDED}.rank_files:read"),
        bystanders=r"(optim|extra_state)_world_size_.*|data\.pt",
        pointer=("latest_checkpointed_iteration.txt", "global_step_{}/actor"),
        subfolder="actor",
        config_subfolder="huggingface",
    ),
    ShardedFormat(
        "DeepSpeed ZeRO",
        r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_(optim|model)_states\.pt",
        deferred(f"{_SHARDED}.zero:read"),
        bystanders=r".*_(optim|model)_states\.pt",
        pointer=("latest", "{}"),
        below_config=".*",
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
