"""What becomes of each weight: split as the model's plan says, else gathered, else whole."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardload.parallel.group import ParallelGroup
from shardload.parallel.models.general import experts, layers
from shardload.parallel.models.general.blocks import WHOLE_STYLES, BlockSplit, plan_block
from shardload.parallel.models.general.cuts import Cut, CutLayer, convert
from shardload.parallel.models.general.reading import mentions
from shardload.parallel.models.options import BuildOptions

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
_TAKES_ITS_WEIGHT = r"^self\.weight$|^self\.weight\.(?!dtype$|device$|T$)"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Module)

Owners = Mapping[torch.Tensor, list[tuple[nn.Module, str]]]
"""For each parameter, the modules that hold it and what they call it. Tied ones have several."""


def split_model(model: Any, options: BuildOptions) -> None:
    """Turn a whole model on the meta device into this rank's part of it."""
    parameters = model.named_parameters(remove_duplicate=False)
    model.whole_shapes = {name: tuple(parameter.shape) for name, parameter in parameters}
    model.splits_over_any_ranks = not options.expert_parallel  # What does not split stays whole.
    plan = model.tp_plan or {}
    names = {module: _INDEX.sub("*", name) for name, module in model.named_modules()}
    owners: dict[torch.Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in names:
        for attribute, parameter in module._parameters.items():
            if parameter is not None:
                owners[parameter].append((module, attribute))

    blocks: dict[tuple[type, str], list[BlockSplit | None]] = defaultdict(list)
    for module, name in names.items():
        members = (module._modules | module._parameters).items()
        styles = {key: plan.get(f"{name}.{key}") for key, member in members if member is not None}
        if experts.has_known_layout(module):
            experts.split_experts(module, options)
        elif plan.get(name) == "moe_tp_experts":
            own = {key: styles[key] for key, _ in module.named_parameters(recurse=False)}
            experts.split_summed_experts(module, own, options)
        elif "rowwise" in styles.values():
            is_tied = any(len(owners[parameter]) > 1 for parameter in module.parameters())
            split = None if is_tied else plan_block(module, styles, options.group)
            blocks[type(module), name].append(split)
    # Layers may hand their keys and values to later ones, so those of a kind are treated alike.
    for alike in blocks.values():
        for split in filter(None, alike) if all(alike) else ():
            split.apply(options.group)

    linears = (module for module in names if isinstance(module, nn.Linear))
    whole: set[nn.Module] = {each for each in linears if plan.get(names[each]) in WHOLE_STYLES}
    for module in names:
        # torch's own modules, such as MultiheadAttention, take the weights of their children.
        if type(module).__module__.startswith("torch.") and type(module) not in _CONTAINERS:
            whole.update(module.children())
    _split_evenly(owners, whole, model.get_output_embeddings(), options.group)


def _split_evenly(owners: Owners, whole: set[nn.Module], head: Any, group: ParallelGroup) -> None:
    """The floor: every remaining matrix, if all the layers that share it can gather."""
    for weight, places in owners.items():
        kinds = [
            None if attribute != "weight" or module in whole else _gathering_kind(module, head)
            for module, attribute in places
        ]
        axes = {int(kind is layers.GatheredConv1D) for kind in kinds}
        if not all(kinds) or len(axes) > 1 or weight.shape[axis := axes.pop()] < group.size:
            continue
        cuts = {"weight": Cut.of(weight, axis, group.share(weight.shape[axis]))}
        for (module, _), kind in zip(places, filter(None, kinds), strict=True):
            convert(module, kind, cuts, group)
            module.weight = places[0][0].weight


def _gathering_kind(module: nn.Module, head: Any) -> type[CutLayer] | None:
    if isinstance(module, CutLayer):
        return None
    if type(module) is Conv1D:
        return layers.GatheredConv1D
    if not isinstance(module, nn.Linear | nn.Embedding) or mentions(module, _TAKES_ITS_WEIGHT):
        return None
    if isinstance(module, nn.Embedding):
        return layers.VocabularyEmbedding if module.max_norm is None else None
    return layers.VocabularyHead if module is head else layers.GatheredLinear
