"""All that the plugins of engines share: options, adapters, the driven load and its checks.

Nothing here uses a collective, since only some ranks may be loading, as for a draft model.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import nn

from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, printable, quote, refuse_if
from shardload.loader.core.report import LoadReport, Note
from shardload.loader.damage import ValueCheck
from shardload.loader.engine.reading import Reading, reader_threads
from shardload.loader.foreign.checks import Layers, misfits, uses_of
from shardload.loader.foreign.driver import Driver
from shardload.loader.prepare import prepare
from shardload.loader.system.launch import ranks_on_this_machine

_FLAG = "--model-loader-extra-config"


@dataclass(frozen=True)
class Options:
    adapters: Sequence[str] = ()
    allow_missing: Sequence[str] = ()
    allow_values: Sequence[str] = ()

    @classmethod
    def read(cls, given: object) -> Self:
        """From the engine's JSON."""
        keys = [option.name for option in fields(cls)]
        if not isinstance(given, dict) or given.keys() - keys:
            raise UsageError(
                f"{_FLAG} is {quote(given)}; for --load-format shardload it is a "
                f"JSON object with the keys {', '.join(keys)}"
            )
        options = {}
        for key in keys:
            value = given.get(key) or []
            options[key] = listed = [value] if isinstance(value, str) else value
            if not isinstance(listed, list) or not all(isinstance(v, str) for v in listed):
                raise UsageError(f"{quote(key)} is {quote(value)}; give a list of strings")
        return cls(**options)


@contextmanager
def driven_load(
    model: nn.Module,
    source: str,
    layers: Layers,
    options: Options,
    logger: logging.Logger,
    *,
    quantized: bool,
    neighbours: int = 1,
) -> Iterator[Driver]:
    """Run the engine's loaders in this block, on `driver.tensors(...)`. Its end checks the model.

    `neighbours` is the number of ranks on this machine, this one included.
    """
    check = ValueCheck(lambda: uses_of(model, driver), options.allow_values)
    reading = Reading(reader_threads(neighbours), ranks_on_this_machine(neighbours) == 1, check)
    report = LoadReport(source)
    driver: Driver = Driver(model, reading, report, quantized=quantized)
    with report.timing("move"), driver, driver.watching():
        yield driver
    with report.timing("check"):
        reading.judge()
        report.notes += [Note("warning", *warning) for warning in check.warnings.items()]
        log_notes(logger, report.notes)
        refuse_if(
            misfits(model, driver, layers, options.allow_missing),
            f"{source} does not fit the model; if that is intended, name the parameters under "
            f'"allow_missing" in {_FLAG}',
        )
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
