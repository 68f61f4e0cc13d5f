"""Opening a checkpoint: from a source to names and lazy tensors, reading headers only."""

import os
from collections.abc import Callable, Iterable
from typing import Unpack

from shardload.loader.core import surgery
from shardload.loader.core.checkpoint import Checkpoint, Source
from shardload.loader.core.errors import UsageError
from shardload.loader.core.patterns import as_patterns, dotted, matches
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.pipeline_folder import open_pipeline
from shardload.loader.sources import HubOptions, hub_options, locate


class OpenOptions(HubOptions, total=False):
    """The keywords of every function that takes a source."""

    variant: str | None
    key: str | None
    prefix: str | None
    ignore: str | Iterable[str] | None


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
