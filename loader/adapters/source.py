"""Naming an adapter, and finding its files."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some, refuse_if
from shardload.loader.core.files import ByteSource, Folder
from shardload.loader.core.jsonfile import JsonObject, read_json
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats import open_folder
from shardload.loader.formats.tokenizer_files import has_tokenizer
from shardload.loader.sources import hub_options, locate
from shardload.loader.sources.folder import open_file
from shardload.loader.sources.local import LocalFile, LocalFolder

PEFT_CONFIG = "adapter_config.json"
ESFT_CONFIG = "expert_cfg.json"

_USUAL_FILES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_lora_weights.safetensors",
    "pytorch_lora_weights.bin",
)
_WEIGHT_SUFFIXES = ((".safetensors",), (".bin", ".pt", ".pth", ".ckpt"))
_INSIDE_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/([^/].*)", re.ASCII)
_RANK_FOLDERS = "last_checkpoint_ep*"


@dataclass(frozen=True)
class Adapter:
    """An adapter, with what its files do not say."""

    source: str | os.PathLike[str] | Checkpoint
    """A folder, a file, a Hub id, or `owner/repository/path` for a part of a repository."""
    scale: float = 1.0
    """Multiplies what the adapter adds. Tensors that it replaces are taken as they are."""
    _: KW_ONLY
    alpha: float | None = None
    """LoRA's alpha, where the files have none. It overrides the `lora_alpha` of a config."""
    config: str | os.PathLike[str] | None = None
    """A config kept elsewhere: PEFT's, ESFT's, or a YAML file or name such as `r_8_alpha_16`."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike | Checkpoint):
            raise UsageError(f"{quote(self.source)} is no adapter; give a path or a Hub id")
        for name, value in ("scale", self.scale), ("alpha", self.alpha):
            if name == "alpha" and value is None:
                continue
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise UsageError(f"the {name} of {self} is {quote(value)}; give a finite number")

    def __str__(self) -> str:
        return self.source.source if isinstance(self.source, Checkpoint) else os.fspath(self.source)

    @classmethod
    def of(cls, given: "AdapterLike") -> "Adapter":
        """A string may be `PATH:SCALE`, unless a file has that very name."""
        if isinstance(given, Adapter):
            return given
        if not isinstance(given, str) or ":" not in given or os.path.lexists(given):
            return cls(given)
        path, _, suffix = given.strip().rpartition(":")
        try:
            scale = float(suffix)
        except ValueError:
            if os.path.lexists(path):
                raise UsageError(
                    f"{quote(suffix)} in {quote(given)} is no scale; write a number such as 0.5"
                ) from None
            return cls(given)
        return cls(path, scale)


AdapterLike = str | os.PathLike[str] | Checkpoint | Adapter


@dataclass(frozen=True)
class OpenAdapter:
    """The headers and the config of an adapter, as they are now."""

    request: Adapter
    tensors: Mapping[str, LazyTensor]
    metadata: Mapping[str, str]
    folder: Folder
    files: tuple[ByteSource, ...]
    config: JsonObject | None
    """PEFT's or ESFT's JSON file, if there is one."""
    is_esft: bool

    def __str__(self) -> str:
        return str(self.request)


def open_adapter(request: Adapter, hub: Mapping[str, Any]) -> OpenAdapter:
    """`hub` has the options with which the base was opened. Only its revision does not apply."""
    if isinstance(request.source, Checkpoint):
        folder, named = request.source.folder, None
    else:
        folder, named = _locate(request.source, request.revision, hub)
    config_file = _config_file(request, folder, named)
    config = read_json(config_file) if config_file else None
    is_esft = config_file is not None and (
        os.path.basename(str(config_file)) == ESFT_CONFIG or "experts" in (config or {})
    )
    if isinstance(request.source, Checkpoint):
        parts = [request.source]
    elif named not in (None, PEFT_CONFIG, ESFT_CONFIG):
        parts = [open_folder(folder, named, str(request))]
    elif is_esft:
        parts = [open_folder(inner, name, str(request)) for inner, name in _esft_files(folder)]
    else:
        parts = [open_folder(folder, _weights_file(folder), str(request))]
    files = (*(file for part in parts for file in part.files), *filter(None, [config_file]))
    tensors = _gather(parts, request)
    return OpenAdapter(request, tensors, parts[0].metadata, folder, files, config, is_esft)


def tokenizer_folder(base: Checkpoint, adapters: Sequence[OpenAdapter]) -> Folder:
    """Training may add tokens or a chat template, so a tokenizer saved with an adapter wins."""
    for adapter in reversed(adapters):
        names = set(adapter.folder.names())
        if names & {PEFT_CONFIG, ESFT_CONFIG} and has_tokenizer(adapter.folder):
            return adapter.folder
    return base.folder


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


def _config_file(request: Adapter, folder: Folder, named: str | None) -> ByteSource | None:
    if request.config is not None:
        path = Path(os.path.expanduser(request.config))
        return LocalFile.at(path) if path.suffix.lower() == ".json" else None
    found = [name for name in (PEFT_CONFIG, ESFT_CONFIG) if name in folder.names()]
    if named in found:
        found = [named]
    if len(found) > 1:
        raise CheckpointError(f"{folder} has both {quote_some(found)}; give the path of one")
    return open_file(folder, found[0]) if found else None


def _with_suffix(folder: Folder, suffixes: tuple[str, ...]) -> list[str]:
    return [n for n in folder.names() if n.lower().endswith(suffixes) and not n.startswith(".")]


def _weights_file(folder: Folder) -> str:
    names = folder.names()
    if usual := next((name for name in _USUAL_FILES if name in names), None):
        return usual
    for suffixes in _WEIGHT_SUFFIXES:
        found = [name for name in _with_suffix(folder, suffixes) if name != "training_args.bin"]
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{folder} holds {quote_some(found)}; give the path of the one that is the "
                f"adapter, or if they are ESFT's, put {ESFT_CONFIG} beside them"
            )
    content = f"it holds {quote_some(names)}" if names else "it has no files"
    raise CheckpointError(f"{folder} has no adapter weights: {content}")


def _esft_files(folder: Folder) -> list[tuple[Folder, str]]:
    """Expert-parallel training leaves a folder for each rank, which make one adapter together."""
    folders = [folder]
    if folder.path and not _with_suffix(folder, (".safetensors",)):
        folders = [LocalFolder(path) for path in sorted(folder.path.glob(_RANK_FOLDERS))]
    found = [(inner, name) for inner in folders for name in _with_suffix(inner, (".safetensors",))]
    if not found:
        raise CheckpointError(f"{folder} has no safetensors files to go with its {ESFT_CONFIG}")
    return found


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
