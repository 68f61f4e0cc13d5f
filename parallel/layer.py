"""What all sharded layers share: a group, and parameters that carry their layer's loader."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable
from typing import Any, Self, TypedDict, Unpack

import torch
from torch import nn

from shardload.loader.core.errors import UsageError
from shardload.loader.plan.regions import Param, Region, Weight, is_plannable, plannable, write
from shardload.parallel.group import AnyGroup, ParallelGroup

_LOADER = "weight_loader"
_MAX_ELEMENTS = 2**56  # Soon after, torch cannot count the bytes, even on the meta device.


class Placement(TypedDict, total=False):
    """The keywords of every layer. Without a group, it is torchrun's ranks, else one rank."""

    group: AnyGroup | None
    dtype: torch.dtype | None
    device: torch.device | str | None


class ShardedLayer(nn.Module):
    """The base of a layer of which each rank of `parallel_group` holds a part.

    A subclass makes its parameters with `new_parameter`, and says how they are split in a
    `@plannable` `weight_loader`. Each parameter also carries that method as an attribute.
    """

    def __init__(self, **placement: Unpack[Placement]) -> None:
        super().__init__()
        if unknown := placement.keys() - Placement.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.parallel_group = ParallelGroup.of(placement.get("group"))
        self._dtype, self._device = placement.get("dtype"), placement.get("device")

    @plannable
    def weight_loader(self, param: Param, loaded_weight: Weight, shard_id: Any = None) -> None:
        """Put this rank's slice of a whole tensor in its place in `param`: by default, all of it.

        It is called for every parameter and persistent buffer of the layer. Only a layer that
        fuses several tensors needs to take a `shard_id`.
        """
        write(param, loaded_weight)

    def name_of(self, param: Param) -> str:
        """Which of the layer's tensors a `weight_loader` was given, such as "weight" or "bias"."""
        if isinstance(param, Region):
            return param.attribute
        tensors = {n: t for n, t in (self._parameters | self._buffers).items() if t is not None}
        for name, own in tensors.items():
            if own is param or _is_alias(own, param):
                return name
        # An engine may fill a copy of the parameter. Then a shape that no other has will do.
        if len(alike := [name for name, own in tensors.items() if own.shape == param.shape]) == 1:
            return alike[0]
        raise UsageError(f"the tensor to fill is not a parameter of this {type(self).__name__}")

    def new_parameter(self, *shape: int) -> nn.Parameter:
        """With the layer's dtype and device, and not initialised."""
        if math.prod(shape) > _MAX_ELEMENTS:
            raise UsageError(
                f"a weight of the shape {list(shape)} is past the limit of 2^56 elements; "
                "check the sizes in the config"
            )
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


def _is_alias(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Loading loops also pass `param.data`, which is a new object each time."""
    same_storage = a.untyped_storage() is b.untyped_storage()
    return same_storage and (a.storage_offset(), a.shape) == (b.storage_offset(), b.shape)


@functools.cache
def _takes_shard_id(loader: Callable[..., None]) -> bool:
    return len(inspect.signature(loader).parameters) > 3  # The first is `self`.


class _LayerLoader:
    """A layer's `weight_loader`, held weakly: a cycle would keep a dropped model's memory."""

    def __init__(self, layer: ShardedLayer) -> None:
        self._layer = weakref.ref(layer)
        self.plannable = is_plannable(type(layer).weight_loader)

    def __call__(self, param: Param, loaded_weight: Weight, shard_id: Any = None) -> None:
        layer = self._layer()
        if layer is None:
            raise ReferenceError("the layer of this parameter no longer exists")
        if shard_id is None and not _takes_shard_id(type(layer).weight_loader):
            layer.weight_loader(param, loaded_weight)
        else:
            layer.weight_loader(param, loaded_weight, shard_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # An unpickled layer attaches a new one.
