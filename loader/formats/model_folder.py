"""The files of one model, read and put together as one checkpoint."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import JsonObject
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.core.errors import MAX_TENSORS, CheckpointError, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder, InMemory
from shardload.loader.core.names import is_table
from shardload.loader.core.report import Note, NoteKind
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.core.waiting import in_parallel
from shardload.loader.formats.families import families_of, opened_by_families
from shardload.loader.formats.registry import read_file
from shardload.loader.formats.safetensors import counters_in
from shardload.loader.formats.shard import Shard, require_one_step
from shardload.loader.formats.weight_files import WEIGHTS_KEY, Index, WeightFiles, choose_files
from shardload.loader.quant.methods import with_settings_files
from shardload.loader.storage.remote_file import sample_unversioned
from shardload.loader.storage.sources import fallback_notes, is_on_disk, read_optional_json

_SHARDS_AT_ONCE = 16
_IGNORED_AND_WARNED: tuple[NoteKind, ...] = ("ignored_file", "warning")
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
    for name, shard in _read_shards(folder, layout.files, key, is_wanted):
        if isinstance(shard, CheckpointError):
            errors.append(shard)
            continue
        shards[name] = shard
        count += len(shard.tensors)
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

    if config and not layout.is_stated:  # A folder written from this must not name other weights.
        config.pop(WEIGHTS_KEY, None)

    shards, rivals = _without_rivals(shards, layout)
    own = (shard for name, shard in shards.items() if name not in layout.spare)
    require_one_step((shard.file, counters_in(shard.metadata)) for shard in own)
    tensors, notes = _merge(shards, layout, source, config)
    config = config and with_settings_files(config, folder, tensors)
    metadata = {k: v for shard in shards.values() for k, v in shard.metadata.items()}
    files = tuple(shard.file for shard in shards.values())
    notes = [*layout.notes, *(note for shard in shards.values() for note in shard.notes), *notes]
    notes += [*rivals, *fallback_notes(folder)]
    sample_unversioned(files)
    tensors |= dict.fromkeys(unseen, _UNSEEN)
    spare = tuple(shards[name].file for name in layout.spare if name in shards)
    checkpoint = Checkpoint(
        tensors, source, folder, files, config, metadata, tuple(notes), spare_files=spare
    )
    if assemblies:
        checkpoint = assemblies[0].function(checkpoint, [each.header for each in assemblies])
    if unseen and any(family.on_open for family in families_of(checkpoint)):
        # It may rename tensors, and the user's patterns are about the new names.
        return open_folder(folder, named, source, variant=variant, key=key)
    return opened_by_families(checkpoint)


def _without_needless_shards(
    folder: Folder, layout: WeightFiles, is_wanted: Callable[[str], bool]
) -> tuple[WeightFiles, list[str]]:
    """The layout without the shards that would be downloaded in vain, and the names in those."""
    if layout.owners is None or all(is_on_disk(folder, file) for file in layout.files):
        return layout, []
    # One is always read, for the metadata that tells its family.
    needed = {file for name, file in layout.owners.items() if is_wanted(name)} or {layout.files[0]}
    files = [file for file in layout.files if file in needed or is_on_disk(folder, file)]
    if len(files) == len(layout.files):
        return layout, []
    needed.update(files)
    listed = layout.owners.by_file
    owners = Index({file: listed[file] for file in files}, layout.index)
    unseen = [name for file, names in listed.items() if file not in needed for name in names]
    return dataclasses.replace(layout, files=files, owners=owners), unseen


def _read_shards(
    folder: Folder, names: list[str], key: str | None, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, Shard | CheckpointError]]:
    """Those on a server are read several at a time."""

    def read(name: str) -> tuple[str, Shard | CheckpointError]:
        try:
            return name, _read_shard(folder.file(name), key, is_wanted)
        except CheckpointError as error:
            return name, error

    if all(is_on_disk(folder, name) for name in names):
        yield from map(read, names)
        return
    for first in range(0, len(names), _SHARDS_AT_ONCE):
        yield from in_parallel(read, names[first : first + _SHARDS_AT_ONCE], _SHARDS_AT_ONCE)


def _read_shard(file: ByteSource, key: str | None, is_wanted: Callable[[str], bool]) -> Shard:
    shard = read_file(file, key)
    refuse_if(
        [f"{quote(name)} {cause}" for name, cause in shard.unreadable.items() if is_wanted(name)],
        f"{file} has tensors that cannot be read; to go without them, open it with "
        "--ignore or --prefix (ignore= or prefix= in Python)",
    )
    skipped = (Note("skipped", name, f"it {cause}") for name, cause in shard.unreadable.items())
    return shard._replace(notes=(*shard.notes, *skipped))


def _without_rivals(
    shards: dict[str, Shard], layout: WeightFiles
) -> tuple[dict[str, Shard], list[Note]]:
    """A spare file that repeats tensors of the model's own is another version, as an EMA is."""
    own = [shard.tensors for name, shard in shards.items() if name not in layout.spare]
    rivals = [
        name
        for name in layout.spare
        if any(not tensors.keys().isdisjoint(shards[name].tensors) for tensors in own)
    ]
    reason = (
        "it repeats tensors of the model's own file, and is not read; to load it, give its path"
    )
    notes = [Note(kind, name, reason) for name in rivals for kind in _IGNORED_AND_WARNED]
    return {name: shard for name, shard in shards.items() if name not in rivals}, notes


def _merge(
    shards: Mapping[str, Shard], layout: WeightFiles, source: str, config: JsonObject | None
) -> tuple[dict[str, LazyTensor], list[Note]]:
    """One tensor for each name. Between two copies only an index can decide."""
    tensors: dict[str, LazyTensor] = {}
    if layout.owners is None or all(
        file in shards and shards[file].tensors.keys() == set(names)
        for file, names in layout.owners.by_file.items()
    ):
        for shard in shards.values():
            tensors.update(shard.tensors)
        if len(tensors) == sum(len(shard.tensors) for shard in shards.values()):
            return tensors, []  # There is nothing to decide.
    listed, tensors = dict(layout.owners or {}), {}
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
    tied = (config or {}).get("tie_word_embeddings")
    for name, file_name in listed.items():
        if name in tensors or name in shards[file_name].unreadable:
            continue
        if _may_be_tied(name, shards, tied):
            reason = "the index names it, but it is not stored, as is usual for tied weights"
            notes.append(Note("skipped" if tied else "warning", name, reason))
        else:
            problems.append(
                f"{quote(name)} is not in {quote(file_name)}, where the index puts it; "
                "the files come from different saves"
            )
    refuse_if(problems, f"the files of {source} disagree")
    return tensors, notes


def _may_be_tied(name: str, shards: Mapping[str, Shard], tied: object) -> bool:
    """Some writers make the index first, and then drop the second name of a shared tensor."""
    if not is_table(name) or not name.endswith(".weight") or tied is False:
        return False
    return not any(name in shard.tensors for shard in shards.values())
