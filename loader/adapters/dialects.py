"""The dialects of adapters, and opening an adapter's files. A new dialect is an entry here."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardload.loader.adapters import esft
from shardload.loader.adapters.edits import Translation
from shardload.loader.adapters.source import (
    PEFT_CONFIG,
    PEFT_FILES,
    Adapter,
    OpenAdapter,
    files_with_suffix,
    refuse_run_folder,
)
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import read_json
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.interpreter import deferred
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.companions import LORA_CONFIGS
from shardload.loader.formats.families import families_of
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.sharded.finding import open_sharded
from shardload.loader.storage.paths import hub_options
from shardload.loader.storage.sources import file_at, locate, open_file

Translate = Callable[[Checkpoint, OpenAdapter], Translation | None]
"""Gets the base and the adapter. None leaves the adapter to the next dialect."""


@dataclass(frozen=True)
class AdapterFiles:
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
    layout: AdapterFiles | None = None


DIALECTS = [
    Dialect(
        claims=lambda adapter: adapter.config_name == esft.ESFT_CONFIG,
        translate=esft.translate,
        layout=AdapterFiles(esft.ESFT_CONFIG, esft.is_config, esft.weight_files),
    ),
]
_PLAIN_LORA: Callable[[Checkpoint, OpenAdapter], Translation] = deferred(
    "shardload.loader.adapters.lora:translate"
)


def config_names() -> list[str]:
    """PEFT's first."""
    return [PEFT_CONFIG, *(each.layout.config_name for each in DIALECTS if each.layout)]


def own_layout(file_name: str, config: Mapping[str, Any]) -> AdapterFiles | None:
    """That of the dialect whose config this is. None for PEFT's."""
    layouts = (dialect.layout for dialect in DIALECTS if dialect.layout)
    return next((e for e in layouts if file_name == e.config_name or e.is_config(config)), None)


def translate(base: Checkpoint, adapter: OpenAdapter) -> Translation:
    """By a dialect that claims the adapter, else by that of the base's family, else as PEFT's."""
    _refuse_ungathered(adapter)
    candidates: list[Translate | None] = [d.translate for d in DIALECTS if d.claims(adapter)]
    candidates += [family.translate_adapter for family in families_of(base)]
    for candidate in filter(None, candidates):
        if translation := candidate(base, adapter):
            return translation
    return _PLAIN_LORA(base, adapter)


_FACTOR = re.compile(r"\.lora_(embedding_)?[AB]\b(?!.*\.bias$)")


def _refuse_ungathered(adapter: OpenAdapter) -> None:
    """ZeRO-3 leaves a parameter empty until it is gathered, and FSDP leaves a flat shard."""
    for key, value in adapter.tensors.items():
        if value.shape == (0,) or (len(value.shape) == 1 and _FACTOR.search(key)):
            raise CheckpointError(
                f"{quote(key)} in {adapter} has the shape {list(value.shape)}: it was saved "
                "without gathering it from the ranks of ZeRO-3 or FSDP. Save the adapter again "
                "from the gathered state dict (in DeepSpeed, set "
                "stage3_gather_16bit_weights_on_model_save)"
            )


_USUAL_FILES = (*PEFT_FILES, "pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin")
_WEIGHT_SUFFIXES = ((".safetensors",), (".bin", ".pt", ".pth", ".ckpt"))
_INSIDE_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/([^/].*)", re.ASCII)


def open_adapter(request: Adapter, hub: Mapping[str, Any]) -> OpenAdapter:
    """`hub` has the options with which the base was opened. Only its revision does not apply."""
    opened: Checkpoint | None
    if isinstance(request.source, Checkpoint):
        opened, folder, named = request.source, request.source.folder, None
    else:
        folder, named = _locate(request.source, request.revision, hub)
        if (opened := open_sharded(folder, named, str(request), None)) is not None:
            folder = opened.folder
    config_file = _config_file(request, folder, named, bool(opened and opened.sharded_as))
    config = read_json(config_file) if config_file else None
    layout = None if config is None else own_layout(os.path.basename(str(config_file)), config)
    if opened is not None:
        parts = [opened]
    elif named not in (None, *config_names()):
        parts = [open_folder(folder, named, str(request))]
    elif layout:
        parts = [
            open_folder(inner, name, str(request)) for inner, name in layout.weight_files(folder)
        ]
    else:
        parts = [open_folder(folder, _weights_file(folder), str(request))]
    files = (*(file for part in parts for file in part.files), *filter(None, [config_file]))
    tensors = _gather(parts, request)
    name = layout.config_name if layout else None if config is None else PEFT_CONFIG
    is_own = not set(config_names()).isdisjoint(folder.names())
    return OpenAdapter(request, tensors, parts[0].metadata, folder, files, config, name, is_own)


def _locate(
    source: str | os.PathLike[str], revision: str | None, hub: Mapping[str, Any]
) -> tuple[Folder, str | None]:
    options = hub_options({**hub, "revision": revision})
    inside = _INSIDE_REPOSITORY.fullmatch(source) if isinstance(source, str) else None
    # A mistyped local path is not sent to the Hub.
    if not inside or os.path.lexists(inside[1].partition("/")[0]) or ".." in inside[2].split("/"):
        return locate(source, options)
    folder, _ = locate(inside[1], options)
    *parents, last = inside[2].rstrip("/").split("/")
    for parent in parents:
        folder = folder.subfolder(parent)
    return (folder, last) if last in folder.names() else (folder.subfolder(last), None)


def _config_file(
    request: Adapter, folder: Folder, named: str | None, is_trainers: bool
) -> ByteSource | None:
    if request.config is not None:
        is_json = re.search(r"(?i)\.json(\?.*)?$", os.fspath(request.config))
        return file_at(request.config) if is_json else None
    found = [name for name in config_names() if name in folder.names()]
    if named in found:
        found = [named]
    if len(found) > 1:
        raise CheckpointError(f"{folder} has both {quote_some(found)}; give the path of one")
    found += [name for name in LORA_CONFIGS if is_trainers and name in folder.names()]
    return open_file(folder, found[0]) if found else None


def _weights_file(folder: Folder) -> str:
    names = folder.names()
    if usual := next((name for name in _USUAL_FILES if name in names), None):
        return usual
    for suffixes in _WEIGHT_SUFFIXES:
        found = [
            name for name in files_with_suffix(folder, suffixes) if name != "training_args.bin"
        ]
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{folder} holds {quote_some(found)}; give the path of the one that is the "
                f"adapter, or if they make one together, put its {' or '.join(config_names()[1:])} "
                "beside them"
            )
    refuse_run_folder(folder)
    content = f"it holds {quote_some(names)}" if names else "it has no files"
    raise CheckpointError(f"{folder} has no adapter weights: {content}")


def _gather(parts: Sequence[Checkpoint], request: Adapter) -> dict[str, LazyTensor]:
    owners: dict[str, Checkpoint] = {}
    problems = [
        f"{quote(name)} is in both {owners[name].files[0]} and {part.files[0]}; keep one"
        for part in parts
        for name in part
        if owners.setdefault(name, part) is not part
    ]
    refuse_if(problems, f"the files of the adapter {request} disagree")
    return {name: part[name] for name, part in owners.items()}
