"""Sharding a model of transformers or diffusers, by swapping some of its layers for ours.

The model's own code still runs the forward pass. An architecture needs only a `Table`.
"""

import fnmatch
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from shardload.loader.core.errors import NameFinder, UsageError, quote
from shardload.loader.core.names import as_patterns
from shardload.parallel.embedding import ParallelLMHead, VocabParallelEmbedding
from shardload.parallel.group import AnyGroup, ParallelGroup
from shardload.parallel.layer import Placement
from shardload.parallel.linear import ColumnParallelLinear, RowParallelLinear
from shardload.parallel.models.library_config import transformers_config as transformers_config
from shardload.parallel.models.skeleton import Model
from shardload.parallel.models.skeleton import build_on_meta as build_on_meta
from shardload.parallel.models.split_methods import guard_methods

Rule = Callable[[Any, Placement], nn.Module]
"""Gets a module, and returns what takes its place."""

Table = Mapping[str, Rule]
"""Globs over whole module names. The first that matches decides; other modules stay whole."""


def column(rows: range | None = None) -> Rule:
    """A linear layer of which the rank computes `rows`, by default an even share."""
    return lambda old, placement: ColumnParallelLinear(*_sizes(old), rows=rows, **placement)


def row(*columns: range) -> Rule:
    """A linear layer whose input is split: a range for each part of it, or an even share."""
    return lambda old, placement: RowParallelLinear(
        *_sizes(old), columns=columns or None, **placement
    )


def lm_head() -> Rule:
    def swap(old: nn.Linear, placement: Placement) -> nn.Module:
        width, vocabulary, bias = _sizes(old)
        return ParallelLMHead(vocabulary, width, bias, **placement)

    return swap


def embedding() -> Rule:
    def swap(old: nn.Embedding, placement: Placement) -> nn.Module:
        _require_plain(old, nn.Embedding)
        return VocabParallelEmbedding(old.num_embeddings, old.embedding_dim, **placement)

    return swap


def _sizes(linear: nn.Linear) -> tuple[int, int, bool]:
    _require_plain(linear, nn.Linear)
    return linear.in_features, linear.out_features, linear.bias is not None


def _require_plain(module: nn.Module, kind: type[nn.Module]) -> None:
    """A subclass may scale or offset its result, which a swap would silently drop."""
    if type(module).forward is not kind.forward:
        raise TypeError(f"{type(module).__name__} is not a plain {kind.__name__}; write a rule")


def attributes(**values: object) -> Rule:
    """Keep a module, and tell it its local sizes, such as the number of heads."""

    def update(module: nn.Module, placement: Placement) -> nn.Module:
        vars(module).update(values)
        return module

    return update


def swap_layers(
    model: Model, table: Table, group: AnyGroup, *, optional: Collection[str] = ()
) -> Model:
    """Apply `table` to a model from `build_on_meta`, in place. Dtypes and ties are kept.

    A glob that takes no module is refused, unless it is listed in `optional`.
    """
    group = ParallelGroup.of(group)
    globs = {glob: re.compile(fnmatch.translate(glob)) for glob in table}
    modules = dict(model.named_modules(remove_duplicate=False))
    idle = dict.fromkeys(glob for glob in table if glob not in as_patterns(optional))
    successors: dict[nn.Module, nn.Module] = {}
    tied: dict[torch.Tensor, nn.Parameter] = {}
    for name, old in modules.items():
        glob = next((glob for glob, compiled in globs.items() if compiled.match(name)), None)
        if glob is None:
            continue
        rule = table[glob]
        idle.pop(glob, None)
        if old not in successors:
            dtype = next((parameter.dtype for parameter in old.parameters()), None)
            new = successors[old] = rule(old, {"group": group, "dtype": dtype, "device": "meta"})
            for attribute, parameter in list(new.named_parameters(recurse=False)):
                if (previous := getattr(old, attribute, None)) is not None:
                    setattr(new, attribute, tied.setdefault(previous, parameter))
        if successors[old] is not old:
            model.set_submodule(name, successors[old])
    if idle:  # The other rules would split a block by halves, which may still run.
        heading = "correct these patterns of the swap table, or list them in optional:"
        raise UsageError(heading, [f"{quote(glob)}: {_why_idle(glob, modules)}" for glob in idle])
    guard_methods(model, group)
    return model.eval()


def _why_idle(glob: str, names: Collection[str]) -> str:
    if fnmatch.filter(names, glob):
        return "earlier patterns take all that it matches; move it up"
    # A glob states the end of a name, so that is what it is compared with.
    tail = glob.rpartition("*.")[2]
    by_tail = {".".join(name.split(".")[-1 - tail.count(".") :]): name for name in names}
    nearest = NameFinder(by_tail).nearest(tail)
    hint = f"; the nearest name is {quote(by_tail[nearest])}" if nearest else ""
    return f"it matches no module{hint}"
