"""Folders of files, on a disk or on the Hub, and finding the one that a source names."""

import os
import re
import unicodedata
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.files import Folder
from shardload.loader.core.jsonfile import JsonObject, read_json
from shardload.loader.sources.local import LocalFile, unreadable

_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*(?:/\w[\w.-]*)?)/?", re.ASCII)
_FILE_SUFFIX = re.compile(r".*\.(safetensors|json|bin|pt|pth|ckpt|tar|gguf)")
_DESCRIPTION_SUFFIXES = (".json", ".yaml", ".yml", ".txt", ".jinja", ".model")


class HubOptions(TypedDict, total=False):
    """The first four are huggingface_hub's. They have no effect on a local source."""

    revision: str | None
    cache_dir: str | os.PathLike[str] | None
    token: str | bool | None
    local_files_only: bool
    headers_only: bool
    """Fetch the headers of weights that are not cached by range, and do not download them."""


def hub_options(options: Mapping[str, Any]) -> HubOptions:
    """Those of `options` that concern the Hub."""
    return cast(HubOptions, {k: v for k, v in options.items() if k in HubOptions.__annotations__})


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in os.scandir(self.path) if not entry.is_dir())
        except OSError as error:
            raise unreadable(self.path, error) from None

    def subfolder(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def fetch(self, names: Sequence[str]) -> None:
        pass

    def weights(self, name: str) -> LocalFile:
        return LocalFile.at(self.path / name)


def is_description(name: str) -> bool:
    """Whether it is a config, an index or part of a tokenizer, rather than a file of tensors."""
    return name.lower().endswith(_DESCRIPTION_SUFFIXES)


def open_file(folder: Folder, name: str) -> LocalFile:
    folder.fetch([name])
    return LocalFile.at(folder.path / name)


def read_optional_json(folder: Folder, name: str) -> JsonObject | None:
    return read_json(open_file(folder, name)) if name in folder.names() else None


def locate(source: str | os.PathLike[str], hub: HubOptions) -> tuple[Folder, str | None]:
    """The folder that `source` names, and the file in it if it names one."""
    if unknown := hub.keys() - HubOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    typed = os.fspath(source)
    cleaned = typed.strip().strip("'\"")
    if not cleaned:
        raise UsageError("the source is empty; give a folder, a file or a Hub id")
    for path in _spellings(typed, cleaned):
        if os.path.isdir(path):
            return LocalFolder(path.absolute()), None
        if os.path.lexists(path):
            return LocalFolder(path.absolute().parent), path.name

    hub_id = _HUB_ID.fullmatch(cleaned)
    if not hub_id or not isinstance(source, str) or _FILE_SUFFIX.fullmatch(cleaned):
        raise CheckpointError(f"{quote(typed)} does not exist; give a folder, a file or a Hub id")
    from shardload.loader.sources.hub import open_repository

    return open_repository(hub_id[1], hub), None


def _spellings(typed: str, cleaned: str) -> list[Path]:
    """The path as typed, then as shells, file managers and other systems would have meant it."""
    if cleaned.startswith("file://"):
        cleaned = urllib.parse.unquote(cleaned.removeprefix("file://").removeprefix("localhost"))
    forms = [typed, os.path.expanduser(cleaned), os.path.expanduser(cleaned.replace("\\", "/"))]
    forms += [unicodedata.normalize(form, forms[-1]) for form in ("NFC", "NFD")]
    return [Path(form) for form in forms]
