"""Whether a folder holds a trainer's pieces or leads to them, and where their config lies."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import decoded
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import Folder, read_whole
from shardload.loader.core.report import Note
from shardload.loader.formats.companions import LORA_CONFIGS, described
from shardload.loader.formats.families import opened_by_families, optional_subfolder
from shardload.loader.formats.registry import SHARDED_FORMATS, ShardedFormat, weight_suffixes
from shardload.loader.formats.weight_files import (
    WEIGHTS_KEY,
    has_model_stem,
    is_trainer_state,
    path_inside,
)
from shardload.loader.quant.methods import with_settings_files
from shardload.loader.storage.local import LocalFolder
from shardload.loader.storage.sources import fallback_notes, open_file, read_optional_json

_MAX_POINTER_BYTES = 1024
_EXPORTED = re.compile(r".*\.(safetensors|gguf)|adapter_model\..*")


def open_sharded(
    folder: Folder, named: str | None, source: str, key: str | None
) -> Checkpoint | None:
    """None for an ordinary checkpoint. One rank's file, if `named`, stands for those of all."""
    for entry, place in _candidates(folder, None if named == "config.json" else named):
        homes = [folder, *_homes_of_config(entry, folder, place)]
        files = described(folder, homes, also=LORA_CONFIGS)
        config = read_optional_json(files, "config.json")
        if (merged := entry.read(place, key, config)) is None:
            continue
        if config:
            config.pop(WEIGHTS_KEY, None)
            config = with_settings_files(config, files, merged.tensors)
        ignored = (Note("ignored_file", name, "not part of the model") for name in _models(place))
        notes = (*merged.notes, *ignored, *fallback_notes(folder))
        checkpoint = Checkpoint(
            merged.tensors, source, files, merged.files, config, {}, notes, sharded_as=entry.name
        )
        return opened_by_families(checkpoint)
    return None


def _candidates(folder: Folder, named: str | None) -> Iterator[tuple[ShardedFormat, Folder]]:
    if named is not None:
        yield from ((entry, folder) for entry in _claiming([named]))
        return
    # A model that the trainer has put together itself comes first.
    models = _models(folder)
    if not any(has_model_stem(name) or _EXPORTED.fullmatch(name) for name in models):
        yield from ((entry, folder) for entry in _claiming(folder.names()))
    if not models:
        for entry in SHARDED_FORMATS:
            for place in _subfolders(entry, folder):
                if entry in _claiming(place.names()):
                    yield entry, place


def _claiming(names: Sequence[str]) -> list[ShardedFormat]:
    return [entry for entry in SHARDED_FORMATS if any(re.fullmatch(entry.files, n) for n in names)]


def _models(folder: Folder) -> list[str]:
    """Its files that may be whole models."""
    theirs = "|".join(f"{entry.files}|{entry.bystanders}" for entry in SHARDED_FORMATS)
    weights = (name for name in folder.names() if name.lower().endswith(weight_suffixes()))
    return [
        name
        for name in weights
        if not (name.startswith(".") or is_trainer_state(name) or re.fullmatch(theirs, name))
    ]


def _subfolders(entry: ShardedFormat, folder: Folder) -> Iterator[Folder]:
    if entry.pointer and (name := entry.pointer[0]) in folder.names():
        pointer = open_file(folder, name)
        path = entry.pointer[1].format(decoded(read_whole(pointer, _MAX_POINTER_BYTES)).strip())
        inside = path_inside(folder, path)
        if not inside or (place := optional_subfolder(folder, inside)) is None:
            raise CheckpointError(
                f"{pointer} leads to {quote(path)}, but no such folder with files lies beside it; "
                "give the folder of the step that you want"
            )
        yield place
    if entry.subfolder and (place := optional_subfolder(folder, entry.subfolder)):
        yield place


def _homes_of_config(entry: ShardedFormat, given: Folder, place: Folder) -> Iterator[Folder]:
    if place is not given:
        yield place
    yield from filter(None, (optional_subfolder(place, name) for name in entry.config_subfolders))
    if place is given and (path := place.path) and re.fullmatch(entry.below_config, path.name):
        parent = LocalFolder(path.parent)
        with suppress(CheckpointError):  # It may be closed to us.
            parent.names()
            yield parent
