"""From an engine's source to the tensors for its model: the files, the adapters and the config."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from shardload.loader.adapters.prepare import prepare
from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.capture.records import in_file_order
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.formats.opening import open_checkpoint
from shardload.loader.formats.weight_files import has_any, read_index
from shardload.loader.plan.reloads import attributes_to_follow
from shardload.loader.storage.paths import HubOptions, is_address
from shardload.loader.storage.sources import locate, read_optional_json
from shardload.serving.plugins.loading import Options, log_notes

Values = list[tuple[str, LazyTensor]]

KEEPS_ADAPTERS = (
    "the weights have adapters merged in, which this update would drop; update from files with "
    "the load format shardload, or start the engine without adapters and send merged tensors"
)
_FIRST_LOAD = "_shardload_first_load"


@dataclass(frozen=True)
class _FirstLoad:
    settings: JsonObject | None
    has_adapters: bool


def has_adapters(owner: object) -> bool:
    """The `owner` stands for one model of the engine, in all its loads."""
    first: _FirstLoad | None = vars(owner).get(_FIRST_LOAD)
    return first is not None and first.has_adapters


def require_first_config(owner: object, base: Checkpoint, *, adapted: bool = False) -> None:
    """An engine builds its model once, and reads no config with later weights."""
    config = base.config or read_optional_json(base.folder, "params.json")
    settings = dict(config) if config else None
    # An engine does not dequantize. Its layers keep the scheme that they were built for.
    if settings and isinstance(scheme := settings.get("quantization_config"), dict):
        settings["quantization"] = {key: value for key, value in scheme.items() if key != "meta"}
    first = vars(owner).setdefault(_FIRST_LOAD, _FirstLoad(settings, adapted))
    attributes_to_follow(nn.Module(), replace(base, config=settings), first.settings)


class WeightSources(ABC):
    """For an engine's loader. A `source` is the engine's `DefaultModelLoader.Source`."""

    load_config: Any
    _options: Options
    _logger: logging.Logger
    _how_to_untie: str

    @abstractmethod
    def _path_of(self, source: Any) -> str:
        """Its name, or the folder that the engine has fetched from ModelScope."""

    @abstractmethod
    def _engine_chooses_files(self, source: Any, name: str) -> bool: ...

    @abstractmethod
    def _files_of_engine(self, source: Any) -> Iterable[str]: ...

    @abstractmethod
    def _builds_from_params(self, source: Any, model_config: Any) -> bool:
        """Whether the model is built from Mistral's params.json, if the folder has one."""

    def _open(self, source: Any, model_config: Any) -> Checkpoint:
        name = self._options.source_of(source.model_or_path)
        if source.allow_patterns_overrides or self._engine_chooses_files(source, name):
            return self._open_files_of_engine(source, name)
        folder, named = self._locate(source)
        mistral = None if named else _mistral_weights(folder)
        if mistral and self._builds_from_params(source, model_config):
            named = mistral
        try:
            return open_folder(folder, named, name)
        except CheckpointError:
            # To us, several torch files are several models. To engines they are the parts of one.
            files = folder.names()
            is_listed = any(file.endswith((".safetensors", ".index.json")) for file in files)
            if not is_listed and sum(file.endswith((".bin", ".pt")) for file in files) > 1:
                with suppress(CheckpointError, RuntimeError):
                    return self._open_files_of_engine(source, name)
            raise

    def _values(
        self,
        source: Any,
        model_config: Any,
        owner: object | None,
        *,
        is_draft: bool,
        has_head: bool,
    ) -> Values:
        """In the order of the files. Only a model's primary source has an `owner`."""
        base = self._open(source, model_config)
        # A draft model shares the target's options, but the adapters are not meant for it.
        is_target = owner is not None and not is_draft
        adapters = self._options.adapters if is_target else ()
        if owner is not None:
            require_first_config(owner, base, adapted=bool(adapters))
        merged = prepare(base, adapters, dequantize=False, hub=self._hub(source))
        refuse_if(
            [quote(n) for n in merged if n not in base or merged[n].shape != base[n].shape],
            "the adapters add or resize tensors; serve the output of `shardload merge`",
        )
        if has_head and not is_draft:
            self._require_true_tie(base, merged, model_config)
        log_notes(self._logger, merged.notes)
        return [(name, merged[name]) for name in _used_names(base, self._unused_in(source))]

    def _unused_in(self, source: Any) -> Callable[[str], bool] | None:
        return source.is_unused_weight  # type: ignore[no-any-return]

    def _require_true_tie(self, base: Checkpoint, merged: Checkpoint, model_config: Any) -> None:
        """A model that is built tied skips a stored head unread, whatever the files now say."""
        if not getattr(model_config.hf_config, "tie_word_embeddings", False):
            return
        if getattr(model_config.hf_text_config, "tie_word_embeddings", False):
            base = base.with_config({**(base.config or {}), "tie_word_embeddings": True})
        tie = find_tie(base)
        if not tie or not tie.head or tie.head not in merged or tie.inputs[0] not in merged:
            return
        head, table = merged[tie.head], merged[tie.inputs[0]]
        if head != table and not torch.equal(head.read(), table.read()):
            raise CheckpointError(
                f"{quote(tie.head)} differs from {quote(tie.inputs[0])}, but {self._how_to_untie}"
            )

    def _hub(self, source: Any) -> HubOptions:
        return {"revision": source.revision, "cache_dir": self.load_config.download_dir}

    def _locate(self, source: Any) -> tuple[Folder, str | None]:
        name = self._options.source_of(source.model_or_path)
        folder, named = locate(
            name if is_address(name) else self._path_of(source), self._hub(source)
        )
        subfolder = getattr(source, "subfolder", None)
        return folder.subfolder(subfolder) if subfolder else folder, named

    def _open_files_of_engine(self, source: Any, name: str) -> Checkpoint:
        """Of a model in an object store, the engine sees only the metadata."""
        path, files = source.model_or_path, self._files_of_engine(source)
        if name != path:
            files = [f"{name.rstrip('/')}/{os.path.relpath(file, path)}" for file in files]
        return open_files(files, name)


def _used_names(checkpoint: Checkpoint, is_unused: Callable[[str], bool] | None) -> list[str]:
    """Like the engines, it leaves out a file only if all of it is unused."""
    names = in_file_order(checkpoint, checkpoint)
    if is_unused is None:
        return names
    files = {name: {part.file for part in checkpoint[name].stored_parts()} for name in names}
    needed = {file for name in names if not is_unused(name) for file in files[name]}
    return [name for name in names if files[name] <= needed]


def open_files(paths: Iterable[str], source: str) -> Checkpoint:
    """Files that the engine has chosen, as one checkpoint."""
    first, *others = (open_checkpoint(path) for path in sorted(paths))
    for other in others:
        if twice := first.keys() & other.keys():
            raise CheckpointError(f"{quote(min(twice))} is in two files of {source}; remove one")
        first = first.overlay(other, allow_new=True)
    return first


def _mistral_weights(folder: Folder) -> str | None:
    """A model that is built from Mistral's params.json needs Mistral's names too."""
    names = folder.names()
    if "params.json" not in names:
        return None
    whole, index = "consolidated.safetensors", "consolidated.safetensors.index.json"
    if index in names and has_any(folder, read_index(folder, index).values()):
        return index
    return whole if whole in names else None
