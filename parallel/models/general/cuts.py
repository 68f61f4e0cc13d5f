"""Turning a module of transformers into a sharded layer, in place."""

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardload.loader.plan.regions import Param, Weight, expect_shape, plannable, write
from shardload.parallel.group import ParallelGroup
from shardload.parallel.layer import ShardedLayer
from shardload.parallel.models.general.whole import WholeWeight


class Cut(NamedTuple):
    """A rank holds `parts` of one `axis` of a tensor, one after the other."""

    shape: tuple[int, ...]
    axis: int
    parts: tuple[range, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, axis: int, *parts: range) -> "Cut":
        return cls(tuple(tensor.shape), axis % tensor.dim(), parts)

    def new_parameter(self, dtype: torch.dtype) -> nn.Parameter:
        shape = list(self.shape)
        shape[self.axis] = sum(map(len, self.parts))
        return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)

    @plannable
    def load(self, param: Param, loaded_weight: Weight) -> None:
        expect_shape(loaded_weight, self.shape)
        filled = 0
        for part in self.parts:
            place = param.narrow(self.axis, filled, len(part))
            write(place, loaded_weight.narrow(self.axis, part.start, len(part)))
            filled += len(part)


class CutLayer(ShardedLayer):
    """A module of which the rank holds `cuts` of some parameters, and the others whole.

    It keeps its attributes, its hooks and its class as a base, so the model's code cannot tell.
    If that code takes a split weight out of the layer, it gets a `WholeWeight`.
    """

    cuts: Mapping[str, Cut]

    def checkpoint_parts(self, attribute: str) -> dict[str, Any]:
        return {}  # A `qkv_proj` of transformers is one tensor in the files.

    @plannable
    def weight_loader(self, param: Param, loaded_weight: Weight, shard_id: None = None) -> None:
        cut = self.cuts.get(self.name_of(param))
        (cut.load if cut else write)(param, loaded_weight)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name in self.cuts and self.parallel_group.size > 1:
            asking = sys._getframe(1).f_globals.get("__name__", "")
            if asking.startswith("transformers.models."):
                return WholeWeight(self, name, self.cuts[name].shape)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that `convert` has combined cannot be found by its name."""
        kind = type(self)
        bases = kind.__bases__ if kind.__module__ == __name__ else (kind,)
        return _blank, bases, self.__getstate__()  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        group = self.parallel_group
        shapes = (f"{name}={list(getattr(self, name).shape)}" for name in self.cuts)
        return f"{', '.join(shapes)}, rank {group.rank} of {group.size}"


def convert(
    module: nn.Module,
    kind: type[CutLayer],
    cuts: Mapping[str, Cut],
    group: ParallelGroup,
    *,
    replaces_forward: bool = False,
) -> None:
    """Make `module` a `kind`. A subclass's own `forward` stays, and its `super()` leads to ours."""
    if not issubclass(kind, type(module)):
        bases: list[Any] = [kind, type(module)] if replaces_forward else [type(module), kind]
        kind = _combined(*bases)
    vars(module).update(cuts=cuts, parallel_group=group)
    module.__class__ = kind
    for name, cut in cuts.items():
        setattr(module, name, cut.new_parameter(getattr(module, name).dtype))


def cut_parameter(module: nn.Module, name: str, cut: Cut) -> None:
    """For a parameter whose module's own code is meant to run on a rank's part of it."""
    parameter = cut.new_parameter(getattr(module, name).dtype)
    vars(parameter)["weight_loader"] = cut.load
    setattr(module, name, parameter)


def _blank(*bases: Any) -> Any:
    return object.__new__(_combined(*bases) if len(bases) > 1 else bases[0])


@functools.cache
def _combined(first: type, second: type) -> type[Any]:
    theirs = second if issubclass(first, CutLayer) else first
    return type(f"Sharded{theirs.__name__}", (first, second), {"__module__": __name__})
