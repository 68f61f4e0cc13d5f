"""What the class of a transformers model declares about its checkpoints."""

import copy
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from shardload.loader.core.names import WRAPPERS
from shardload.loader.core.report import Note
from shardload.loader.core.tensors import modules_of
from shardload.loader.plan.entries import StateEntries, StateEntry

# Released models lack it, and only the masking of training reads it.
_TRAINING_ONLY = r"(^|\.)masked_spec_embed$"
_FOLLOWERS = "_shardload_tie_followers"


def transformers_model(model: nn.Module) -> Any:
    """The `PreTrainedModel` that `model` is or wraps, else None. It imports nothing."""
    while isinstance(model, nn.Module) and (wrapped := WRAPPERS & {*model._modules.keys()}):
        model = model.get_submodule(min(wrapped))
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return model if isinstance(model, base) else None


def transforms_of(model: Any, *, legacy: bool = True) -> tuple[list[Any], list[Any]]:
    """Its renamings and its converters. They have state, so each checkpoint needs new ones."""
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightConverter

    # transformers gives a subclass from elsewhere no conversions, unless it has registered some.
    registered = getattr(conversion_mapping, "USER_REGISTERED_MAPPINGS", ())
    kind = next(
        kind
        for kind in type(model).__mro__
        if kind.__name__ in registered or kind.__module__.startswith("transformers.")
        if issubclass(kind, nn.Module)
    )
    if kind is not type(model) and kind.__name__ != "PreTrainedModel":
        own, model = model, object.__new__(kind)
        vars(model).update(vars(own), base_model_prefix=own.base_model_prefix)
    transforms = conversion_mapping.get_model_conversion_mapping(model, add_legacy=legacy)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    return [each for each in transforms if not isinstance(each, WeightConverter)], converters


def _any_matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def is_ignorable(model: Any, name: str) -> bool:
    """For a tensor that has no place in the model."""
    return _any_matches(model._keys_to_ignore_on_load_unexpected, name)


def lost_ties(model: Any, entries: StateEntries) -> list[tuple[str, str]]:
    """The pairs that the class ties, but that share no memory. A move to meta loses ties."""
    known = entries.by_name
    return [
        (one, other)
        for one, other in getattr(model, "all_tied_weights_keys", {}).items()
        if known.keys() >= {one, other} and known[one].memory != known[other].memory
    ]


def follows_tie(model: Any, entry: StateEntry) -> bool:
    """Whether a tensor that has lost its tie still gets its partner's values.

    One with memory may be untied on purpose, unless a load gave it that memory for such values.
    """
    if entry.tensor.is_meta:
        vars(model).setdefault(_FOLLOWERS, set()).add(entry.name)
    return entry.name in vars(model).get(_FOLLOWERS, ())


def undo_rescaling(model: nn.Module) -> None:
    """Before weights are written. RWKV divides some of them as it first runs, and only once."""
    for module in modules_of(model):
        if vars(module).get("layers_are_rescaled"):
            rwkv: Any = module
            was_training, rwkv.training = rwkv.training, True
            try:
                with torch.inference_mode():
                    rwkv._rescale_layers()  # For training, it multiplies them back.
            finally:
                rwkv.training = was_training


def absence_note(model: nn.Module, entry: StateEntry) -> Note | None:
    """If the model's class lets a checkpoint lack `entry`."""
    if (declaring := transformers_model(model)) is None:
        return None
    name, kind = entry.name, type(declaring).__name__
    if re.search(_TRAINING_ONLY, name):
        return Note("skipped", name, "missing, but only training uses it")
    is_computed = name in (declaring._keys_to_ignore_on_save or ())
    if not is_computed and not _any_matches(declaring._keys_to_ignore_on_load_missing, name):
        return None
    if not is_computed and not entry.tensor.is_meta and not _is_as_new(declaring, entry):
        return None
    return Note("skipped", name, f"missing, which {kind} allows: it has the model's initial values")


def _is_as_new(model: Any, entry: StateEntry) -> bool:
    """Not if it has random values, or those of an earlier checkpoint."""
    if not entry.tensor.is_floating_point():  # A counter of batches, or the like.
        return True
    if (values := initial_values(model, entry)) is None:
        return not isinstance(entry.tensor, nn.Parameter)
    return torch.equal(values, entry.tensor.cpu())


def initial_values(model: Any, entry: StateEntry) -> torch.Tensor | None:
    """What transformers gives a missing tensor on the meta device, if that is not random."""
    if entry.loader is not None:
        return None
    if re.search(_TRAINING_ONLY, entry.name):
        return torch.zeros_like(entry.tensor, device="cpu")
    path = entry.name.split(".")[:-1]
    above = (model.get_submodule(".".join(path[:n])) for n in range(len(path), -1, -1))
    owner = next(module for module in above if transformers_model(module) is module)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            first, second = (_initialised(owner, entry, fill) for fill in (2, 3))
        except AttributeError:  # The initialiser wants the module's children too.
            return None
    return first if torch.equal(first, second) else None


def _initialised(owner: Any, entry: StateEntry, fill: int) -> torch.Tensor:
    """In a copy of its module, so that the model stays as it is."""
    values = torch.full_like(entry.tensor, fill, device="cpu")
    module = copy.copy(entry.module)
    module._parameters, module._buffers = dict(module._parameters), dict(module._buffers)
    module._modules = {}
    stores: tuple[dict[str, Any], ...] = module._parameters, module._buffers
    for store in stores:
        for name, old in store.items():
            if old is not None:
                store[name] = values if name == entry.attribute else old.detach().to("meta")
    owner._init_weights(module)
    return values
