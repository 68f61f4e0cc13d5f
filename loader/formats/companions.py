"""The files that go with a model's weights, such as its tokenizer, wherever they lie."""

import codecs
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardload.loader.core.config import Settings, decoded, read_json
from shardload.loader.core.errors import MAX_INDEX_BYTES, CheckpointError, quote
from shardload.loader.core.files import ByteSource, Folder, read_whole, refuse_placeholder
from shardload.loader.formats.families import all_families
from shardload.loader.quant.methods import SETTINGS_FILES
from shardload.loader.storage.sources import as_path, in_memory

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def has_tokenizer(folder: Folder) -> bool:
    return not set(_VOCABULARIES).isdisjoint(folder.names())


def load_tokenizer(
    folder: Folder, names: Sequence[str], load: Callable[[Path], Any], from_memory: bool = False
) -> Any:
    """Call a library's `load` on the files `names`, also as editors leave them.

    tokenizers holds the GIL while it reads. With `from_memory`, a slow disk stops no other thread.
    """
    tokenizer = _loaded(folder, names, load, from_memory)
    settings = Settings({"model_max_length": tokenizer.model_max_length})
    if not isinstance(tokenizer.model_max_length, int | float):  # Every call would fail.
        settings.reject("model_max_length", "it must be a number")
    settings.check(f"the tokenizer_config.json in {folder}")
    return tokenizer


def _loaded(
    folder: Folder, names: Sequence[str], load: Callable[[Path], Any], from_memory: bool
) -> Any:
    present = sorted(set(names).intersection(folder.names()))
    with ExitStack() as stack:
        path = stack.enter_context(as_path(folder, present))
        if from_memory and path == folder.path:
            with suppress(CheckpointError):  # No temporary folder, or a file that `load` will name.
                path = _with_copies(path, _read_for_tokenizer(folder, present), stack)
        # In a chat template, a byte-order mark raises nothing: it becomes part of every prompt.
        with suppress(Exception):
            if not any(_begins_with_mark(path / name) for name in present):
                return load(path)
        tidy = _with_copies(path, {name: _tidied(folder, name) for name in present}, stack)
        try:
            return load(tidy)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            cause = quote(" ".join(str(error).replace(str(tidy), str(folder)).split()))
            raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {cause}") from error


def _with_copies(path: Path, copies: Mapping[str, bytes], stack: ExitStack) -> Path:
    """A folder that has these files in memory, and links to all else in `path`."""
    mirror = stack.enter_context(in_memory(copies))
    for entry in path.absolute().iterdir():
        if entry.name not in copies:
            (mirror / entry.name).symlink_to(entry)
    return mirror


def _read_for_tokenizer(folder: Folder, present: Sequence[str]) -> dict[str, bytes]:
    names = (name for name in folder.names() if name in present or is_companion(name))
    return {name: read_whole(folder.file(name), MAX_INDEX_BYTES) for name in names}


def _begins_with_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith(_MARKS)


def _tidied(folder: Folder, name: str) -> bytes:
    file = folder.file(name)
    if name.endswith(".json"):
        return json.dumps(read_json(file, MAX_INDEX_BYTES)).encode()
    if data := read_whole(file, MAX_INDEX_BYTES):
        refuse_placeholder(file, data[:64])
    return data if name.endswith(".model") else decoded(data).encode(errors="replace")


CONFIG = "config.json"
PEFT_CONFIG = "adapter_config.json"
LORA_CONFIGS = (PEFT_CONFIG, "lora_train_meta.json")
"""What may describe the LoRA in a trainer's state, best first. verl writes the second."""

# What libraries look for by name. A wider pattern would take in a run's data and credentials.
_COMPANION = re.compile(
    r"((generation|(audio_)?tokenizer|scheduler|processor|(video_)?preprocessor|quantization"
    r"|sentence_\w*(bert|roberta|xlnet))_config|config_sentence_transformers|modules|quanto_qmap"
    r"|special_tokens(_map)?|added_tokens|tokenizer|tekken|chat_template|(entity_|target_)?vocab"
    r"|vocab-(src|tgt)|normalizer|emoji|byte_maps|word_(shape|pronunciation)|alphabet"
    r"|speaker_embeddings_path)\.json"
    r"|(vocab|merges|dict)\.txt|chat_template\.jinja|bpe\.codes"
    r"|[\w.-]+\.(model(\.v\d+)?|tiktoken|spm|tokenizer)|(LICEN[CS]E|NOTICE)(\.\w+)?"
)


def is_companion(name: str) -> bool:
    """Whether it is one of the small files that go with a model's weights and its config."""
    return bool(_COMPANION.fullmatch(name)) or name in SETTINGS_FILES


@dataclass(frozen=True, eq=False, repr=False)
class DescribedFolder:
    real: Folder
    home: Folder
    """Where the config lies."""
    borrowed: Mapping[str, tuple[Folder, str]]
    """The folder that has each of these files, and its name there."""
    hidden: Sequence[str] = ()

    def __str__(self) -> str:
        return str(self.real)

    @property
    def path(self) -> Path | None:
        return self.real.path

    def names(self) -> list[str]:
        return sorted(set(self.real.names()).difference(self.hidden).union(self.borrowed))

    def subfolder(self, name: str) -> Folder:
        is_companions = any(name in family.subfolders for family in all_families())
        return (self.home if is_companions else self.real).subfolder(name)

    def fetch(self, names: Sequence[str]) -> None:
        self.real.fetch([name for name in names if name not in self.borrowed])
        for folder, name in filter(None, map(self.borrowed.get, names)):
            folder.fetch([name])

    def file(self, name: str) -> ByteSource:
        folder, name = self.borrowed.get(name, (self.real, name))
        return folder.file(name)


def without_borrowed(folder: Folder) -> Folder:
    while isinstance(folder, DescribedFolder):
        folder = folder.real
    return folder


def described(
    real: Folder, homes: Sequence[Folder], config_name: str = CONFIG, also: Sequence[str] = ()
) -> Folder:
    """`real`, with each small file, and each of `also`, from the first of `homes` that has it.

    The tokenizer's files all come from one. `config_name` is what the first calls its config.
    """
    owners: dict[str, tuple[Folder, str]] = {}
    for home in reversed(homes):
        names = (name for name in home.names() if name in (CONFIG, *also) or is_companion(name))
        owners |= {name: (home, name) for name in names}
    if config_name != CONFIG:
        owners[CONFIG] = homes[0], config_name
    tokens = next(filter(has_tokenizer, homes), homes[0])
    owners = {name: owner for name, owner in owners.items() if name not in TOKENIZER_FILES}
    owners |= {name: (tokens, name) for name in tokens.names() if name in TOKENIZER_FILES}
    borrowed = {name: owner for name, owner in owners.items() if owner != (real, name)}
    hidden = () if tokens is real else TOKENIZER_FILES
    home, _ = owners.get(CONFIG, (real, CONFIG))
    return DescribedFolder(real, home, borrowed, hidden) if borrowed else real
