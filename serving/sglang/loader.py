"""SGLang's default loader, with our choice of files, our reader, adapters and stricter checks."""

import copy
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.hf_transformers.mistral_utils import is_mistral_native_checkpoint
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.weight_utils import (
    RUNAI_STREAMER_TENSOR_ATTR,
    maybe_add_mtp_safetensors,
)
from sglang.srt.runtime_context import get_model, get_parallel
from torch import nn

from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.ranks.groups import ranks_among
from shardload.loader.storage.paths import HubOptions
from shardload.loader.storage.sources import locate
from shardload.serving.plugins.hooks import LOAD_FORMAT
from shardload.serving.plugins.loading import (
    Options,
    captured_load,
    engine_pipeline,
    log_notes,
    mistral_weights,
    open_files,
    require_true_tie,
    used_names,
    with_adapters,
)
from shardload.serving.sglang.layers import NEVER_STORED, SglangLayers

logger = logging.getLogger("sglang.shardload")

Weights = Iterator[tuple[str, torch.Tensor]]

_UNTIE = """add --json-model-override-args '{"tie_word_embeddings": false}'"""


class ShardloadLoader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        given, server = load_config.model_loader_extra_config, get_model()
        if not given and server.load_format == LOAD_FORMAT:  # An update from disk comes without.
            given = server.model_loader_extra_config
        self._options = Options.read(json.loads(given) if isinstance(given, str) else given or {})
        super().__init__(load_config)
        self._recorder: CopyRecorder | None = None
        self._model_config: Any = None
        self._update: Weights | None = None

    def load_model(self, *, model_config: Any, device_config: Any) -> Any:
        calibrates = getattr(model_config, "modelopt_quant", None)
        if calibrates or model_config.quantization == "auto-round-int8":
            raise UsageError(
                "ModelOpt and AutoRound quantize with loaders of their own; leave out --load-format"
            )
        return super().load_model(model_config=model_config, device_config=device_config)

    def _get_all_weights(self, model_config: Any, model: nn.Module) -> Weights:
        self._model_config = model_config
        sources = [self.Source.init_new(model_config, model)]
        sources += getattr(model, "secondary_weights", ())
        values = [self._values(source, is_primary=source is sources[0]) for source in sources]
        return (pair for each in values for pair in self._tensors(each))

    def _get_weights_iterator(self, source: Any) -> Weights:
        """SGLang calls this for an update from disk, on all ranks of a pipeline stage."""
        self._model_config = source.model_config
        self._update = self._tensors(self._values(source, is_primary=True))
        return self._update

    def load_weights_and_postprocess(
        self, model: nn.Module, weights: Weights, target_device: torch.device
    ) -> None:
        config, parallel = self._model_config, get_parallel()
        is_update = self._update is not None
        is_partial = is_update and weights is not self._update  # SGLang has put a filter around it.
        tp = parallel.tp_group
        ranks = ranks_among(tp.ranks, tp.cpu_group) if is_update and not is_partial else None
        absent = (*self._options.allow_missing, *NEVER_STORED.get(type(model).__name__, ()))
        pipeline = engine_pipeline(
            model,
            self._options.source_of(config.model_path),
            dataclasses.replace(self._options, allow_missing=absent),
            logger,
            max(1, parallel.tp_size * parallel.pp_size // parallel.nnodes),
            ranks,
        )
        layers = SglangLayers(is_draft=config.is_draft_model, is_partial=is_partial)
        quantized = config.quantization is not None
        try:
            with (
                pipeline,
                captured_load(pipeline, layers, logger, quantized=quantized) as self._recorder,
            ):
                self.load_weights_only(
                    model, weights, target_device, validate_complete=not is_partial
                )
        finally:
            self._recorder = self._update = None
        self.postprocess_weights(model, target_device)

    def _tensors(self, values: Iterable[tuple[str, LazyTensor]]) -> Weights:
        for name, value in values:
            tensor = self._recorder.feed(name, value) if self._recorder else value.read()
            # SGLang then copies it on this thread. On those of its pool, each copy would wait.
            setattr(tensor, RUNAI_STREAMER_TENSOR_ATTR, True)
            yield name, tensor
            del tensor  # One that is still held at the end of a load is read whole.

    def _values(self, source: Any, *, is_primary: bool) -> Iterable[tuple[str, LazyTensor]]:
        config = self._model_config
        hub: HubOptions = {"revision": source.revision, "cache_dir": self.load_config.download_dir}
        base = self._open(source, hub)
        # A draft model shares the target's options, but the adapters are not meant for it.
        is_target = is_primary and not config.is_draft_model
        checkpoint = with_adapters(base, self._options.adapters if is_target else (), hub)
        tied = getattr(config.hf_config, "tie_word_embeddings", False)
        if tied and is_target and config.is_generation:
            require_true_tie(base, checkpoint, "SGLang", _UNTIE)
        log_notes(logger, checkpoint.notes)
        if (draft := self.load_config.draft_model_idx) is not None:
            values = ((name, checkpoint[name]) for name in used_names(base, None))
            return list(self._filter_mtp_weights(values, source.prefix, draft))
        names = used_names(base, None if source.prefix else source.is_unused_weight)
        return [(source.prefix + name, checkpoint[name]) for name in names]

    def _open(self, source: Any, hub: HubOptions) -> Checkpoint:
        path = self._maybe_download_from_modelscope(source.model_or_path, source.revision)
        name = self._options.source_of(path)
        if source.allow_patterns_overrides or get_model().model_checksum is not None:
            return open_files(self._files_of_sglang(source), name)
        folder, named = locate(name, hub)
        if named is None and (mistral := mistral_weights(folder)):
            named = mistral if is_mistral_native_checkpoint(path, source.revision) else None
        checkpoint = open_folder(folder, named, name)
        if folder.path and source.model_config:
            paths = [os.path.join(folder.path, Path(str(file)).name) for file in checkpoint.files]
            hf_config = source.model_config.hf_config
            found = maybe_add_mtp_safetensors(paths, str(folder.path), "the index", hf_config)
            if len(found) > len(paths):  # Some releases of GLM leave a file out of their index.
                return checkpoint.overlay(open_files(found[len(paths) :], name), allow_new=True)
        return checkpoint

    def _files_of_sglang(self, source: Any) -> list[str]:
        """The model names its files itself, or SGLang is to compare their checksums."""
        _, paths, _ = self._prepare_weights(
            source.model_or_path,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
            source.safetensors_index_file,
        )
        return list(paths)


def _with_plain_config(initialise: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def method(loader: Any, load_config: Any) -> None:
        if load_config.load_format is ShardloadLoader:
            load_config = copy.copy(load_config)
            load_config.load_format, load_config.model_loader_extra_config = LoadFormat.AUTO, {}
        initialise(loader, load_config)

    return method


# SGLang also hands our config to its own loader, which reads the LoRAs of --lora-paths.
DefaultModelLoader.__init__ = _with_plain_config(DefaultModelLoader.__init__)
