"""The model's side of a load."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.config import predicting_layers, text_settings
from shardload.loader.core.errors import MAX_INDEX_BYTES, CheckpointError
from shardload.loader.core.files import Folder, read_whole
from shardload.loader.core.names import respelled
from shardload.loader.core.report import LoadReport, Note
from shardload.loader.core.tensors import modules_of
from shardload.loader.formats.components import Pipeline, files_in
from shardload.loader.plan.conversions import converted
from shardload.loader.plan.declarations import transformers_model
from shardload.loader.plan.entries import StateEntries, find_entries
from shardload.loader.plan.experts import with_experts_stacked
from shardload.loader.plan.hooks import through_load_code
from shardload.loader.quant.methods import holds_quantized
from shardload.loader.storage.sources import is_description, open_file, read_optional_json

_BUILD_NOTES = "_shardload_notes"
_GENERATION_CONFIG = "generation_config.json"
_PREDICTING = re.compile(r"((?:.*\.)?layers\.([0-9]{1,9})\.)eh_proj\.")

ToLayout = Callable[[Checkpoint], Checkpoint]


class Loadable(Protocol):
    """All that a load asks of a model. A model defines what it needs; a plain module needs none.

    How single layers are split and fused is theirs to say (entries.py).
    """

    @property
    def loaded_module(self) -> nn.Module:
        """What holds the weights. By default the model itself, but a pipeline is no module."""

    @property
    def base_model_prefix(self) -> str:
        """The child under which a checkpoint of the model without its head belongs, or ""."""

    @property
    def backends(self) -> Mapping[str, str]:
        """For the report: which implementation does each of the model's jobs."""

    load_report: LoadReport | None
    """Set by `from_pretrained`. A reload replaces it, where there is one."""

    def adapt_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the model's names and shapes. It must read nothing.

        transformers' conversions follow it, and then the load hooks of the model's modules.
        """

    def attributes_from(self, checkpoint: Checkpoint) -> dict[str, object] | None:
        """The attributes that the model would have if it were built from `checkpoint`.

        A reload refuses another dataclass under "config", and sets the rest along with the
        weights. Without "config", or with None, it compares the checkpoints' configs instead.
        """

    def explain_mismatch(self, checkpoint: Checkpoint) -> list[str]:
        """Likely causes, such as a setting of the config, to list before a plan's problems."""

    def assemble(self) -> Any:
        """What `from_pretrained` returns once the weights are in. By default the model itself."""


def add_build_notes(module: nn.Module, notes: Iterable[Note]) -> None:
    """The warnings from building a model, or a part of one. Every plan for it repeats them."""
    if notes := tuple(notes):
        vars(module)[_BUILD_NOTES] = vars(module).get(_BUILD_NOTES, ()) + notes


def build_notes(model: nn.Module) -> list[Note]:
    return [note for module in modules_of(model) for note in vars(module).get(_BUILD_NOTES, ())]


def in_layout_of(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """With transformers' conversions, if the model is one of theirs, and its experts stacked."""
    checkpoint = _without_predicting_layers(model, checkpoint)
    if (pretrained := transformers_model(model)) is not None:
        return converted(pretrained, find_entries(model), checkpoint)
    if not isinstance(model, nn.Module):
        return checkpoint

    def spelling() -> dict[str, str]:
        trunk = with_defaults(model).base_model_prefix
        return respelled(checkpoint.tensors, find_entries(model).by_name, trunk, [])

    return with_experts_stacked(model, checkpoint, spelling, is_renamed=False)


def _without_predicting_layers(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """Only speculative decoding runs the layers for multi-token prediction.

    Their first projection tells them from a layer that a wrong config would cut off.
    """
    config = text_settings(checkpoint.config or {})
    depth, count = config.get("num_hidden_layers"), predicting_layers(config)
    if not count or not isinstance(depth, int | float):
        return checkpoint
    found = (_PREDICTING.match(name) for name in checkpoint if "eh_proj" in name)
    layers = tuple(each[1] for each in found if each and depth <= int(each[2]) < depth + count)
    if not layers or any("eh_proj" in name for name, _ in model.named_modules()):
        return checkpoint
    kept = {name: value for name, value in checkpoint.items() if not name.startswith(layers)}
    reason = "part of a layer for multi-token prediction, which the model does not run"
    notes = [Note("skipped", name, reason) for name in checkpoint if name not in kept]
    return derived(checkpoint, kept, notes)


def dequantizes_for(entries: StateEntries) -> bool:
    """Not for a model that holds quantized tensors itself, nor for loaders that may expect them."""
    return not entries.has_foreign and not holds_quantized(entries.by_name)


def with_defaults(model: object, layout: ToLayout | None = None) -> Loadable:
    """Any model, completed with the defaults for what it does not define.

    `layout` stands in for `in_layout_of`.
    """
    return _WithDefaults(model, layout)


class _WithDefaults:
    def __init__(self, model: Any, layout: ToLayout | None) -> None:
        self._model, self._layout = model, layout or functools.partial(in_layout_of, model)

    def _own(self, member: str, default: Any) -> Any:
        return getattr(self._model, member, default)

    @property
    def loaded_module(self) -> Any:
        return self._own("loaded_module", self._model)

    @property
    def base_model_prefix(self) -> Any:
        return self._own("base_model_prefix", "")

    @property
    def backends(self) -> Any:
        return self._own("backends", {})

    @property
    def load_report(self) -> Any:
        return self._own("load_report", None)

    @load_report.setter
    def load_report(self, report: LoadReport | None) -> None:
        self._model.load_report = report

    def adapt_checkpoint(self, checkpoint: Checkpoint) -> Any:
        adapt = self._own("adapt_checkpoint", None)
        checkpoint = self._layout(adapt(checkpoint) if adapt else checkpoint)
        if isinstance(self._model, nn.Module):
            checkpoint = through_load_code(self._model, checkpoint, self.base_model_prefix)
        return checkpoint

    def attributes_from(self, checkpoint: Checkpoint) -> Any:
        read = self._own("attributes_from", None)
        return read(checkpoint) if read else None

    def explain_mismatch(self, checkpoint: Checkpoint) -> Any:
        explain = self._own("explain_mismatch", None)
        return explain(checkpoint) if explain else []

    def assemble(self) -> Any:
        assemble = self._own("assemble", None)
        return assemble() if assemble else self._model


def terms_of(model: nn.Module, checkpoint: Checkpoint) -> dict[str, Any]:
    """What the ranks of a load compare beside their tensors."""
    terms: dict[str, Any] = {
        "config.json": _settings(checkpoint.config),
        "the kind of the sharded layers": _layer_kinds(model),
    }
    if hasattr(model, "text_limits") or hasattr(model, "generation_config"):
        try:
            stated = read_optional_json(checkpoint.folder, _GENERATION_CONFIG)
            terms[_GENERATION_CONFIG] = _settings(stated)
        except CheckpointError:  # Whatever uses the file refuses it.
            terms[_GENERATION_CONFIG] = "unreadable"
    if isinstance(checkpoint, Pipeline):  # Each rank runs its tokenizers.
        terms |= {n: _digests(checkpoint.folder.subfolder(n)) for n in checkpoint.weightless}
    return terms


def _settings(config: dict[str, Any] | None) -> dict[str, Any] | None:
    """Without the keys that say where a copy came from, rather than what it is."""
    if config is None:
        return None
    return {
        k: v for k, v in config.items() if not k.startswith("_") and k != "transformers_version"
    }


def _layer_kinds(model: nn.Module) -> set[str]:
    """For a model that the caller built, whose options no load has seen."""
    return {
        f"{type(layer).__name__}({parameter.dtype}{', expert_parallel' * by_expert})"
        for layer in modules_of(model)
        if "parallel_group" in vars(layer)
        for by_expert in [bool(vars(layer).get("expert_parallel"))]
        for parameter in layer.parameters(recurse=False)
    }


def _digests(folder: Folder) -> dict[str, str]:
    names = [name for name in files_in(folder) if is_description(name) and name[0] != "."]
    contents = (read_whole(open_file(folder, name), MAX_INDEX_BYTES) for name in names)
    digests = (hashlib.sha256(content).hexdigest()[:12] for content in contents)
    return dict(zip(names, digests, strict=True))
