"""The files that make up a tokenizer."""

import codecs
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import Folder, read_whole, refuse_placeholder
from shardload.loader.core.jsonfile import decoded, read_json
from shardload.loader.core.limits import MAX_INDEX_BYTES
from shardload.loader.core.settings import Settings
from shardload.loader.sources.folder import as_path, in_memory

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def has_tokenizer(folder: Folder) -> bool:
    return not set(_VOCABULARIES).isdisjoint(folder.names())


def load_tokenizer(folder: Folder, names: Sequence[str], load: Callable[[Path], Any]) -> Any:
    """Call a library's `load` on the files `names`, also as editors leave them."""
    tokenizer = _loaded(folder, names, load)
    settings = Settings({"model_max_length": tokenizer.model_max_length})
    if not isinstance(tokenizer.model_max_length, int | float):  # Every call would fail.
        settings.reject("model_max_length", "it must be a number")
    settings.check(f"the tokenizer_config.json in {folder}")
    return tokenizer


def _loaded(folder: Folder, names: Sequence[str], load: Callable[[Path], Any]) -> Any:
    present = sorted(set(names).intersection(folder.names()))
    with as_path(folder, present) as path:
        # In a chat template, a byte-order mark raises nothing: it becomes part of every prompt.
        if not any(folder.file(name).read(0, 3).startswith(_MARKS) for name in present):
            with suppress(Exception):
                return load(path)
        with in_memory({name: _tidied(folder, name) for name in present}) as tidy:
            for entry in path.iterdir():
                if entry.name not in present:
                    (tidy / entry.name).symlink_to(entry)
            try:
                return load(tidy)
            except Exception as error:  # The tokenizers library raises plain exceptions.
                cause = quote(" ".join(str(error).replace(str(tidy), str(folder)).split()))
                raise CheckpointError(
                    f"the tokenizer in {folder} cannot be loaded: {cause}"
                ) from error


def _tidied(folder: Folder, name: str) -> bytes:
    file = folder.file(name)
    if name.endswith(".json"):
        return json.dumps(read_json(file, MAX_INDEX_BYTES)).encode()
    if data := read_whole(file, MAX_INDEX_BYTES):
        refuse_placeholder(file, data[:64])
    return data if name.endswith(".model") else decoded(data).encode(errors="replace")
