"""vLLM's default loader, with our choice of files, our reader, adapters and stricter checks."""

import copy
import time
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.files import Folder
from shardload.loader.foreign.driver import Driver
from shardload.loader.foreign.feed import in_file_order
from shardload.loader.foreign.plugins import (
    Options,
    driven_load,
    log_notes,
    require_true_tie,
    with_adapters,
)
from shardload.loader.formats import open_checkpoint, open_folder
from shardload.loader.formats.index import has_any, read_index
from shardload.loader.sources import HubOptions, locate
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
        self._driver: Driver | None = None
        self._reported: set[str] | None = None

    def download_model(self, model_config: Any) -> None:
        self._open(self.Source(model_config.model, model_config.revision), model_config)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        layers = VllmLayers(model_config)
        try:
            with driven_load(
                model,
                model_config.model,
                layers,
                self._options,
                logger,
                quantized=model_config.quantization is not None,
                neighbours=_ranks_on_this_machine(),
            ) as self._driver:
                super().load_weights(model, model_config)
                layers.reported = self._reported
        finally:
            self._driver = None

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """vLLM's check, which exempts linear layers, gives way to ours."""
        self._reported = loaded_weights

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Weights:
        if self.load_config.safetensors_load_strategy == "torchao":
            # Only torchao can put its tensor subclasses together again.
            if self._options.adapters:
                raise UsageError("adapters cannot be merged into a torchao checkpoint")
            yield from super().get_all_weights(model_config, model)
            return
        primary = self.Source(
            model_config.model,
            model_config.revision,
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        # A draft model shares the target's options, but the adapters are not meant for it.
        adapters = () if model_config.runner_type == "draft" else self._options.adapters
        self.counter_before_loading_weights = time.perf_counter()
        yield from self._weights(primary, model_config, adapters)
        for source in getattr(model, "secondary_weights", ()):
            yield from self._weights(source, model_config, ())

    def _weights(self, source: Any, model_config: Any, adapters: Sequence[str]) -> Weights:
        base = self._open(source, model_config)
        checkpoint = with_adapters(base, adapters, self._hub(source))
        tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
        # vLLM unties a head that it finds in safetensors, but not one in a torch file.
        if tied and model_config.runner_type == "generate":
            require_true_tie(base, checkpoint, "vLLM", _UNTIE)
        log_notes(logger, checkpoint.notes)
        # Like vLLM, leave out a file only if all of it is unused.
        is_unused = source.is_unused_weight or (lambda name: False)
        files = {name: {part.file for part in base[name].stored_parts()} for name in base}
        needed = {file for name in base if not is_unused(name) for file in files[name]}
        names = [
            name
            for name in in_file_order(base, base)
            if files[name] <= needed and not should_skip_weight(name, self.local_expert_ids)
        ]
        values = ((source.prefix + name, checkpoint[name]) for name in names)
        if self._driver:
            yield from self._driver.tensors(values)
        else:
            yield from ((name, value.read()) for name, value in values)

    def _hub(self, source: Any) -> HubOptions:
        return {"revision": source.revision, "cache_dir": self.load_config.download_dir}

    def _open(self, source: Any, model_config: Any) -> Checkpoint:
        name = source.model_or_path
        local = maybe_download_from_modelscope(name, source.revision)
        folder, named = locate(local or name, self._hub(source))
        if source.subfolder:
            folder = folder.subfolder(source.subfolder)
        if patterns := source.allow_patterns_overrides:
            return self._open_matching(source, patterns)
        if named is None and model_config.config_format in ("auto", "mistral"):
            named = _mistral_weights(folder)
        return open_folder(folder, named, name)

    def _open_matching(self, source: Any, patterns: list[str]) -> Checkpoint:
        """The model names its files itself, by patterns that vLLM resolves."""
        name = source.model_or_path
        _, paths, *_ = self._prepare_weights(
            name, source.subfolder, source.revision, source.fall_back_to_pt, patterns
        )
        first, *others = (open_checkpoint(path) for path in sorted(paths))
        for other in others:
            if twice := first.keys() & other.keys():
                raise CheckpointError(f"{quote(min(twice))} is in two files of {name}; remove one")
            first = first.overlay(other, allow_new=True)
        return first


def _ranks_on_this_machine() -> int:
    if (config := get_current_vllm_config_or_none()) is None:
        return 1
    parallel = config.parallel_config
    return int(parallel.local_world_size * max(parallel.data_parallel_size_local, 1))


def _mistral_weights(folder: Folder) -> str | None:
    """Where vLLM builds the model from Mistral's params.json, it needs Mistral's names too."""
    names = folder.names()
    if "params.json" not in names:
        return None
    whole, index = "consolidated.safetensors", "consolidated.safetensors.index.json"
    if index in names and has_any(folder, read_index(folder, index).values()):
        return index
    return whole if whole in names else None
