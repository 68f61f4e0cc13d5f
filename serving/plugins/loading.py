"""All that the plugins of engines share: options, adapters, the driven load and its checks.

A first load involves no other rank, since only some may be loading, as for a draft model. New
weights for a running engine are agreed on by all ranks, since each sees only its own part.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from shardload.loader.adapters.prepare import prepare
from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.capture.coverage import Layers, mismatches, uses_of
from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.capture.records import in_file_order
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, printable, quote, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.report import Note
from shardload.loader.formats.opening import open_checkpoint
from shardload.loader.formats.weight_files import has_any, read_index
from shardload.loader.pipeline import LoadPipeline, LoadRequest
from shardload.loader.ranks.agreement import Ranks
from shardload.loader.transfer.value_checks import ValueCheck

_FLAG = "--model-loader-extra-config"
_LISTS = ("adapters", "allow_missing", "allow_values")


@dataclass(frozen=True)
class Options:
    adapters: Sequence[str] = ()
    allow_missing: Sequence[str] = ()
    allow_values: Sequence[str] = ()
    addresses: Mapping[str, str] = field(default_factory=dict)
    """The plugin's own: for a folder that has only a model's config, where its weights lie."""

    @classmethod
    def read(cls, given: object) -> Self:
        """From the engine's JSON."""
        if not isinstance(given, dict) or given.keys() - {*_LISTS, "addresses"}:
            raise UsageError(
                f"{_FLAG} is {quote(given)}; for --load-format shardload it is a "
                f"JSON object with the keys {', '.join(_LISTS)}"
            )
        options = {}
        for key in _LISTS:
            value = given.get(key) or []
            options[key] = listed = [value] if isinstance(value, str) else value
            if not isinstance(listed, list) or not all(isinstance(v, str) for v in listed):
                raise UsageError(f"{quote(key)} is {quote(value)}; give a list of strings")
        if not isinstance(addresses := given.get("addresses", {}), dict):
            raise UsageError(f'"addresses" is set by shardload itself; remove it from {_FLAG}')
        return cls(**options, addresses=addresses)

    def source_of(self, model: str) -> str:
        """Where the weights are of what the engine takes for its model."""
        return self.addresses.get(model, model)


def engine_pipeline(
    model: nn.Module,
    source: str,
    options: Options,
    logger: logging.Logger,
    local_world_size: int = 1,
    ranks: Ranks | None = None,
) -> LoadPipeline:
    request = LoadRequest(source, (), {}, options.allow_missing, options.allow_values)
    announce = functools.partial(log_notes, logger)
    return LoadPipeline(request, model, ranks, local_world_size=local_world_size, announce=announce)


@contextmanager
def captured_load(
    pipeline: LoadPipeline, layers: Layers, logger: logging.Logger, *, quantized: bool
) -> Iterator[CopyRecorder]:
    """Run the engine's loaders in this block, on `recorder.tensors`. Its end checks the model."""
    model, request, report = pipeline.model, pipeline.request, pipeline.report
    report.source = str(request.source)
    heading = (
        f"{report.source} does not fit the model; if that is intended, name the parameters under "
        f'"allow_missing" in {_FLAG}'
    )
    recorder: CopyRecorder
    with (
        pipeline.capture(
            ValueCheck(lambda: uses_of(model, recorder), request.allow_values),
            lambda recorder: mismatches(model, recorder, layers, request.allow_missing),
            heading,
            quantized=quantized,
            samples=True,
        ) as recorder,
        recorder.watching(),
    ):
        yield recorder
    summary = f"{report.bytes_read / 1e9:.2f} GB in {report.total_seconds:.2f} s"
    logger.info("shardload read %s; %s", summary, printable(report.describe_planned_share()))


def log_notes(logger: logging.Logger, notes: Iterable[Note]) -> None:
    for note in notes:
        log = logger.warning if note.kind == "warning" else logger.info
        log("%s", printable(f"{note.kind.replace('_', ' ')} {note.name}: {note.reason}"))


def with_adapters(base: Checkpoint, adapters: Sequence[str], hub: Mapping[str, Any]) -> Checkpoint:
    """For a model that the engine has built from the base's config, and that stays quantized."""
    merged = prepare(base, adapters, dequantize=False, hub=hub)
    changed = [n for n in merged if n not in base or merged[n].shape != base[n].shape]
    refuse_if(
        [quote(name) for name in changed],
        "the adapters add or resize tensors; write the model with `shardload merge` and serve that",
    )
    return merged


def require_true_tie(base: Checkpoint, merged: Checkpoint, engine: str, cure: str) -> None:
    """For an engine that will tie the head to the embedding, and skip a stored head unread."""
    tie = find_tie(base)
    if not tie or not tie.head or tie.head not in merged or tie.inputs[0] not in merged:
        return
    head, table = merged[tie.head], merged[tie.inputs[0]]
    if head != table and not torch.equal(head.read(), table.read()):
        raise CheckpointError(
            f"{quote(tie.head)} differs from {quote(tie.inputs[0])}, but {engine} ties them; {cure}"
        )


def used_names(checkpoint: Checkpoint, is_unused: Callable[[str], bool] | None) -> list[str]:
    """In the order of the files. Like the engines, it leaves out a file only if all is unused."""
    names = in_file_order(checkpoint, checkpoint)
    if is_unused is None:
        return names
    files = {name: {part.file for part in checkpoint[name].stored_parts()} for name in names}
    needed = {file for name in names if not is_unused(name) for file in files[name]}
    return [name for name in names if files[name] <= needed]


def open_files(paths: Iterable[str], source: str) -> Checkpoint:
    """Files that the engine has chosen, as one checkpoint."""
    first, *others = (open_checkpoint(path) for path in sorted(paths))
    for other in others:
        if twice := first.keys() & other.keys():
            raise CheckpointError(f"{quote(min(twice))} is in two files of {source}; remove one")
        first = first.overlay(other, allow_new=True)
    return first


def mistral_weights(folder: Folder) -> str | None:
    """A model that is built from Mistral's params.json needs Mistral's names too."""
    names = folder.names()
    if "params.json" not in names:
        return None
    whole, index = "consolidated.safetensors", "consolidated.safetensors.index.json"
    if index in names and has_any(folder, read_index(folder, index).values()):
        return index
    return whole if whole in names else None
