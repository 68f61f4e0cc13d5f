"""A folder whose config and tokenizer lie elsewhere, as with `config=` and most trainers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.formats.family import all_families
from shardload.loader.formats.tokenizer_files import TOKENIZER_FILES, has_tokenizer
from shardload.loader.quantized.methods import SETTINGS_FILES

CONFIG = "config.json"

_COMPANION = re.compile(
    r"((generation|tokenizer|scheduler|processor|(video_)?preprocessor)_config"
    r"|special_tokens(_map)?|added_tokens|tokenizer|tekken|vocab|chat_template)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|[\w.-]+\.(model(\.v\d+)?|tiktoken)"
    r"|(LICEN[CS]E|NOTICE)(\.\w+)?"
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


def described(real: Folder, homes: Sequence[Folder], config_name: str = CONFIG) -> Folder:
    """`real`, with each small file from the first of `homes` that has it.

    The tokenizer's files all come from one. `config_name` is what the first calls its config.
    """
    owners: dict[str, tuple[Folder, str]] = {}
    for home in reversed(homes):
        owners |= {
            name: (home, name) for name in home.names() if name == CONFIG or is_companion(name)
        }
    if config_name != CONFIG:
        owners[CONFIG] = homes[0], config_name
    tokens = next(filter(has_tokenizer, homes), homes[0])
    owners = {name: owner for name, owner in owners.items() if name not in TOKENIZER_FILES}
    owners |= {name: (tokens, name) for name in tokens.names() if name in TOKENIZER_FILES}
    borrowed = {name: owner for name, owner in owners.items() if owner != (real, name)}
    hidden = () if tokens is real else TOKENIZER_FILES
    home, _ = owners.get(CONFIG, (real, CONFIG))
    return DescribedFolder(real, home, borrowed, hidden) if borrowed else real
