"""ESFT: an adapter that replaces chosen experts, and perhaps the rest of the model, whole."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardload.loader.adapters.edits import Edit, Replacement, Translation
from shardload.loader.adapters.source import OpenAdapter, files_with_suffix
from shardload.loader.adapters.targets import BaseNames, whole_numbers
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings, read_json
from shardload.loader.core.errors import CheckpointError, UsageError, quote, refuse_if
from shardload.loader.core.files import Folder
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.sources import subfolders_of

if TYPE_CHECKING:
    from torch import nn

ESFT_CONFIG = "expert_cfg.json"

_RANK_FOLDERS = "last_checkpoint_ep"
_ROUTED = re.compile(r"layers\.(\d{1,9})\.\w+\.experts\.(\d{1,9})\.")
_STACKED = re.compile(r"(.*\blayers\.\d{1,9}\.\w+\.experts)\.((?:gate_up|gate|up|down)_proj)")
_SHARED = re.compile(r"\.shared_experts?\.")
_FIRST_GENERATION = ("layers.", "embed_tokens.", "norm.")
_COMPUTED_BUFFER = ".rotary_emb."


@dataclass(frozen=True)
class Selection:
    """What an expert_cfg.json says was trained."""

    experts: frozenset[tuple[int, int]]
    """Pairs of a layer and an expert."""
    shared_experts: bool
    non_expert_modules: bool

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> Selection:
        settings = Settings(values)
        if settings.get("experts") is None:
            settings.reject("experts", "it must list the experts of each layer")
        experts: set[tuple[int, int]] = set()
        for layer, ids in settings.section("experts").items():
            ids = [] if ids is None else ids
            is_index = re.fullmatch(r"\s*[0-9]{1,9}\s*", str(layer))
            if is_index and (indices := whole_numbers(ids)) is not None:
                experts.update((int(layer), index) for index in indices)
            else:
                settings.problems.append(
                    f"'experts' maps {quote(layer)} to {quote(ids)}; "
                    "it must map a layer's index to a list of expert ids"
                )
        flags = settings.flag("shared_experts"), settings.flag("non_expert_modules")
        settings.check(origin)
        return cls(frozenset(experts), *flags)

    def selects(self, name: str) -> bool:
        if expert := _expert_of(name):
            return expert in self.experts
        return self.shared_experts if _SHARED.search(name) else self.non_expert_modules

    def unknown_experts(self, names: list[str]) -> list[str]:
        return [
            f"{ESFT_CONFIG} selects expert {expert} of layer {layer}, which the model lacks"
            for layer, expert in sorted(self.experts - set(map(_expert_of, names)))
        ]


def _expert_of(name: str) -> tuple[int, int] | None:
    found = _ROUTED.search(name)
    return (int(found[1]), int(found[2])) if found else None


def is_config(values: Mapping[str, Any]) -> bool:
    return "experts" in values and "peft_type" not in values


def weight_files(folder: Folder) -> list[tuple[Folder, str]]:
    """Expert-parallel training leaves a folder for each rank, which make one adapter together."""
    folders = [folder]
    if not files_with_suffix(folder, (".safetensors",)):
        folders = [
            folder.subfolder(n) for n in subfolders_of(folder) if n.startswith(_RANK_FOLDERS)
        ]
    found = [
        (inner, name) for inner in folders for name in files_with_suffix(inner, (".safetensors",))
    ]
    if not found:
        raise CheckpointError(f"{folder} has no safetensors files to go with its {ESFT_CONFIG}")
    return found


def translate(base: Checkpoint, adapter: OpenAdapter) -> Translation:
    if adapter.request.scale != 1 or adapter.request.alpha is not None:
        raise UsageError(f"{adapter} is ESFT, which replaces weights; it takes no scale or alpha")
    selection = Selection.parse(adapter.config or {}, f"the {ESFT_CONFIG} of {adapter}")
    names, selected = BaseNames(base), list(filter(selection.selects, _unstacked_names(base)))
    result = Translation(problems=selection.unknown_experts(selected))
    wanted = {names.place(name): name for name in selected}
    found: dict[object, str] = {}
    for key, value in adapter.tensors.items():
        name = f"model.{key}" if key.startswith(_FIRST_GENERATION) else key
        target, part = place = names.place(name)
        if target in base and place not in wanted:
            result.problems.append(f"{quote(key)} is not among what {ESFT_CONFIG} selects")
        elif found.setdefault(place, key) != key:
            result.problems.append(f"{quote(key)} and {quote(found[place])} are the same tensor")
        else:
            result.edits.append(Edit(key, target, Replacement(value), part, tied=True))
    # The first generation saved only the trunk, so it has no head.
    headless = any(key.startswith(_FIRST_GENERATION) for key in adapter.tensors)
    result.problems += [
        f"{quote(name)} is missing, though {ESFT_CONFIG} selects it"
        for place, name in wanted.items()
        if place not in found
        and _COMPUTED_BUFFER not in name
        and not (headless and name.endswith("lm_head.weight"))
    ]
    return result


def _unstacked_names(base: Checkpoint) -> Iterator[str]:
    """The names that the base would have with a tensor for each expert."""
    for name, value in base.tensors.items():
        if len(value.shape) != 3 or not (stack := _STACKED.fullmatch(name)):
            yield name
            continue
        for projection in ("gate_proj", "up_proj") if stack[2] == "gate_up_proj" else (stack[2],):
            yield from (f"{stack[1]}.{i}.{projection}.weight" for i in range(value.shape[0]))


def mark_trainable(
    model: nn.Module, config: str | os.PathLike[str] | Mapping[str, Any]
) -> list[str]:
    """Let only the parameters that an ESFT config selects take gradients, and return their names.

    `config` is an expert_cfg.json, its folder or its content. The model must be unsharded and
    have a module for each expert, since part of a stacked parameter cannot be frozen.
    """
    if isinstance(config, Mapping):
        selection = Selection.parse(config, "the ESFT config")
    else:
        path = Path(config).expanduser()
        file = LocalFile.at(path / ESFT_CONFIG if path.is_dir() else path)
        selection = Selection.parse(read_json(file), str(file))
    groups = (vars(module).get("parallel_group") for module in model.modules())
    if any(group is not None and group.size > 1 for group in groups):
        raise UsageError("a sharded model cannot be trained; load it on one rank")
    parameters = dict(model.named_parameters())
    if stacked := next(
        (n for n, p in parameters.items() if ".experts." in n and p.dim() > 2), None
    ):
        raise UsageError(
            f"{quote(stacked)} stacks all experts in one parameter; "
            "ESFT training needs a model with a module for each expert"
        )
    refuse_if(selection.unknown_experts(list(parameters)), "the ESFT config does not fit the model")
    for name, parameter in parameters.items():
        parameter.requires_grad_(selection.selects(name))
    return [name for name, parameter in parameters.items() if parameter.requires_grad]
