"""The dialects of adapters. A new one is a module with `translate`, and an entry here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardload.loader.adapters import esft
from shardload.loader.adapters.edits import Translation
from shardload.loader.adapters.filenames import PEFT_CONFIG
from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.deferred import deferred
from shardload.loader.core.files import Folder
from shardload.loader.formats.family import families_of

Translate = Callable[[Checkpoint, OpenAdapter], Translation | None]
"""Gets the base and the adapter. None leaves the adapter to the next dialect."""


@dataclass(frozen=True)
class Layout:
    """The files of a dialect that has a config of its own, rather than PEFT's or none."""

    config_name: str
    is_config: Callable[[Mapping[str, Any]], bool]
    """Recognises the config's content in a file of another name."""
    weight_files: Callable[[Folder], list[tuple[Folder, str]]]
    """The files that make one adapter together."""


@dataclass(frozen=True)
class Dialect:
    claims: Callable[[OpenAdapter], bool]
    """Every adapter is asked, so this imports nothing."""
    translate: Translate
    layout: Layout | None = None


DIALECTS = [
    Dialect(
        claims=lambda adapter: adapter.config_name == esft.ESFT_CONFIG,
        translate=esft.translate,
        layout=Layout(esft.ESFT_CONFIG, esft.is_config, esft.weight_files),
    ),
]
_PLAIN_LORA: Callable[[Checkpoint, OpenAdapter], Translation] = deferred(
    "shardload.loader.adapters.lora:translate"
)


def config_names() -> list[str]:
    """PEFT's first."""
    return [PEFT_CONFIG, *(each.layout.config_name for each in DIALECTS if each.layout)]


def own_layout(file_name: str, config: Mapping[str, Any]) -> Layout | None:
    """That of the dialect whose config this is. None for PEFT's."""
    layouts = (dialect.layout for dialect in DIALECTS if dialect.layout)
    return next((e for e in layouts if file_name == e.config_name or e.is_config(config)), None)


def translate(base: Checkpoint, adapter: OpenAdapter) -> Translation:
    """By a dialect that claims the adapter, else by that of the base's family, else as PEFT's."""
    candidates: list[Translate | None] = [d.translate for d in DIALECTS if d.claims(adapter)]
    candidates += [family.translate_adapter for family in families_of(base)]
    for candidate in filter(None, candidates):
        if translation := candidate(base, adapter):
            return translation
    return _PLAIN_LORA(base, adapter)
