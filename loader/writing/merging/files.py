"""The files of a merged model: those of the base, by the same names and in the same formats."""

import re
from pathlib import Path

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.jsonfile import JsonObject, read_json
from shardload.loader.core.limits import MAX_INDEX_BYTES
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats import safetensors, torch_file
from shardload.loader.formats.shard import SNIFFED_BYTES
from shardload.loader.sources.folder import name_within, open_file
from shardload.loader.writing.companions import copy_companions, copy_subfolders
from shardload.loader.writing.safetensors import Advance, write_file, write_json, write_shards
from shardload.loader.writing.targets import Target
from shardload.loader.writing.torch_zip import write_state_dict

_INDEX = re.compile(r"[^.].*\.index(\.\w+)?\.json")
_OF_THE_TOKENIZER = re.compile(r"token|vocab|merges|tekken|chat_template|\.model")


def write_weights(base: Checkpoint, merged: Checkpoint, target: Target, advance: Advance) -> Target:
    """Returns the path that opens them."""
    if base.export or base.sharded_as:
        # It has been dequantized and renamed, or put together, so it becomes an ordinary component.
        is_diffusers = "model_type" not in (merged.config or {})
        stem = "diffusion_pytorch_model" if is_diffusers else "model"
        write_shards(target, merged, stem=stem, advance=advance)
        return target

    homes = {name: _file_of(value) for name, value in base.items()}
    last = next(reversed(homes.values()))
    shards: dict[ByteSource, dict[str, LazyTensor]] = {}
    for name, value in merged.items():
        shards.setdefault(homes.get(name, last), {})[name] = value  # A head that was tied is new.
    names = {file: name_within(base.folder, file) for file in shards}
    for file, tensors in shards.items():
        path = target / names[file]
        path.parent.mkdir(parents=True, exist_ok=True)
        start = file.read(0, SNIFFED_BYTES)
        if not safetensors.is_header(start) and torch_file.is_torch_file(start):
            write_state_dict(path, tensors, advance)
        elif safetensors.is_header(start) or path.name.endswith(".safetensors"):
            write_file(path, tensors, metadata=base.metadata, advance=advance)
        else:
            raise CheckpointError(
                f"{file} is in a format that cannot be written; run `shardload convert` on it first"
            )

    index_name, index = _index_of(base.folder, set(names.values()))
    if index_name is None:
        return path if len(shards) == 1 else target
    stated = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
    sizes = {"total_size": sum(value.nbytes for value in merged.values())}
    if "total_parameters" in stated:
        sizes["total_parameters"] = sum(value.numel() for value in merged.values())
    owners = {name: names[file] for file, tensors in shards.items() for name in tensors}
    write_json(target / index_name, {"metadata": {**stated, **sizes}, "weight_map": owners})
    return target / index_name


def _file_of(value: LazyTensor) -> ByteSource:
    return next(value.stored_parts()).file.whole_file


def _index_of(folder: Folder, files: set[str]) -> tuple[str | None, JsonObject]:
    """Among the indexes of a folder's formats and variants, the one that lists `files`."""
    wanted = {Path(name).name for name in files}
    for name in filter(_INDEX.fullmatch, folder.names()):
        try:
            index = read_json(open_file(folder, name), MAX_INDEX_BYTES)
        except CheckpointError:
            continue  # The base was opened, so this is not its index.
        listed = index.get("weight_map")
        entries = set(map(str, listed.values())) if isinstance(listed, dict) else ()
        if {Path(entry.strip().replace("\\", "/")).name for entry in entries} == wanted:
            return name, index
    return None, {}


def copy_small_files(model: Checkpoint, tokenizer: Folder, target: Target) -> None:
    """The config and companions of `model`, but the tokenizer of the folder `tokenizer`."""
    copy_subfolders(model, target)
    # Files of two tokenizers must not mix: one's tokenizer.json would hide the other's tokens.
    copy_companions(model.folder, target, model.config, lambda name: not _is_of_tokenizer(name))
    copy_companions(tokenizer, target, None, _is_of_tokenizer)


def _is_of_tokenizer(name: str) -> bool:
    return bool(_OF_THE_TOKENIZER.search(name))
