"""The files of one model, read and put together as one checkpoint."""

import dataclasses
from collections.abc import Callable, Mapping

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder, InMemory
from shardload.loader.core.limits import MAX_TENSORS
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.formats.family import families_of, opened_by_families
from shardload.loader.formats.layout import Layout, choose_files
from shardload.loader.formats.registry import read_file
from shardload.loader.formats.shard import Shard
from shardload.loader.sources.fallback import fallback_notes
from shardload.loader.sources.folder import is_on_disk, read_optional_json

_UNSEEN = Stored(InMemory("a shard that was not fetched", memoryview(b"")), 0, (0,), (1,), FLOAT32)


def open_folder(
    folder: Folder,
    named: str | None,
    source: str,
    *,
    variant: str | None = None,
    key: str | None = None,
    is_wanted: Callable[[str], bool] = lambda _: True,
) -> Checkpoint:
    """The checkpoint in `folder`, or in its file `named`. Messages call it `source`.

    A tensor that cannot be read is refused if its name `is_wanted`, and is else left out.
    A shard without such names is not fetched, and the caller must drop its names.
    """
    layout = choose_files(folder, named, variant or None)
    layout, unseen = _without_needless_shards(folder, layout, is_wanted)
    folder.fetch(layout.files)
    shards, errors = {}, []
    count = 0
    for name in layout.files:
        try:
            shards[name] = _read_shard(folder.file(name), key, is_wanted)
        except CheckpointError as error:
            errors.append(error)
            continue
        count += len(shards[name].tensors)
        if count > MAX_TENSORS:
            raise CheckpointError(f"{source} has more tensors than the limit of {MAX_TENSORS:,}")
    assemblies = [shard.assembly for shard in shards.values() if shard.assembly]
    try:
        config = None if assemblies else read_optional_json(folder, "config.json")
    except CheckpointError as error:
        errors.insert(0, error)
    if len(errors) == 1:
        raise errors[0]
    refuse_if([" ".join(str(error).split()) for error in errors], f"{source} cannot be opened")

    tensors, notes = _merge(shards, layout, source)
    metadata = {k: v for shard in shards.values() for k, v in shard.metadata.items()}
    files = tuple(shard.file for shard in shards.values())
    notes = [*layout.notes, *(note for shard in shards.values() for note in shard.notes), *notes]
    notes += fallback_notes(folder)
    tensors |= dict.fromkeys(unseen, _UNSEEN)
    checkpoint = Checkpoint(tensors, source, folder, files, config, metadata, tuple(notes))
    if assemblies:
        checkpoint = assemblies[0].function(checkpoint, [each.header for each in assemblies])
    if unseen and any(family.on_open for family in families_of(checkpoint)):
        # It may rename tensors, and the user's patterns are about the new names.
        return open_folder(folder, named, source, variant=variant, key=key)
    return opened_by_families(checkpoint)


def _without_needless_shards(
    folder: Folder, layout: Layout, is_wanted: Callable[[str], bool]
) -> tuple[Layout, list[str]]:
    """The layout without the shards that would be downloaded in vain, and the names in those."""
    if layout.owners is None:
        return layout, []
    # One is always read, for the metadata that tells its family.
    needed = {file for name, file in layout.owners.items() if is_wanted(name)} or {layout.files[0]}
    files = [file for file in layout.files if file in needed or is_on_disk(folder, file)]
    if len(files) == len(layout.files):
        return layout, []
    needed.update(files)
    owners = {name: file for name, file in layout.owners.items() if file in needed}
    unseen = [name for name in layout.owners if name not in owners]
    return dataclasses.replace(layout, files=files, owners=owners), unseen


def _read_shard(file: ByteSource, key: str | None, is_wanted: Callable[[str], bool]) -> Shard:
    shard = read_file(file, key)
    refuse_if(
        [f"{quote(name)} {cause}" for name, cause in shard.unreadable.items() if is_wanted(name)],
        f"{file} has tensors that cannot be read; to go without them, open it with "
        "--ignore or --prefix (ignore= or prefix= in Python)",
    )
    skipped = (Note("skipped", name, f"it {cause}") for name, cause in shard.unreadable.items())
    return shard._replace(notes=(*shard.notes, *skipped))


def _merge(
    shards: Mapping[str, Shard], layout: Layout, source: str
) -> tuple[dict[str, LazyTensor], list[Note]]:
    """One tensor for each name. Between two copies only an index can decide."""
    listed = layout.owners or {}
    tensors: dict[str, LazyTensor] = {}
    notes, problems = [], []
    for file_name, shard in shards.items():
        for name, value in shard.tensors.items():
            if listed.get(name, file_name) != file_name:
                reason = f"the copy in {file_name}: the index names {listed[name]}"
                notes.append(Note("skipped", name, reason))
            elif tensors.setdefault(name, value) is not value:
                first = next(other for other in shards if name in shards[other].tensors)
                problems.append(
                    f"{quote(name)} is in both {quote(first)} and {quote(file_name)}, "
                    "and no index decides; give the path of one file, or remove the other"
                )
    problems += [
        f"{quote(name)} is not in {quote(file_name)}, where the index puts it; "
        "the files come from different saves"
        for name, file_name in listed.items()
        if name not in tensors and name not in shards[file_name].unreadable
    ]
    refuse_if(problems, f"the files of {source} disagree")
    return tensors, notes
