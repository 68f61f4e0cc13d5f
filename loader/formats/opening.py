"""Opening a checkpoint: from a source to names and lazy tensors, reading headers only."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Unpack

from shardload.loader.core import surgery
from shardload.loader.core.checkpoint import Checkpoint, Source
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.files import Folder
from shardload.loader.core.patterns import as_patterns, dotted, matches
from shardload.loader.formats.described import CONFIG, DescribedFolder, described, without_borrowed
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.pipeline import Pipeline
from shardload.loader.formats.pipeline_folder import open_pipeline
from shardload.loader.formats.sharded import open_sharded
from shardload.loader.sources import HubOptions, hub_options, locate
from shardload.loader.sources.fallback import fallback_notes
from shardload.loader.sources.folder import read_optional_json


class OpenOptions(HubOptions, total=False):
    """The keywords of every function that takes a source."""

    config: str | os.PathLike[str] | None
    variant: str | None
    key: str | None
    prefix: str | None
    ignore: str | Iterable[str] | None


def open_checkpoint(source: Source, **options: Unpack[OpenOptions]) -> Checkpoint:
    """Read the headers of a folder, a file or a Hub repository.

    `variant` chooses among files such as model.fp16.safetensors. `key` is the entry of a
    trainer's state that holds the weights. `config` is another folder or Hub id, with the config
    and the tokenizer. `prefix` and `ignore` act as `Checkpoint.select` and `ignore`.
    `revision`, `cache_dir`, `token` and `local_files_only` go to huggingface_hub.
    """
    if unknown := options.keys() - OpenOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    prefix, patterns = options.get("prefix") or "", as_patterns(options.get("ignore") or ())
    stored = dotted(prefix) if prefix else ""

    def is_wanted(name: str) -> bool:
        # People copy names from `inspect`, with the prefix or without it.
        spellings = (name, name.removeprefix(stored))
        return name.startswith(stored) and not any(matches(n, patterns) for n in spellings)

    if isinstance(source, Mapping | Iterator) and not isinstance(source, Checkpoint):
        raise UsageError("tensors in memory are a source only for load_model and reload")
    if not isinstance(source, Checkpoint):
        checkpoint = _open_files(source, options, is_wanted)
    elif options.get("variant") or options.get("key"):
        raise UsageError("an open checkpoint has no variant or key; give them to open_checkpoint")
    else:
        checkpoint = source
    selected = checkpoint.select(prefix)
    # These bring a config that comes from no config.json in their folder.
    if checkpoint is source or checkpoint.export or isinstance(checkpoint, Pipeline):
        selected = _with_config_from(selected, options)
    if isinstance(folder := selected.folder, DescribedFolder):
        stale = [*fallback_notes(without_borrowed(folder)), *fallback_notes(folder.home)]
        notes = (*selected.notes, *(note for note in stale if note not in selected.notes))
        selected = dataclasses.replace(selected, notes=notes)
    if not patterns:
        return selected
    return surgery.without(selected, {name for name in selected if not is_wanted(stored + name)})


def _open_files(
    source: str | os.PathLike[str], options: OpenOptions, is_wanted: Callable[[str], bool]
) -> Checkpoint:
    folder, named = locate(source, hub_options(options))
    name = os.fspath(source)
    pipeline = open_pipeline(folder, named, name, options)
    if pipeline is not None:
        return pipeline
    variant, key = options.get("variant"), options.get("key")
    folder = _described(folder, options)  # Before the files are read: families go by the config.
    sharded = open_sharded(folder, named, name, key)
    if sharded is not None:
        return sharded
    return open_folder(folder, named, name, variant=variant, key=key, is_wanted=is_wanted)


def _described(folder: Folder, options: OpenOptions) -> Folder:
    """With the config and the tokenizer that the option `config` names."""
    if (config := options.get("config")) is None:
        return folder
    if not isinstance(config, str | os.PathLike):
        raise UsageError("config is a folder or a Hub id; for a dict, use Checkpoint.with_config")
    home, named = locate(config, hub_options({**options, "revision": None}))
    if not named and CONFIG not in home.names():
        raise CheckpointError(
            f"{quote(os.fspath(config))} has no {CONFIG}; "
            "give the folder or the Hub id of the model that was trained"
        )
    return described(folder, [home, folder], named or CONFIG)


def _with_config_from(checkpoint: Checkpoint, options: OpenOptions) -> Checkpoint:
    if options.get("config") is None:
        return checkpoint
    if isinstance(checkpoint, Pipeline):
        raise UsageError(
            f"{checkpoint.source} is a pipeline, which has a config for each component; "
            "to use another config, choose one with --prefix (prefix= in Python)"
        )
    folder = _described(checkpoint.folder, options)
    return dataclasses.replace(checkpoint, folder=folder, config=read_optional_json(folder, CONFIG))
