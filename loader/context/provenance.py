"""What each loaded model's weights were made from."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.context.changes import Opening, Stamp
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.patterns import as_patterns
from shardload.loader.formats import OpenOptions, Source, open_checkpoint
from shardload.loader.prepare import Adapters, Layout, open_adapters, prepare


@dataclass(frozen=True)
class Provenance:
    """What a model's weights were made from, which a reload compares with what is asked for."""

    base: Checkpoint
    adapters: Sequence[OpenAdapter]
    prepared: Checkpoint
    opening: Opening | None
    allow_missing: Collection[str] = ()
    allow_values: Collection[str] = ()
    stamps: Mapping[str, Stamp] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        source: Source,
        adapters: Adapters,
        options: OpenOptions,
        allow_missing: Collection[str] = (),
        allow_values: Collection[str] = (),
        dequantize: bool = True,
        layout: Layout | None = None,
    ) -> "Provenance":
        base = open_checkpoint(source, **options)
        opened = open_adapters(adapters, options)
        prepared = prepare(base, opened, dequantize=dequantize, layout=layout)
        allowed = as_patterns(allow_missing), as_patterns(allow_values)
        return cls(base, opened, prepared, Opening.of(source, options, base), *allowed)


PROVENANCES: weakref.WeakKeyDictionary[nn.Module, Provenance] = weakref.WeakKeyDictionary()
