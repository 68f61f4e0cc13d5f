"""The dialects of adapters. A new one is a module with `translate`, and an entry here."""

from collections.abc import Callable
from dataclasses import dataclass

from shardload.loader.adapters.edits import Translation
from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.deferred import deferred
from shardload.loader.formats.family import families_of

Translate = Callable[[Checkpoint, OpenAdapter], Translation | None]
"""Gets the base and the adapter. None leaves the adapter to the next dialect."""


@dataclass(frozen=True)
class Dialect:
    claims: Callable[[OpenAdapter], bool]
    """Every adapter is asked, so this imports nothing."""
    translate: Translate


DIALECTS = [
    Dialect(lambda adapter: adapter.is_esft, deferred("shardload.loader.adapters.esft:translate")),
]
_PLAIN_LORA: Callable[[Checkpoint, OpenAdapter], Translation] = deferred(
    "shardload.loader.adapters.lora:translate"
)


def translate(base: Checkpoint, adapter: OpenAdapter) -> Translation:
    """By a dialect that claims the adapter, else by that of the base's family, else as PEFT's."""
    candidates: list[Translate | None] = [d.translate for d in DIALECTS if d.claims(adapter)]
    candidates += [family.translate_adapter for family in families_of(base)]
    for candidate in filter(None, candidates):
        if translation := candidate(base, adapter):
            return translation
    return _PLAIN_LORA(base, adapter)
