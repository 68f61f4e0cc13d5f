"""vLLM's default loader, with our choice of files, our reader, adapters and stricter checks."""

import copy
import os
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import nn
from vllm.config import LoadConfig, get_current_vllm_config_or_none, set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.loader.core.report import LoadReport
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.model_folder import open_folder
from shardload.loader.pipeline import LoadPipeline
from shardload.loader.ranks.agreement import Ranks
from shardload.loader.ranks.groups import ranks_among
from shardload.loader.storage.paths import HubOptions, is_address
from shardload.loader.storage.sources import locate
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
from shardload.serving.vllm.dry_run import Placeholders
from shardload.serving.vllm.layers import VllmLayers

logger = init_logger("vllm.shardload")  # Only loggers below "vllm" reach vLLM's handlers.

Weights = Generator[tuple[str, torch.Tensor], None, None]

_UNTIE = """add --hf-overrides '{"tie_word_embeddings": false}'"""


class ShardloadLoader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        self._options = Options.read(load_config.model_loader_extra_config)
        inherited = copy.copy(load_config)
        inherited.load_format = "hf"
        inherited.model_loader_extra_config = {"enable_weights_track": True}
        super().__init__(inherited)
        self._engine_config = load_config
        self._recorder: CopyRecorder | None = None
        self._reported: set[str] | None = None

    def download_model(self, model_config: Any) -> None:
        self._open(self.Source(model_config.model, model_config.revision), model_config)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        layers = VllmLayers(model_config)
        try:
            with (
                self._pipeline(model, model_config) as pipeline,
                _captured(pipeline, model_config, layers) as self._recorder,
            ):
                super().load_weights(model, model_config)
                layers.reported = self._reported
        finally:
            self._recorder = None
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
        """All ranks check the new weights on placeholders before the model changes."""
        if self._is_torchao() or not options.get("is_checkpoint_format", True):
            super().reload_model(vllm_config, model_config, model, **options)
            return
        with (
            set_current_vllm_config(vllm_config),
            self._pipeline(model, model_config, _ranks_of_the_model()) as pipeline,
        ):
            values = list(self._values(model_config, model))
            _dry_run(pipeline, model_config, values)
        # vLLM fills new tensors and repacks them at once, so each copy reads its slice and waits.
        with CopyRecorder(
            nn.Module(), pipeline.reading(), LoadReport(model_config.model)
        ) as recorder:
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
        self.counter_before_loading_weights = time.perf_counter()
        if self._is_torchao():
            if self._options.adapters:
                raise UsageError("adapters cannot be merged into a torchao checkpoint")
            yield from super().get_all_weights(model_config, model)
        elif self._recorder:
            yield from self._recorder.tensors(self._values(model_config, model))
        else:
            yield from ((name, value.read()) for name, value in self._values(model_config, model))

    def _values(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, LazyTensor]]:
        primary = self.Source(
            model_config.model,
            model_config.revision,
            fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
        for source in (primary, *getattr(model, "secondary_weights", ())):
            base = self._open(source, model_config)
            # A draft model shares the target's options, but the adapters are not meant for it.
            is_target = source is primary and model_config.runner_type != "draft"
            adapters = self._options.adapters if is_target else ()
            checkpoint = with_adapters(base, adapters, self._hub(source))
            # vLLM unties a head that it finds in safetensors, but not one in a torch file.
            if tied and model_config.runner_type == "generate":
                require_true_tie(base, checkpoint, "vLLM", _UNTIE)
            log_notes(logger, checkpoint.notes)
            for name in used_names(base, source.is_unused_weight):
                if not should_skip_weight(name, self.local_expert_ids):
                    yield source.prefix + name, checkpoint[name]

    def _hub(self, source: Any) -> HubOptions:
        return {"revision": source.revision, "cache_dir": self.load_config.download_dir}

    def _open(self, source: Any, model_config: Any) -> Checkpoint:
        name = self._options.source_of(source.model_or_path)
        if source.allow_patterns_overrides or self._ignores_files_of(name):
            return self._open_files_of_vllm(source)
        local = None if is_address(name) else maybe_download_from_modelscope(name, source.revision)
        folder, named = locate(local or name, self._hub(source))
        if source.subfolder:
            folder = folder.subfolder(source.subfolder)
        if named is None and model_config.config_format in ("auto", "mistral"):
            named = mistral_weights(folder)
        try:
            return open_folder(folder, named, name)
        except CheckpointError:
            # To us, several torch files are several models. To vLLM they are the parts of one.
            names = folder.names()
            is_listed = any(name.endswith((".safetensors", ".index.json")) for name in names)
            if not is_listed and sum(name.endswith((".bin", ".pt")) for name in names) > 1:
                with suppress(CheckpointError, RuntimeError):
                    return self._open_files_of_vllm(source)
            raise

    def _ignores_files_of(self, name: str) -> bool:
        """As in vLLM, --ignore-patterns concerns only what is downloaded from the Hub."""
        is_given = self.load_config.ignore_patterns != LoadConfig().ignore_patterns
        return is_given and not is_address(name) and not os.path.exists(name)

    def _open_files_of_vllm(self, source: Any) -> Checkpoint:
        """vLLM chooses the files. Of a model in an object store, it sees only the metadata."""
        path, name = source.model_or_path, self._options.source_of(source.model_or_path)
        patterns = source.allow_patterns_overrides
        _, files, *_ = self._prepare_weights(
            path, source.subfolder, source.revision, source.fall_back_to_pt, patterns
        )
        if name != path:
            files = [f"{name.rstrip('/')}/{os.path.relpath(file, path)}" for file in files]
        return open_files(files, name)


def _dry_run(
    pipeline: LoadPipeline, model_config: Any, values: list[tuple[str, LazyTensor]]
) -> None:
    model: Any = pipeline.model
    layers, placeholders = VllmLayers(model_config, is_reload=True), Placeholders()
    with placeholders.placed_in(model), _captured(pipeline, model_config, layers) as recorder:
        for layer in model.modules():
            layers.absent_parts(layer)  # vLLM then forgets which parts the last reload had.
        layers.reported = model.load_weights(
            placeholders.forgetting(recorder, recorder.tensors(values))
        )


def _captured(
    pipeline: LoadPipeline, model_config: Any, layers: VllmLayers
) -> AbstractContextManager[CopyRecorder]:
    return captured_load(pipeline, layers, logger, quantized=model_config.quantization is not None)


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
