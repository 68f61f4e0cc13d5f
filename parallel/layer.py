"""What all sharded layers share: a group, and parameters that carry their layer's loader."""

import weakref
from collections.abc import Callable
from typing import Any, Self, TypedDict, Unpack

import torch
from torch import nn

from shardload.loader.planning.regions import Destination, Weight, is_plannable
from shardload.parallel.group import ParallelGroup

_LOADER = "weight_loader"


class Placement(TypedDict, total=False):
    """The keywords of every layer. Without a group, it is torchrun's ranks, else one rank."""

    group: ParallelGroup | None
    dtype: torch.dtype | None
    device: torch.device | str | None


class ShardedLayer(nn.Module):
    """Its parameters are not initialised, and have the attribute `weight_loader`."""

    def __init__(self, **placement: Unpack[Placement]) -> None:
        super().__init__()
        if unknown := placement.keys() - Placement.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.parallel_group = placement.get("group") or ParallelGroup.from_env()
        self._dtype, self._device = placement.get("dtype"), placement.get("device")

    def weight_loader(
        self, param: Destination, loaded_weight: Weight, shard_id: Any = None
    ) -> None:
        """Put this rank's slice of a whole tensor in its place in `param`."""
        raise NotImplementedError

    def new_parameter(self, *shape: int) -> nn.Parameter:
        empty = torch.empty(shape, dtype=self._dtype, device=self._device)
        return nn.Parameter(empty, requires_grad=False)

    # torch replaces parameters in these three places, and the new ones lack the attribute.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._attach_loaders()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._attach_loaders()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._attach_loaders()

    def _attach_loaders(self) -> None:
        for param in self._parameters.values():
            if param is not None and isinstance(vars(param).get(_LOADER), _LayerLoader | None):
                setattr(param, _LOADER, _LayerLoader(self))


class _LayerLoader:
    """A layer's `weight_loader`, held weakly: a cycle would keep a dropped model's memory."""

    def __init__(self, layer: ShardedLayer) -> None:
        self._layer = weakref.ref(layer)
        self.plannable = is_plannable(type(layer).weight_loader)

    def __call__(self, param: Destination, loaded_weight: Weight, shard_id: Any = None) -> None:
        layer = self._layer()
        if layer is None:
            raise ReferenceError("the layer of this parameter no longer exists")
        layer.weight_loader(param, loaded_weight, shard_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # An unpickled layer attaches a new one.
