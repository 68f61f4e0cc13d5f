"""vLLM's default loader, with our choice of files, our reader, adapters and stricter checks."""

import copy
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from vllm.config import LoadConfig, get_current_vllm_config_or_none, set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import _has_online_quant
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.reload import inplace
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.core.report import LoadReport
from shardload.loader.pipeline import LoadPipeline
from shardload.loader.ranks.agreement import Ranks
from shardload.loader.ranks.groups import ranks_among
from shardload.loader.storage.paths import is_address
from shardload.loader.storage.sources import read_optional_json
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
    require_first_config,
)
from shardload.serving.vllm.dry_run import Placeholders
from shardload.serving.vllm.layers import VllmLayers

logger = init_logger("vllm.shardload")  # Only loggers below "vllm" reach vLLM's handlers.

Weights = Iterator[tuple[str, torch.Tensor]]

_ORIGIN = "_shardload_origin"


class ShardloadLoader(WeightSources, DefaultModelLoader):  # type: ignore[misc]
    _logger = logger
    _how_to_untie = (
        """vLLM ties them; start it with --hf-overrides '{"tie_word_embeddings": false}'"""
    )

    def __init__(self, load_config: Any) -> None:
        self._options = Options.read(load_config.model_loader_extra_config)
        inherited = copy.copy(load_config)
        inherited.load_format = "hf"
        inherited.model_loader_extra_config = {"enable_weights_track": True}
        super().__init__(inherited)
        self._engine_config = load_config
        self._feed: Callable[[Values], Weights] | None = None
        self._reported: set[str] | None = None

    def download_model(self, model_config: Any) -> None:
        self._open(self.Source(model_config.model, model_config.revision), model_config)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        config = get_current_vllm_config_or_none()
        if self._options.adapters and config and config.weight_transfer_config:
            raise UsageError(
                "the tensors that arrive by --weight-transfer-config would drop the adapters; "
                "start without adapters, and send merged tensors"
            )
        layers = VllmLayers(model_config)
        _note_origin(model, model_config)
        if _has_online_quant(model) and not self._is_torchao():
            # vLLM quantizes copies of its own, which hide what a tensor fills.
            with self._pipeline(model, model_config) as pipeline:
                _dry_run(pipeline, model_config, self._all_values(model_config, model))
        try:
            with (
                self._pipeline(model, model_config) as pipeline,
                _captured(pipeline, model_config, layers) as recorder,
            ):
                self._feed = functools.partial(fed_to_engine, model, layers, recorder=recorder)
                super().load_weights(model, model_config)
                layers.reported = self._reported
        finally:
            self._feed = None
        # vLLM notes there that the files are torchao's, for the loader of a reload.
        self._engine_config.safetensors_load_strategy = self.load_config.safetensors_load_strategy

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """vLLM's check, which exempts linear layers, gives way to ours."""
        self._reported = loaded_weights

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: nn.Module, **options: Any
    ) -> None:
        """vLLM has already noted the new path, from which it may later fetch single experts."""
        try:
            self._reload(vllm_config, model_config, model, **options)
        except CheckpointError:
            vars(model_config).update(vars(model).get(_ORIGIN, {}))
            raise
        _note_origin(model, model_config)

    def _reload(
        self, vllm_config: Any, model_config: Any, model: nn.Module, **options: Any
    ) -> None:
        """All ranks check the new weights on placeholders before the model changes."""
        if self._is_torchao() or not options.get("is_checkpoint_format", True):
            weights = self.get_all_weights(model_config, model)
            _reload_tensors(vllm_config, model, weights, options.get("is_checkpoint_format", True))
            return
        with (
            set_current_vllm_config(vllm_config),
            self._pipeline(model, model_config, _ranks_of_the_model()) as pipeline,
        ):
            values = self._all_values(model_config, model)
            _dry_run(pipeline, model_config, values)
        # vLLM counts the elements that each layer gets, so it must see every tensor.
        recorder = CopyRecorder(nn.Module(), pipeline.reading(), LoadReport(model_config.model))
        with recorder:
            recorder.expect([value for _, value in values])
            reload_weights_from_iterator(vllm_config, model, recorder.tensors(values), True)

    def _pipeline(
        self, model: nn.Module, model_config: Any, ranks: Ranks | None = None
    ) -> LoadPipeline:
        source = self._options.source_of(model_config.model)
        return engine_pipeline(
            model, source, self._options, logger, _ranks_on_this_machine(), ranks
        )

    def _is_torchao(self) -> bool:
        """Only torchao can put its tensor subclasses together again."""
        return bool(self.load_config.safetensors_load_strategy == "torchao")

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Weights:
        """Not a generator, so that a reload is refused before vLLM takes the model apart."""
        self.counter_before_loading_weights = time.perf_counter()
        if not self._is_torchao():
            values = self._all_values(model_config, model)
            if self._feed:
                return self._feed(values)
            return ((name, value.read()) for name, value in values)
        if self._options.adapters:
            raise UsageError("adapters cannot be merged into a torchao checkpoint")
        folder, _ = self._locate(self.Source(model_config.model, model_config.revision))
        config = read_optional_json(folder, "config.json")
        require_first_config(model, Checkpoint({}, model_config.model, folder, (), config))
        weights: Weights = super().get_all_weights(model_config, model)
        return weights

    def _all_values(self, model_config: Any, model: nn.Module) -> Values:
        primary = self.Source(
            model_config.model,
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        kind = model_config.runner_type
        return [
            (source.prefix + name, value)
            for source in (primary, *getattr(model, "secondary_weights", ()))
            for name, value in self._values(
                source,
                model_config,
                model if source is primary else None,
                is_draft=kind == "draft",
                has_head=kind == "generate",
            )
            if not should_skip_weight(name, self.local_expert_ids)
        ]

    def _path_of(self, source: Any) -> str:
        path = source.model_or_path
        return str(maybe_download_from_modelscope(path, source.revision) or path)

    def _builds_from_params(self, source: Any, model_config: Any) -> bool:
        return model_config.config_format in ("auto", "mistral")

    def _engine_chooses_files(self, source: Any, name: str) -> bool:
        """As in vLLM, --ignore-patterns concerns only what is downloaded from the Hub."""
        is_given = self.load_config.ignore_patterns != LoadConfig().ignore_patterns
        return is_given and not is_address(name) and not os.path.exists(name)

    def _files_of_engine(self, source: Any) -> list[str]:
        _, files, *_ = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        return list(files)


def _note_origin(model: nn.Module, model_config: Any) -> None:
    fields = ("model", "model_weights", "revision")
    vars(model)[_ORIGIN] = {field: getattr(model_config, field) for field in fields}


def _reload_tensors(vllm_config: Any, model: nn.Module, *arguments: Any, **options: Any) -> None:
    """Tensors that a caller gives to `reload_weights` pass no loader."""
    if has_adapters(model):
        raise UsageError(KEEPS_ADAPTERS)
    reload_weights_from_iterator(vllm_config, model, *arguments, **options)


inplace.reload_weights_from_iterator = _reload_tensors


def _dry_run(pipeline: LoadPipeline, model_config: Any, values: Values) -> None:
    model: Any = pipeline.model
    layers, placeholders = VllmLayers(model_config, is_reload=True), Placeholders()
    with placeholders.placed_in(model), _captured(pipeline, model_config, layers) as recorder:
        for layer in model.modules():
            layers.absent_parts(layer)  # vLLM then forgets which parts the last reload had.
        recorder.expect([value for _, value in values])
        layers.reported = model.load_weights(placeholders.forgetting(recorder.tensors(values)))


def _captured(
    pipeline: LoadPipeline, model_config: Any, layers: VllmLayers
) -> AbstractContextManager[CopyRecorder]:
    is_declared = getattr(model_config.hf_config, "quantization_config", None)
    takes_floats = not is_declared and _has_online_quant(pipeline.model)
    quantized = model_config.quantization is not None and not takes_floats
    return captured_load(pipeline, layers, logger, quantized=quantized)


def _ranks_of_the_model() -> Ranks:
    """The tensor-parallel ranks of all its pipeline stages."""
    tp, pp = get_tp_group(), get_pp_group()
    members = [rank + stage - tp.rank for stage in pp.ranks for rank in tp.ranks]
    return ranks_among(members, tp.cpu_group if pp.world_size == 1 else None)


def _ranks_on_this_machine() -> int:
    if (config := get_current_vllm_config_or_none()) is None:
        return 1
    parallel = config.parallel_config
    return int(parallel.local_world_size * max(parallel.data_parallel_size_local, 1))
