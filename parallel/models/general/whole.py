"""What a model's own code gets when it takes a split weight out of its layer."""

from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shardload.loader.core.errors import UsageError

_DESCRIPTIONS = frozenset(
    {"shape", "dtype", "device", "ndim", "is_cuda", "is_meta", "requires_grad"}
    | {"size", "dim", "numel", "is_floating_point", "__len__"}
)
_WRITES = frozenset({"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})


class WholeWeight(torch.Tensor):
    """Has the shape of the whole weight, and gathers it from the ranks for each use.

    Only a layer whose input and output are whole on every rank can do that. In any other, and
    for a change to the weight, it raises.
    """

    layer: Any
    attribute: str
    transposed: bool

    def __new__(
        cls, layer: Any, attribute: str, shape: tuple[int, ...], transposed: bool = False
    ) -> "WholeWeight":
        own = getattr(layer, attribute)
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=own.dtype, device=own.device)
        self.layer, self.attribute, self.transposed = layer, attribute, transposed
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(first := args[0], cls):
            if name in ("data", "detach"):
                return first
            if name == "T":
                shape = tuple(first.shape)[::-1]
                return cls(first.layer, first.attribute, shape, not first.transposed)
            if name in ("mul_", "div_") and isinstance(args[1], int | float):
                func(getattr(first.layer, first.attribute), *args[1:], **kwargs)
                return first
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                raise first._refusal("changes")
            if name in ("data_ptr", "untyped_storage"):  # A gathered copy would be freed at once.
                raise first._refusal("addresses")
        elif len(args) == 2 and isinstance(second := args[1], cls) and not kwargs:
            # A product moves less between the ranks than the weight would.
            products = (
                ("matmul", "__matmul__") if second.transposed else (functional.linear.__name__,)
            )
            if name in products and hasattr(second.layer, "multiply"):
                return second.layer.multiply(args[0])
        args, kwargs = tree_map_only(cls, cls._gathered, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UsageError(f"{func} cannot run on a weight that is split over ranks; use one rank")

    def _gathered(self) -> torch.Tensor:
        if not hasattr(self.layer, "whole_weight"):
            raise self._refusal("reads")
        whole: torch.Tensor = self.layer.whole_weight()
        return whole.T if self.transposed else whole

    def _refusal(self, verb: str) -> UsageError:
        return UsageError(
            f"the model's code {verb} the {self.attribute} of a {type(self.layer).__name__} "
            "directly, but a rank has only a part of it; run this model on one rank"
        )
