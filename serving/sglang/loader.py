"""SGLang's default loader, with our choice of files, our reader, adapters and stricter checks."""

import copy
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.hf_transformers.mistral_utils import is_mistral_native_checkpoint
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.weight_utils import (
    RUNAI_STREAMER_TENSOR_ATTR,
    maybe_add_mtp_safetensors,
)
from sglang.srt.runtime_context import get_model, get_parallel
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError
from shardload.loader.ranks.groups import ranks_among
from shardload.serving.plugins.hooks import LOAD_FORMAT
from shardload.serving.plugins.loading import (
    Options,
    captured_load,
    engine_pipeline,
    fed_to_engine,
)
from shardload.serving.plugins.weights import (
    KEEPS_ADAPTERS,
    Values,
    WeightSources,
    has_adapters,
    open_files,
)
from shardload.serving.sglang.layers import NEVER_STORED, SglangLayers

logger = logging.getLogger("sglang.shardload")

Weights = Iterator[tuple[str, torch.Tensor]]
Outcome = tuple[bool, str]


class ShardloadLoader(WeightSources, DefaultModelLoader):  # type: ignore[misc]
    _logger = logger
    _how_to_untie = (
        "SGLang ties them; start it with "
        """--json-model-override-args '{"tie_word_embeddings": false}'"""
    )

    def __init__(self, load_config: Any) -> None:
        given, server = load_config.model_loader_extra_config, get_model()
        if not given and server.load_format == LOAD_FORMAT:  # An update from disk comes without.
            given = server.model_loader_extra_config
        self._options = Options.read(json.loads(given) if isinstance(given, str) else given or {})
        super().__init__(load_config)
        self._feed: Callable[[Values], Weights] | None = None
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
        values = [self._values_of(source, is_primary=source is sources[0]) for source in sources]
        return self._tensors([pair for each in values for pair in each])

    def _get_weights_iterator(self, source: Any) -> Weights:
        """SGLang calls this for an update from disk, on all ranks of a pipeline stage."""
        self._model_config = source.model_config
        self._update = self._tensors(self._values_of(source, is_primary=True))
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
        layers = SglangLayers(config, is_partial=is_partial)
        quantized = config.quantization is not None
        try:
            with pipeline, captured_load(pipeline, layers, logger, quantized=quantized) as recorder:
                self._feed = functools.partial(fed_to_engine, model, layers, recorder=recorder)
                self.load_weights_only(
                    model, weights, target_device, validate_complete=not is_partial
                )
        finally:
            self._feed = self._update = None
        self.postprocess_weights(model, target_device)

    def _tensors(self, values: Values) -> Weights:
        tensors = self._feed(values) if self._feed else ((n, value.read()) for n, value in values)
        for name, tensor in tensors:
            # SGLang then copies it on this thread, where the recorder sees the copy.
            setattr(tensor, RUNAI_STREAMER_TENSOR_ATTR, True)
            yield name, tensor
            del tensor  # One that is still held at the end of a load is read whole.

    def _values_of(self, source: Any, *, is_primary: bool) -> Values:
        config = self._model_config  # It stands for the model, which an update does not name.
        values = self._values(
            source,
            config,
            config if is_primary else None,
            is_draft=config.is_draft_model,
            has_head=is_primary and config.is_generation,
        )
        if (draft := self.load_config.draft_model_idx) is not None:
            return list(self._filter_mtp_weights(values, source.prefix, draft))
        return [(source.prefix + name, value) for name, value in values]

    def _unused_in(self, source: Any) -> Callable[[str], bool] | None:
        takes_all = source.prefix or self.load_config.draft_model_idx is not None
        return None if takes_all else super()._unused_in(source)

    def _open(self, source: Any, model_config: Any) -> Checkpoint:
        checkpoint = super()._open(source, model_config)
        folder, name = checkpoint.folder, checkpoint.source
        if folder.path and not source.allow_patterns_overrides and source.model_config:
            paths = [os.path.join(folder.path, Path(str(file)).name) for file in checkpoint.files]
            hf_config = source.model_config.hf_config
            found = maybe_add_mtp_safetensors(paths, str(folder.path), "the index", hf_config)
            if len(found) > len(paths):  # Some releases of GLM leave a file out of their index.
                return checkpoint.overlay(open_files(found[len(paths) :], name), allow_new=True)
        return checkpoint

    def _path_of(self, source: Any) -> str:
        return str(self._maybe_download_from_modelscope(source.model_or_path, source.revision))

    def _builds_from_params(self, source: Any, model_config: Any) -> bool:
        return bool(is_mistral_native_checkpoint(self._path_of(source), source.revision))

    def _engine_chooses_files(self, source: Any, name: str) -> bool:
        return get_model().model_checksum is not None  # SGLang compares their checksums.

    def _files_of_engine(self, source: Any) -> list[str]:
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


def _checked(update: Callable[..., Outcome]) -> Callable[..., Outcome]:
    @functools.wraps(update)
    def method(
        updater: Any,
        model_path: str,
        load_format: str,
        weight_name_filter: Any = None,
        **kwargs: Any,
    ) -> Outcome:
        run = functools.partial(
            update, updater, model_path, load_format, weight_name_filter, **kwargs
        )
        if str(load_format).lower() != LOAD_FORMAT:
            return (False, KEEPS_ADAPTERS) if has_adapters(updater.model_config) else run()
        if weight_name_filter or updater.model_config.is_draft_model or get_parallel().pp_size == 1:
            return run()
        return _after_earlier_stages(run, updater.get_model())

    return method


def _after_earlier_stages(update: Callable[[], Outcome], model: Any) -> Outcome:
    """Stages update in turn, and only the first answers. None may serve a mixture."""
    stages = ranks_among(get_parallel().pp_group.ranks)
    key = f"shardload/update/{stages.store.add(f'shardload/updates/{stages.rank}', 1)}"
    succeeded, message = False, "An earlier pipeline stage has refused the weights."
    try:
        if stages.rank == 0 or stages.store.get(f"{key}/{stages.rank - 1}") == b"True":
            succeeded, message = update()
            if stages.rank and not succeeded:  # With this, SGLang runs no forward pass.
                model._weights_invalid_error = f"Earlier stages have new weights. {message}"
    finally:
        stages.store.set(f"{key}/{stages.rank}", str(succeeded))
    return succeeded, message


def _from_disk_only(rejection: Callable[[Any, str], str | None]) -> Callable[..., str | None]:
    """SGLang's scheduler asks this before any update."""

    def method(updater: Any, op: str) -> str | None:
        if has_adapters(updater.model_config) and op != "update_weights_from_disk":
            return KEEPS_ADAPTERS
        return rejection(updater, op)

    return method


# SGLang also hands our config to its own loader, which reads the LoRAs of --lora-paths.
DefaultModelLoader.__init__ = _with_plain_config(DefaultModelLoader.__init__)
# No other update passes our loader, which merges the adapters.
WeightUpdater.update_weights_from_disk = _checked(WeightUpdater.update_weights_from_disk)
WeightUpdater.load_rejection = _from_disk_only(WeightUpdater.load_rejection)
