"""The transformations between a checkpoint as it is stored and the weights that a model gets."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from shardload.loader.adapters.apply import apply
from shardload.loader.adapters.dialects import translate
from shardload.loader.adapters.source import Adapter, AdapterLike, OpenAdapter, open_adapter
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.surgery import derived
from shardload.loader.formats.pipeline import per_component
from shardload.loader.quantized import dequantized
from shardload.loader.sources.fallback import fallback_notes

Adapters = Sequence[AdapterLike | OpenAdapter]


def prepare(
    base: Checkpoint,
    adapters: Adapters = (),
    *,
    dequantize: bool = True,
    hub: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Dequantize, then apply the adapters in order. `hub` has the options that opened `base`."""
    checkpoint = per_component(base, dequantized) if dequantize else base
    return adapted(checkpoint, open_adapters(adapters, hub))


def open_adapters(adapters: Adapters, hub: Mapping[str, Any] | None = None) -> list[OpenAdapter]:
    alone = isinstance(adapters, str | os.PathLike | Checkpoint | Adapter)
    listed: Any = [adapters] if alone else adapters or ()
    return [
        each if isinstance(each, OpenAdapter) else open_adapter(Adapter.of(each), hub or {})
        for each in listed
    ]


def adapted(base: Checkpoint, adapters: Sequence[OpenAdapter]) -> Checkpoint:
    if not adapters:
        return base
    result = apply(base, [(adapter, translate(base, adapter)) for adapter in adapters])
    notes = [note for adapter in adapters for note in fallback_notes(adapter.folder)]
    return derived(result, result.tensors, notes) if notes else result
