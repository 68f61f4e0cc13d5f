"""Putting a new model in the place of an earlier one, in a folder that may hold other files."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some
from shardload.loader.core.files import Folder
from shardload.loader.core.report import Note
from shardload.loader.formats.companions import TOKENIZER_FILES, is_companion
from shardload.loader.formats.components import INDEX
from shardload.loader.formats.families import all_families
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.formats.weight_files import (
    MODEL_STEMS,
    choose_files,
    has_model_stem,
    usual_names,
)
from shardload.loader.storage.local import LocalFile, LocalFolder
from shardload.loader.storage.sources import read_optional_json
from shardload.loader.tools.digests import SUMS_NAME

_USUAL_WEIGHTS = re.compile(
    rf"({'|'.join(MODEL_STEMS)})(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


@dataclass(frozen=True)
class Overwrite:
    """Paths within the folder."""

    removed: list[Path]
    added: list[Path]
    kept: list[Path]
    notes: list[Note]


def plan_replacement(draft: Path, target: Path) -> Overwrite:
    """Raises if a file that stays would be loaded in place of the new model."""
    plan = Overwrite([], [], [], [])
    _plan_folder(plan, draft, target, Path())
    return plan


def _plan_folder(plan: Overwrite, draft: Path, target: Path, inside: Path) -> None:
    old, new = target / inside, draft / inside
    incoming = set(os.listdir(new)) if new.is_dir() else set()
    own, parts = own_files(LocalFolder(old)), own_folders(LocalFolder(old))
    staying, merged = [], set()
    for name in sorted(os.listdir(old)):
        is_folder = (old / name).is_dir() and not (old / name).is_symlink()
        if is_folder and (new / name).is_file():
            raise UsageError(f"{old / name} is a folder where the model has a file; move it away")
        if is_folder and (name in parts or name in incoming):
            _plan_folder(plan, draft, target, inside / name)
            merged.add(name)
        elif not is_folder and (name in own or name in incoming):
            plan.removed.append(inside / name)
        else:
            plan.kept.append(inside / name)
            staying += [] if is_folder else [name]
    plan.added.extend(inside / name for name in sorted(incoming - merged))
    if any(name.endswith(weight_suffixes()) for name in incoming):
        plan.notes.extend(_rivals(old, new, staying))


def is_model_folder(names: list[str]) -> bool:
    """A lone .tar or .bin, as in a folder of downloads, does not make it a model's."""
    weights = [name for name in names if name.endswith(weight_suffixes())]
    is_described = "config.json" in names or any(map(has_model_stem, weights))
    return INDEX in names or (bool(weights) and is_described)


def own_files(folder: Folder) -> set[str]:
    """What belongs to the model there. In doubt, a file is the user's."""
    names = folder.names()
    own = {"config.json", INDEX, SUMS_NAME, *TOKENIZER_FILES}
    own.update(n for n in filter(is_companion, names) if n.endswith(".json") or "tokenizer" in n)
    own.update(filter(_USUAL_WEIGHTS.fullmatch, names))
    with suppress(CheckpointError):
        layout = choose_files(folder, None)
        if layout.index:
            own.update([layout.index, *(n for n in layout.files if n.endswith(weight_suffixes()))])
        else:
            own.update(set(layout.files).intersection(usual_names()))
    return own


def own_folders(folder: Folder) -> set[str]:
    own = {name for family in all_families() for name in family.subfolders}
    return own.union(read_optional_json(folder, INDEX) or ())


def _rivals(old: Path, new: Path, staying: list[str]) -> Iterator[Note]:
    """Weights that stay, and that a load could take for the new model's."""
    weights = [name for name in staying if name.endswith(weight_suffixes())]
    if not weights:
        return
    try:
        wanted = set(choose_files(LocalFolder(new), None).files)
    except CheckpointError:
        return  # Its user names the file.
    found: set[str] = set()
    with suppress(CheckpointError):
        both = _Combined(new, old, frozenset(staying))
        layout = choose_files(both, None)
        found = set(layout.files) if set(layout.files) - wanted <= set(layout.spare) else set()
    if not wanted <= found:
        raise UsageError(
            f"{old} also holds {quote_some(weights)}, beside which a load would not find the new "
            "model; give another output, or move those files away"
        )
    for name in weights:
        if name in found or has_model_stem(name):
            yield Note("warning", str(old), f"{quote(name)} is kept, and is not of the new model")


@dataclass(frozen=True)
class _Combined(LocalFolder):
    """The folder as it will be."""

    earlier: Path
    staying: frozenset[str]

    def names(self) -> list[str]:
        return sorted({*super().names(), *self.staying})

    def file(self, name: str) -> LocalFile:
        return LocalFile.at((self.earlier if name in self.staying else self.path) / name)


def replace_files(plan: Overwrite, draft: Path, target: Path, earlier: Path) -> None:
    """Move the old model's files to the new folder `earlier`, and the draft's to `target`.

    The old weights go first and the new ones come last, so no load mixes them or their configs.
    """

    def holds_weights(path: Path) -> bool:
        return path.name.endswith((*weight_suffixes(), ".index.json")) or (draft / path).is_dir()

    leaving = sorted(plan.removed, key=holds_weights, reverse=True)
    moves = [(target / path, earlier / path) for path in leaving]
    moves += [(draft / path, target / path) for path in sorted(plan.added, key=holds_weights)]
    earlier.mkdir()
    done = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        earlier.rename(draft / earlier.name)  # Only empty folders are left in it.
        raise
    for folder in sorted({target / path.parent for path in plan.removed} - {target}, reverse=True):
        with suppress(OSError):
            folder.rmdir()  # That of a component which is gone, unless other files are in it.
