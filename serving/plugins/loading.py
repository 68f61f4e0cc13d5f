"""The load that the plugins of engines share: its options, the engine's loaders, and the checks.

A first load involves no other rank, since only some may be loading, as for a draft model. New
weights for a running engine are agreed on by all ranks, since each sees only its own part.
"""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import nn

from shardload.loader.capture.coverage import Layers, credit_unseen, mismatches, uses_of
from shardload.loader.capture.experts import ExpertTable, Named
from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.core.errors import UsageError, printable, quote
from shardload.loader.core.report import Note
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
    """Run the engine's loaders in this block, on `fed_to_engine`. Its end checks the model."""
    model, request, report = pipeline.model, pipeline.request, pipeline.report
    report.source = str(request.source)
    heading = (
        f"{report.source} does not fit the model; if that is intended, name the parameters under "
        f'"allow_missing" in {_FLAG}'
    )
    recorder: CopyRecorder
    with pipeline.capture(
        ValueCheck(lambda: uses_of(model, recorder), request.allow_values),
        lambda recorder: mismatches(model, recorder, layers, request.allow_missing),
        heading,
        quantized=quantized,
    ) as recorder:
        with recorder.watching():
            yield recorder
        credit_unseen(model, recorder)
    summary = f"{report.bytes_read / 1e9:.2f} GB in {report.total_seconds:.2f} s"
    logger.info("shardload read %s; %s", summary, printable(report.describe_planned_share()))


def fed_to_engine(
    model: nn.Module, layers: Layers, values: Sequence[Named], recorder: CopyRecorder
) -> Iterator[tuple[str, torch.Tensor]]:
    """What the engine's `load_weights` takes, to fill the whole model."""
    recorder.prefault()
    with torch._C.DisableTorchFunction():
        table = ExpertTable(model, layers, values)
    recorder.expect([value for _, value in values], table.expected_reads())
    return table.tensors(recorder)


def log_notes(logger: logging.Logger, notes: Iterable[Note]) -> None:
    for note in notes:
        log = logger.warning if note.kind == "warning" else logger.info
        log("%s", printable(f"{note.kind.replace('_', ' ')} {note.name}: {note.reason}"))
