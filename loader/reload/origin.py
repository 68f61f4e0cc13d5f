"""Opening what a reload is to give the model."""

import functools

from torch import nn

from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.context.changes import Opening
from shardload.loader.context.lifetime import Load
from shardload.loader.context.provenance import Provenance
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.names import is_head
from shardload.loader.core.surgery import derived
from shardload.loader.formats import OpenOptions, Source, open_checkpoint
from shardload.loader.planning.entries import StateEntries
from shardload.loader.planning.model import in_layout_of
from shardload.loader.prepare import Adapters, open_adapters, prepare
from shardload.loader.quantized import holds_quantized
from shardload.loader.received import Sender, receive
from shardload.loader.reload.partial import among_the_rest, standing_adapters
from shardload.loader.sources.fallback import refusing_fallbacks


@refusing_fallbacks()
def open_origin(
    load: Load,
    source: Source | Sender,
    adapters: Adapters,
    options: OpenOptions,
    model: nn.Module,
    entries: StateEntries,
    old: Provenance | None,
    partial: bool,
) -> Provenance:
    opened = open_adapters(adapters, options)
    if partial:
        opened = list(standing_adapters(opened, old))
    if isinstance(source, Sender):
        source = receive(load, source, model, entries, opened, options, partial)
    opening: Opening | None
    if old and old.opening and old.opening.repeats(source, options, old.base):
        base, opening = old.base, old.opening
    else:
        base = open_checkpoint(source, **options)
        opening = Opening.of(source, options, base)
    if partial:
        prepared = among_the_rest(base, model, entries, old)
    else:
        dequantize = not holds_quantized(entries.by_name)
        layout = functools.partial(in_layout_of, model)
        prepared = prepare(base, opened, dequantize=dequantize, layout=layout)
        prepared = _with_own_head(prepared, entries)
    allowed = (old.allow_missing, old.allow_values) if old else ((), ())
    return Provenance(base, opened, prepared, opening, *allowed)


def _with_own_head(checkpoint: Checkpoint, entries: StateEntries) -> Checkpoint:
    """A head that an adapter has untied keeps its memory, so a tied table must fill both."""
    heads = [
        group[0].name for group in entries.ties() if len(group) == 1 and is_head(group[0].name)
    ]
    if all(name in checkpoint for name in heads):
        return checkpoint
    tie = find_tie(checkpoint)
    if tie is None or tie.head not in heads:
        return checkpoint
    return derived(checkpoint, {tie.head: tie.stored, **checkpoint.tensors})
