"""Putting a new model in the place of an earlier one, in a folder that may hold other files."""

import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardload.loader.adapters.dialects import config_names
from shardload.loader.adapters.source import PEFT_CONFIG, PEFT_FILES
from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some
from shardload.loader.core.files import Folder
from shardload.loader.core.report import Note
from shardload.loader.formats.companions import TOKENIZER_FILES, DescribedFolder, is_companion
from shardload.loader.formats.components import INDEX, files_in
from shardload.loader.formats.families import all_families
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.formats.weight_files import (
    MODEL_STEMS,
    choose_files,
    has_model_stem,
    usual_names,
    variant_of,
)
from shardload.loader.storage.local import LocalFolder
from shardload.loader.storage.sources import read_optional_json
from shardload.loader.tools.carrying import GENERATE, MODULES, TEMPLATES, module_folders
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
    if incoming:
        plan.notes.extend(rivals(LocalFolder(old), LocalFolder(new), staying))


def is_model_folder(names: list[str]) -> bool:
    """A lone .tar or .bin, as in a folder of downloads, does not make it a model's."""
    weights = [name for name in names if name.endswith(weight_suffixes())]
    has_config = not {"config.json", *config_names()}.isdisjoint(names)
    return INDEX in names or (bool(weights) and (has_config or any(map(has_model_stem, weights))))


def own_files(folder: Folder) -> set[str]:
    """What belongs to the model there. In doubt, a file is the user's."""
    names = folder.names()
    own = {"config.json", INDEX, SUMS_NAME, *TOKENIZER_FILES}
    own.update(n for n in filter(is_companion, names) if n.endswith(".json") or "tokenizer" in n)
    own.update(filter(_USUAL_WEIGHTS.fullmatch, names))
    if str(folder).endswith(f"/{TEMPLATES}"):
        own.update(name for name in names if name.endswith(".jinja"))
    with suppress(CheckpointError):
        layout = choose_files(folder, None)
        if layout.index:
            own.update([layout.index, *(n for n in layout.files if n.endswith(weight_suffixes()))])
        else:
            own.update(set(layout.files).intersection(usual_names()))
        if set(layout.files) <= set(PEFT_FILES):  # The folder is an adapter's.
            own.update([*layout.files, *config_names()])
    return own


def own_folders(folder: Folder) -> set[str]:
    own = {TEMPLATES, *(name for family in all_families() for name in family.subfolders)}
    with suppress(CheckpointError):
        own.update(module_folders(folder) if MODULES in folder.names() else ())
    return own.union(read_optional_json(folder, INDEX) or ())


def rivals(old: Folder, new: Folder, staying: Sequence[str]) -> Iterator[Note]:
    """Refuses files that stay, and that a load could take for the new model's."""
    if files_in(code := old.subfolder(GENERATE)) and not files_in(new.subfolder(GENERATE)):
        raise UsageError(f"transformers would run {code} with the new model; move it away")
    weights = [name for name in staying if name.endswith(weight_suffixes())]
    if not weights:
        return
    try:
        wanted = set(choose_files(new, None).files)
    except CheckpointError:
        return  # Its user names the file.
    found: set[str] = set()
    with suppress(CheckpointError):
        both = DescribedFolder(new, new, {name: (old, name) for name in staying})
        found = set(choose_files(both, None).files)
    # transformers applies an adapter that lies there, and `variant=` would read the old weights.
    adapter = PEFT_FILES if PEFT_CONFIG in staying else ()
    read = [n for n in weights if n in found or n in adapter or variant_of(n)]
    if read or found != wanted:
        raise UsageError(
            f"{old} also holds {quote_some(read or weights)}, beside which a load could get "
            "another model than the new one; give another output, or move those files away"
        )
    for name in filter(has_model_stem, weights):
        yield Note("warning", str(old), f"{quote(name)} is kept, and is not of the new model")


_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


def inherit_access(plan: Overwrite, draft: Path, target: Path) -> None:
    """What is new gets the rights of its namesake, or else those that all replaced files share."""
    replaced = [target / path for path in plan.removed if (target / path).is_file()]
    for path in (*draft.rglob("*"), draft):
        old = target / path.relative_to(draft)
        if old.is_dir() if path.is_dir() else old.is_file():
            _copy_access([old], path)
        elif replaced and path.is_file():
            _copy_access(replaced, path)


def _copy_access(olds: Sequence[Path], new: Path) -> None:
    first, mode, grants = olds[0].stat(), 0o7777 if new.is_dir() else 0o666, set()
    for old in olds:
        mode &= old.stat().st_mode
        grants.add((old.stat().st_gid, *(_attribute(old, name) for name in _ACLS)))
    for owner in (-1, first.st_gid), (first.st_uid, -1):
        with suppress(OSError):  # Only root may give a file away.
            os.chown(new, *owner)
    for name in _ACLS:
        if (acl := _attribute(olds[0], name)) != _attribute(new, name):
            os.setxattr(new, name, acl) if acl else os.removexattr(new, name)
    if len(grants) > 1 or new.stat().st_gid != first.st_gid:
        everyone = mode & mode >> 3 & 0o7  # The group's rights were meant for other people.
        mode = mode & ~0o77 | everyone * 0o11
    if stat.S_IMODE(new.stat().st_mode) != mode:
        new.chmod(mode)


def _attribute(path: Path, name: str) -> bytes | None:
    with suppress(OSError):
        return os.getxattr(path, name)
    return None


_JOURNAL = ".moves.json"


def replace_files(plan: Overwrite, draft: Path, target: Path, earlier: Path) -> None:
    """Move the old model's files to the new folder `earlier`, and the draft's to `target`.

    The old weights go first and the new ones come last, so no load mixes them or their configs.
    `earlier` exists only while that is unfinished, and lists the moves, so that they can be undone.
    """

    def holds_weights(path: Path) -> bool:
        return path.name.endswith((*weight_suffixes(), ".index.json")) or (draft / path).is_dir()

    leaving = sorted(plan.removed, key=holds_weights, reverse=True)
    coming = sorted(plan.added, key=holds_weights)
    hidden = draft / earlier.name
    hidden.mkdir(0o700)
    with (hidden / _JOURNAL).open("x") as journal:
        json.dump([leaving, coming], journal, default=str)
        journal.flush()
        os.fsync(journal.fileno())
    try:
        hidden.rename(earlier)
        for source, destination in _moves(draft, target, earlier):
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
        earlier.rename(hidden)
    except BaseException:
        if earlier.exists():
            _undo(draft, target, earlier)
        raise
    for folder in sorted({target / path.parent for path in plan.removed} - {target}, reverse=True):
        with suppress(OSError):
            folder.rmdir()  # That of a component which is gone, unless other files are in it.


def _moves(draft: Path, target: Path, earlier: Path) -> list[tuple[Path, Path]]:
    leaving, coming = json.loads((earlier / _JOURNAL).read_bytes())
    moves = [(target / path, earlier / path) for path in leaving]
    return moves + [(draft / path, target / path) for path in coming]


def _undo(draft: Path, target: Path, earlier: Path) -> None:
    for source, destination in reversed(_moves(draft, target, earlier)):
        if os.path.lexists(destination) and not os.path.lexists(source):
            destination.rename(source)
    earlier.rename(draft / earlier.name)  # Only the list and empty folders are left in it.


def restore(draft: Path, target: Path, earlier: Path) -> None:
    """Put back the model that a killed writer was replacing, unless anyone has written since."""
    with suppress(FileNotFoundError, PermissionError):
        journal = (earlier / _JOURNAL).stat()
        if journal.st_uid == os.geteuid():  # A list that a stranger left could name any file.
            paths = {path for move in _moves(draft, target, earlier) for path in move}
            if all(p.stat().st_mtime_ns <= journal.st_mtime_ns for p in paths if p.is_file()):
                _undo(draft, target, earlier)
