"""vLLM's default loader, with our choice of files, our reader, adapters and stricter checks."""

import copy
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, UsageError, printable, quote, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.damage import ValueCheck
from shardload.loader.engine.reading import Reading
from shardload.loader.foreign.feed import TensorFeed, in_file_order
from shardload.loader.foreign.recorder import WriteRecorder
from shardload.loader.formats import open_checkpoint, open_folder
from shardload.loader.formats.index import has_any, read_index
from shardload.loader.prepare import prepare
from shardload.loader.sources import HubOptions, locate
from shardload.serving.vllm.checks import dropped_biases, missing, oversized, uses_of

logger = init_logger("vllm.shardload")  # Only loggers below "vllm" reach vLLM's handlers.

Weights = Generator[tuple[str, torch.Tensor], None, None]

_OPTIONS = ("adapters", "allow_missing", "allow_values")


class ShardloadLoader(DefaultModelLoader):  # type: ignore[misc]
    """It uses no collective: only some ranks may be loading, as for a draft model."""

    def __init__(self, load_config: Any) -> None:
        options = _read_options(load_config.model_loader_extra_config)
        self._adapters, self._allowed = options["adapters"], options["allow_missing"]
        self._allowed_values = options["allow_values"]
        inherited = copy.copy(load_config)
        inherited.load_format = "hf"
        inherited.model_loader_extra_config = {"enable_weights_track": True}
        super().__init__(inherited)
        self._feed: TensorFeed | None = None
        self._reported: set[str] | None = None

    def download_model(self, model_config: Any) -> None:
        self._open(self.Source(model_config.model, model_config.revision), model_config)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        check = ValueCheck(lambda: uses_of(model, recorder), self._allowed_values)
        reading = Reading(check=check)
        recorder: WriteRecorder = WriteRecorder(
            tensors, reading, quantized=model_config.quantization is not None
        )
        self._feed = recorder.feed
        try:
            with closing(recorder):
                with recorder.loading():
                    super().load_weights(model, model_config)
                recorder.finish(model)
        finally:
            self._feed = None
        reading.judge()
        for name, reason in check.warnings.items():
            logger.warning("%s", printable(f"warning {name}: {reason}"))
        refuse_if(
            [
                *missing(model, model_config, recorder, self._reported, self._allowed),
                *oversized(model, recorder, self._allowed),
                *dropped_biases(model, recorder, self._allowed),
            ],
            f"{model_config.model} does not fit the model; if that is intended, name the "
            'parameters under "allow_missing" in --model-loader-extra-config',
        )

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """vLLM's check, which exempts linear layers, gives way to ours."""
        self._reported = loaded_weights

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Weights:
        if self.load_config.safetensors_load_strategy == "torchao":
            # Only torchao can put its tensor subclasses together again.
            if self._adapters:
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
        adapters = () if model_config.runner_type == "draft" else self._adapters
        self.counter_before_loading_weights = time.perf_counter()
        yield from self._weights(primary, model_config, adapters)
        for source in getattr(model, "secondary_weights", ()):
            yield from self._weights(source, model_config, ())

    def _weights(self, source: Any, model_config: Any, adapters: Sequence[str]) -> Weights:
        base = self._open(source, model_config)
        checkpoint = prepare(base, adapters, dequantize=False, hub=self._hub(source))
        _require_same_model(base, checkpoint)
        _require_true_tie(base, checkpoint, model_config)
        for note in checkpoint.notes:
            log = logger.warning if note.kind == "warning" else logger.info
            log("%s", printable(f"{note.kind.replace('_', ' ')} {note.name}: {note.reason}"))
        # Like vLLM, leave out a file only if all of it is unused.
        is_unused = source.is_unused_weight or (lambda name: False)
        files = {name: {part.file for part in base[name].stored_parts()} for name in base}
        needed = {file for name in base if not is_unused(name) for file in files[name]}
        names = [
            name
            for name in in_file_order(base, base)
            if files[name] <= needed and not should_skip_weight(name, self.local_expert_ids)
        ]
        feed = self._feed or TensorFeed()
        yield from feed.iterate((source.prefix + name, checkpoint[name]) for name in names)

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


def _mistral_weights(folder: Folder) -> str | None:
    """Where vLLM builds the model from Mistral's params.json, it needs Mistral's names too."""
    names = folder.names()
    if "params.json" not in names:
        return None
    whole, index = "consolidated.safetensors", "consolidated.safetensors.index.json"
    if index in names and has_any(folder, read_index(folder, index).values()):
        return index
    return whole if whole in names else None


def _require_same_model(base: Checkpoint, merged: Checkpoint) -> None:
    """vLLM has built its model from the base's config by now."""
    changed = [n for n in merged if n not in base or merged[n].shape != base[n].shape]
    refuse_if(
        [quote(name) for name in changed],
        "the adapters add or resize tensors; write the model with `shardload merge` and serve that",
    )


def _require_true_tie(base: Checkpoint, merged: Checkpoint, model_config: Any) -> None:
    """vLLM unties a head that it finds in safetensors, but skips one in a torch file unread."""
    tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    tie = find_tie(base) if tied and model_config.runner_type == "generate" else None
    if not tie or not tie.head or tie.head not in merged or tie.inputs[0] not in merged:
        return
    head, table = merged[tie.head], merged[tie.inputs[0]]
    if head != table and not torch.equal(head.read(), table.read()):
        raise CheckpointError(
            f"{quote(tie.head)} differs from {quote(tie.inputs[0])}, but vLLM ties them; "
            """add --hf-overrides '{"tie_word_embeddings": false}'"""
        )


def _read_options(given: object) -> dict[str, list[str]]:
    if not isinstance(given, dict) or given.keys() - _OPTIONS:
        raise UsageError(
            f"--model-loader-extra-config is {quote(given)}; for --load-format shardload it is a "
            f"JSON object with the keys {', '.join(_OPTIONS)}"
        )
    options = {}
    for key in _OPTIONS:
        value = given.get(key) or []
        options[key] = [value] if isinstance(value, str) else value
        if not isinstance(options[key], list) or not all(isinstance(v, str) for v in options[key]):
            raise UsageError(f"{quote(key)} is {quote(value)}; give a list of strings")
    return options
