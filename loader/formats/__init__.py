"""Opening a checkpoint: from a source to names and lazy tensors, reading headers only."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Unpack

from shardload.loader.core import surgery
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder, refuse_placeholder
from shardload.loader.core.limits import MAX_TENSORS
from shardload.loader.core.patterns import as_patterns, dotted, matches
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor
from shardload.loader.families.cosyvoice import with_speech_config
from shardload.loader.families.flux.mflux import from_mflux
from shardload.loader.formats import safetensors, torch_file
from shardload.loader.formats.layout import Layout, choose_files
from shardload.loader.formats.other import refuse_other_format
from shardload.loader.formats.pipeline import open_pipeline
from shardload.loader.sources import HubOptions, hub_options, locate
from shardload.loader.sources.folder import read_optional_json

Source = str | os.PathLike[str] | Checkpoint


class OpenOptions(HubOptions, total=False):
    """The keywords of every function that takes a source."""

    variant: str | None
    key: str | None
    prefix: str | None
    ignore: str | Iterable[str] | None


@dataclass(frozen=True)
class _Shard:
    file: ByteSource
    tensors: Mapping[str, LazyTensor]
    metadata: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[Note] = ()
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """Why each tensor that is not plain, such as a sparse one, is not among `tensors`."""


def open_checkpoint(source: Source, **options: Unpack[OpenOptions]) -> Checkpoint:
    """Read the headers of a folder, a file or a Hub repository.

    `variant` chooses among files such as model.fp16.safetensors. `key` is the entry of a torch
    file that holds the weights. `prefix` and `ignore` act as `Checkpoint.select` and `ignore`.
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

    if not isinstance(source, Checkpoint):
        checkpoint = _open_files(source, options, is_wanted)
    elif options.get("variant") or options.get("key"):
        raise UsageError("an open checkpoint has no variant or key; give them to open_checkpoint")
    else:
        checkpoint = source
    selected = checkpoint.select(prefix)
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
    return open_folder(folder, named, name, variant=variant, key=key, is_wanted=is_wanted)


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
    """
    layout = choose_files(folder, named, variant or None)
    folder.fetch(layout.files)
    shards, errors = {}, []
    try:
        config = read_optional_json(folder, "config.json")
    except CheckpointError as error:
        errors.append(error)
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
    if len(errors) == 1:
        raise errors[0]
    refuse_if([" ".join(str(error).split()) for error in errors], f"{source} cannot be opened")

    tensors, notes = _merge(shards, layout, source)
    metadata = {k: v for shard in shards.values() for k, v in shard.metadata.items()}
    files = tuple(shard.file for shard in shards.values())
    notes = [*layout.notes, *(note for shard in shards.values() for note in shard.notes), *notes]
    checkpoint = Checkpoint(tensors, source, folder, files, config, metadata, tuple(notes))
    return with_speech_config(from_mflux(checkpoint))


def _read_shard(file: ByteSource, key: str | None, is_wanted: Callable[[str], bool]) -> _Shard:
    """The format is told by content: names such as .tar and .bin say little."""
    start = file.read(0, torch_file.SNIFFED_BYTES)
    refuse_placeholder(file, start)
    refuse_other_format(file, start)
    if not safetensors.is_header(start) and (found := torch_file.read_weights(file, start, key)):
        tensors, notes, unreadable = found
        refuse_if(
            [f"{quote(name)} {cause}" for name, cause in unreadable.items() if is_wanted(name)],
            f"{file} has tensors that cannot be read; to go without them, open it with "
            "--ignore or --prefix (ignore= or prefix= in Python)",
        )
        notes += [Note("skipped", name, f"it {cause}") for name, cause in unreadable.items()]
        return _Shard(file, tensors, notes=notes, unreadable=unreadable)
    shard = _Shard(file, *safetensors.read_header(file))
    if key is not None:
        raise UsageError(f"{file} is a safetensors file, which has no keys; use a prefix instead")
    return shard


def _merge(
    shards: Mapping[str, _Shard], layout: Layout, source: str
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
