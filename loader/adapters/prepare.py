"""The transformations between a checkpoint as it is stored and the weights that a model gets."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardload.loader.adapters.source import (
    Adapter,
    AdapterLike,
    OpenAdapter,
    refuse_adapter_as_model,
    refuse_lora_twice,
    refuse_unapplied_adapter,
)
from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.formats.components import per_component
from shardload.loader.quant.methods import dequantized
from shardload.loader.storage.sources import fallback_notes

MAX_ADAPTERS = 512

Adapters = Sequence[AdapterLike | OpenAdapter]
ToModelLayout = Callable[[Checkpoint], Checkpoint]
"""Gives a checkpoint the names and shapes that its model has in memory."""


def prepare(
    base: Checkpoint,
    adapters: Adapters = (),
    *,
    dequantize: bool = True,
    hub: Mapping[str, Any] | None = None,
    layout: ToModelLayout | None = None,
) -> Checkpoint:
    """Dequantize, then apply the adapters in order. `hub` has the options that opened `base`."""
    checkpoint = in_floats(base) if dequantize else base
    opened = open_adapters(adapters, hub)
    # An adapter is named after the modules that were trained, which need not be the file's names.
    in_memory = layout(checkpoint) if layout and opened else checkpoint
    return adapted_under_either_naming(in_memory, checkpoint, opened)[0]


def in_floats(base: Checkpoint) -> Checkpoint:
    return per_component(base, dequantized)


def adapted_under_either_naming(
    in_memory: Checkpoint, stored: Checkpoint, adapters: Sequence[OpenAdapter]
) -> tuple[Checkpoint, Checkpoint]:
    """The result, and the first of the two checkpoints that the adapters fit."""
    try:
        return adapted(in_memory, adapters), in_memory
    except CheckpointError:
        if in_memory is not stored:
            with suppress(CheckpointError):  # Earlier releases of the model had the file's names.
                return adapted(stored, adapters), stored
        raise


def open_adapters(adapters: Adapters, hub: Mapping[str, Any] | None = None) -> list[OpenAdapter]:
    alone = isinstance(adapters, str | os.PathLike | Checkpoint | Adapter)
    given: Any = [adapters] if alone else adapters or ()
    if len(listed := list(given)) > MAX_ADAPTERS:
        raise UsageError(
            f"{len(listed):,} adapters are given, and the limit is {MAX_ADAPTERS}; "
            "write some of them into the base first, with `shardload merge`"
        )
    if not listed:  # Most loads have none, and import none of their code.
        return []
    from shardload.loader.adapters.dialects import open_adapter

    return [
        each if isinstance(each, OpenAdapter) else open_adapter(Adapter.of(each), hub or {})
        for each in listed
    ]


def adapted(base: Checkpoint, adapters: Sequence[OpenAdapter]) -> Checkpoint:
    refuse_adapter_as_model(base)
    refuse_lora_twice(base, adapters)
    refuse_unapplied_adapter(base, [adapter.folder for adapter in adapters])
    result = base
    if adapters:
        from shardload.loader.adapters.apply import apply
        from shardload.loader.adapters.dialects import translate
        from shardload.loader.quant.input_scales import under_activation_scales

        with_adapters = [(each, translate(base, each)) for each in adapters]
        result = under_activation_scales(base, lambda bare: apply(bare, with_adapters))
    notes = [note for adapter in adapters for note in fallback_notes(adapter.folder)]
    return derived(result, result.tensors, notes) if notes else result
