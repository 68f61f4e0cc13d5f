"""Opening a folder of several components, as diffusers writes them, as one checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.patterns import as_patterns, dotted, matches
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import derived
from shardload.loader.formats.family import bare_pipelines, families_of
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.pipeline import (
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
from shardload.loader.formats.registry import weight_suffixes
from shardload.loader.sources.folder import read_optional_json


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
