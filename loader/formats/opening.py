"""Opening a checkpoint: from a source to names and lazy tensors, reading headers only."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Unpack

from shardload.loader.core.checkpoint import Checkpoint, Source, derived, without
from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.host import naming_limits
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.core.names import as_patterns, dotted, matches
from shardload.loader.core.report import Note
from shardload.loader.formats.companions import CONFIG, DescribedFolder, described, without_borrowed
from shardload.loader.formats.components import (
    CONFIGS,
    INDEX,
    SCHEDULER_CONFIG,
    WEIGHTLESS,
    Pipeline,
    classes_in,
    files_in,
    index_without,
    notes_of,
    source_of,
)
from shardload.loader.formats.families import bare_pipelines, families_of
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.formats.sharded.finding import open_sharded
from shardload.loader.storage.paths import HubOptions, hub_options
from shardload.loader.storage.sources import fallback_notes, locate, read_optional_json


def open_pipeline(
    folder: Folder, named: str | None, source: str, options: Mapping[str, Any]
) -> Checkpoint | None:
    """None if `folder` is an ordinary checkpoint.

    Components that the options `prefix` and `ignore` rule out are neither read nor downloaded.
    """
    if named not in (None, INDEX):
        return None
    index, bare = read_optional_json(folder, INDEX), None
    if index is None:
        bare = next((known for known in bare_pipelines() if known.claims(folder)), None)
        if bare is None:
            return None
        index = bare.index
    classes = classes_in(index, source)
    unwanted = _unwanted(classes, options, source)
    weighted = [n for n in classes if n not in unwanted and not WEIGHTLESS.search(classes[n])]
    if not weighted:
        raise CheckpointError(f"no component of {source} that has weights is left to load")
    parts = _open_components(folder, weighted, source, options)

    notes = [Note("skipped", name, reason) for name, reason in unwanted.items()]
    notes += [
        Note("ignored_file", name, "not in the folder of a component")
        for name in folder.names()
        if name.endswith(weight_suffixes()) and not name.startswith(".")
    ]
    # Where a copy came from is no part of what ranks compare.
    configs = {
        name: part.config and {k: v for k, v in part.config.items() if k != "_name_or_path"}
        for name, part in parts.items()
    }
    absent = set(unwanted)
    for name in sorted(classes.keys() - unwanted - parts.keys()):
        inner = folder.subfolder(name)
        if SCHEDULER_CONFIG in files_in(inner):
            configs[name] = read_optional_json(inner, SCHEDULER_CONFIG)
        elif bare and (inferred := bare.infer_config(name, configs)):
            configs[name] = inferred
        elif bare and not files_in(inner):
            absent.add(name)
            notes.append(Note("warning", name, f"{inner} is missing, so the pipeline has none"))
    return Pipeline(
        {f"{name}.{key}": value for name, part in parts.items() for key, value in part.items()},
        source,
        folder,
        tuple(file for part in parts.values() for file in part.files),
        {**index_without(index, absent), CONFIGS: configs},
        {f"{name}.{k}": v for name, part in parts.items() for k, v in part.metadata.items()},
        (*notes, *(note for name, part in parts.items() for note in notes_of(name, part.notes))),
        exports={name: part.export for name, part in parts.items() if part.export},
        spare_files=tuple(file for part in parts.values() for file in part.spare_files),
    )


def _unwanted(
    classes: Mapping[str, str], options: Mapping[str, Any], source: str
) -> dict[str, str]:
    """The components that the user leaves out, with the reason."""
    if prefix := options.get("prefix"):
        weighted = [name for name, kind in classes.items() if not WEIGHTLESS.search(kind)]
        chosen = prefix.partition(".")[0]
        if chosen not in weighted:
            raise CheckpointError(
                f"no name in {source} starts with {quote(prefix)}; "
                f"its components are {quote_some(weighted)}"
            )
        return {name: f"outside the prefix {dotted(chosen)}" for name in classes if name != chosen}
    patterns = [pattern.removesuffix(".*") for pattern in as_patterns(options.get("ignore") or ())]
    # A glob that fits a component's name need not fit its tensors' names, unless it ends in `*`.
    whole = [p for p in patterns if p.endswith("*") or not re.search(r"[*?[]", p)]
    return {name: "ignored, as asked" for name in classes if matches(name, whole)}


def _open_components(
    folder: Folder, names: list[str], source: str, options: Mapping[str, Any]
) -> dict[str, Checkpoint]:
    listings = {name: files_in(folder.subfolder(name)) for name in names}
    refuse_if(
        [f"{quote(name)} is missing or empty" for name in names if not listings[name]],
        f"{source} lacks components; download or copy them again, or leave them out with ignore",
    )
    variant = options.get("variant")
    mark = re.compile(rf"\.{re.escape(variant or '')}[.-]")
    with_variant = [name for name in names if variant and any(map(mark.search, listings[name]))]
    parts = {}
    for name in names:
        # As in diffusers, a component without the variant has its plain files. If none has it,
        # opening the first one says which variants there are.
        falls_back = bool(with_variant) and name not in with_variant
        part = open_folder(
            folder.subfolder(name),
            None,
            source_of(source, name),
            variant=None if falls_back else variant,
            key=options.get("key"),
        )
        if not part:
            raise CheckpointError(f"{part.source} has no tensors; download or copy it again")
        if falls_back:
            note = Note("skipped", "*", f"it has no {variant} variant, so its plain files are read")
            part = derived(part, part.tensors, [note])
        names_its_class = not {"model_type", "_class_name"}.isdisjoint(part.config or ())
        parts[name] = part if names_its_class else _with_completed_config(part)
    return parts


def _with_completed_config(part: Checkpoint) -> Checkpoint:
    for family in families_of(part):
        if family.complete_config:
            part = family.complete_config(part)
    return part


class OpenOptions(HubOptions, total=False):
    """The keywords of every function that takes a source."""

    config: str | os.PathLike[str] | None
    variant: str | None
    key: str | None
    prefix: str | None
    ignore: str | Iterable[str] | None


@naming_limits()
@gc_paused()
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
    return without(selected, {name for name in selected if not is_wanted(stored + name)})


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
