"""The formats of weight files. A new one is a module with a reader, and an entry here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource, Folder, refuse_placeholder
from shardload.loader.core.interpreter import deferred
from shardload.loader.formats import safetensors
from shardload.loader.formats.shard import SNIFFED_BYTES, Merged, Shard

_CURE = "use the safetensors or PyTorch release of this model"
_BY_MAGIC = {
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "GGML"),
    b"\x89HDF": "HDF5 (Keras or TensorFlow)",
    b"\x93NUMPY": "NumPy",
}
_BY_SUFFIX = {
    ".ggml": "GGML",
    ".h5": "HDF5 (Keras or TensorFlow)",
    ".msgpack": "Flax",
    ".onnx": "ONNX",
    ".tflite": "TensorFlow Lite",
}
_PACKED = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd"}
_TAR_MAGIC_AT = 257


def refuse_other_format(file: ByteSource, start: bytes) -> None:
    """Given the first bytes of a file that no reader has taken."""
    by_magic = (name for magic, name in _BY_MAGIC.items() if start.startswith(magic))
    if name := next(by_magic, None) or _format_of(str(file)):
        raise CheckpointError(f"{file} is in the {name} format, which is not supported; {_CURE}")
    packing = next((name for magic, name in _PACKED.items() if start.startswith(magic)), None)
    if packing or start[_TAR_MAGIC_AT:].startswith(b"ustar"):
        raise CheckpointError(
            f"{file} is a {packing or 'tar'} archive; unpack it, and give the checkpoint in it"
        )
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise CheckpointError(f"{file} is a plain pickle; write the weights with torch.save")


def refuse_other_formats(folder: object, names: Sequence[str]) -> None:
    """Given the files of a folder in which no supported weights were found."""
    for file in names:
        if name := _format_of(file):
            raise CheckpointError(
                f"{folder} holds {quote(file)}, in the {name} format, which is not supported; "
                + _CURE
            )


def _format_of(file: str) -> str | None:
    return next((name for end, name in _BY_SUFFIX.items() if file.lower().endswith(end)), None)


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
        deferred("shardload.loader.formats.torch_file.weights:read_shard"),
    ),
    FileFormat(
        "GGUF",
        (".gguf",),
        deferred("shardload.loader.formats.gguf.model:read_shard"),
        standalone=True,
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
    config_subfolders: tuple[str, ...] = ()
    """Those of the pieces' folder that have the model's config, or its LoRA's."""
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
        config_subfolders=("huggingface", "lora_adapter"),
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
    refuse_other_format(file, start)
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
