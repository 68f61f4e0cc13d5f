"""The values of a deferred tensor and its views: lazy at first, and in memory once needed."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from shardload.loader.core.dtypes import cast_problem, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored, row_major_strides
from shardload.loader.engine.table import KINDS
from shardload.loader.foreign.effects import Operation
from shardload.loader.foreign.feed import FedTensor
from shardload.loader.foreign.layouts import Layout
from shardload.loader.transfer.boxes import lazy_view

_dense_strides = functools.lru_cache(maxsize=1024)(row_major_strides)


class Owner(Protocol):
    def load(self, backing: "Backing", reason: str) -> None: ...

    def run_unwatched(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class Backing:
    owner: Owner | None
    """None once the load is over."""
    fed: FedTensor
    value: LazyTensor
    dtype: torch.dtype
    """Of the memory. It differs from the value's after a cast."""
    reserved: torch.Tensor | None = None
    is_copy: bool = False
    """Whether a loader made it, as with `contiguous` or `to`."""
    is_loaded: bool = False
    spent: int = 0
    """What reading its views one by one has cost so far, in bytes."""
    tensors: list[weakref.ref[Any]] = field(default_factory=list)
    """Its deferred tensors. They have no address until it is loaded."""

    @property
    def memory(self) -> torch.Tensor:
        """Contiguous, and of the value's shape. Only what is read into it is touched."""
        if self.reserved is None:
            with torch._C._DisableTorchDispatch():
                self.reserved = torch.empty(self.value.shape, dtype=self.dtype, device="cpu")
        return self.reserved

    def load(self, reason: str) -> None:
        if self.is_loaded:
            return
        if self.owner is None:
            raise CheckpointError(f"{quote(self.fed.name)} has no values, since its load failed")
        self.owner.load(self, reason)

    def mark_loaded(self) -> None:
        self.is_loaded = True
        for reference in self.tensors:
            if (tensor := reference()) is not None:
                tensor.bind()

    def part(self, view: Layout, into: torch.dtype) -> LazyTensor | None:
        """The source of a step that puts a view in memory of that dtype, if a step can."""
        whole, seen, extent = self.value, element_of(view.dtype), view.extent
        if self.is_loaded or (into is not view.dtype and cast_problem(seen, element_of(into))):
            return None
        is_stored = isinstance(whole, Stored) and whole.element is element_of(self.dtype)
        if is_stored and isinstance(whole, Stored) and whole.strides == _dense_strides(whole.shape):
            # Floats that are viewed as something else would pass the value checks unseen.
            if (seen is not whole.element and whole.element in KINDS) or not all(view.strides):
                return None
            return Stored(whole.file, whole.offset + extent.start, extent.shape, view.strides, seen)
        part = lazy_view(whole, extent) if view.dtype is self.dtype else None
        if part is None or into is view.dtype or is_stored:
            return part
        return Computed.whole(Rounded(part, view.dtype), part.shape, seen)


@dataclass(frozen=True)
class Rounded:
    """The plan rounds once, at the end. A loader's tensor was rounded before it is cast again."""

    source: LazyTensor
    dtype: torch.dtype

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.source.crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0].to(self.dtype)
