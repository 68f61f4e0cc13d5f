"""What a `weight_loader` is written with. The same code plans a copy, or makes it at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from shardload.loader.core.dtypes import ElementType, cast_problem, element_of
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.tensors import store
from shardload.loader.core.values import LazyTensor, Shape, checked_dim, replaced

Loader = TypeVar("Loader", bound=Callable[..., None])


class TensorMismatch(CheckpointError):
    """A tensor does not suit its parameter. `predicate` continues a sentence about the tensor."""

    def __init__(self, predicate: str) -> None:
        super().__init__(f"the loaded weight {predicate}")
        self.predicate = predicate


@dataclass(slots=True)
class Region:
    """A parameter's placeholder in planning: a block of it, which records what is written."""

    start: Shape
    """The index of the block's first element. It also has the dimensions that were selected."""
    shape: Shape
    element: ElementType
    record: Callable[[Shape, LazyTensor], None]
    attribute: str
    """What the parameter is called in its layer."""

    @property
    def dtype(self) -> torch.dtype:
        return self.element.dtype

    def narrow(self, dim: int, start: int, length: int) -> Region:
        first, shape = _narrowed(self.start, self.shape, dim, start, length)
        return Region(first, shape, self.element, self.record, self.attribute)

    def __getitem__(self, index: int) -> Region:
        first, shape = _narrowed(self.start, self.shape, 0, index, 1)
        return Region(first, shape[1:], self.element, self.record, self.attribute)


@functools.lru_cache(maxsize=4096)  # Every layer of experts is cut in the same places.
def _narrowed(first: Shape, shape: Shape, dim: int, start: int, length: int) -> tuple[Shape, Shape]:
    dim = checked_dim(shape, dim, start, length)
    axis = dim - len(shape) + len(first)
    return replaced(first, axis, first[axis] + start), replaced(shape, dim, length)


Param = torch.Tensor | Region
Weight = torch.Tensor | LazyTensor


def plannable(loader: Loader) -> Loader:
    """Declare that a `weight_loader` only chooses slices and calls `write`, so its copies may wait.

    It is then called with placeholders that hold no values, maybe several times. Both have `shape`,
    `dtype` and `narrow`, and that of the parameter also takes one index, as in `param[expert]`.
    """
    loader.plannable = True  # type: ignore[attr-defined]
    return loader


_TAKING_RUNS: set[object] = set()


def takes_runs(loader: Loader) -> Loader:
    """Declare that a plannable loader, whose shard ids are (index, part), takes several at once.

    It then also gets the id (range of indices, part), with a stack of those tensors. It must write
    what it would have written for each. A method that overrides or wraps it promises nothing.
    """
    _TAKING_RUNS.add(loader)
    return loader


def is_taking_runs(loader: object) -> bool:
    return getattr(loader, "__func__", None) in _TAKING_RUNS


def is_plannable(loader: object) -> bool:
    return getattr(loader, "plannable", False) is True


def expect_shape(weight: Weight, shape: Sequence[int]) -> None:
    """Refuse any other shape. Call it before narrowing: a slice of a wrong tensor may well fit."""
    if tuple(weight.shape) != tuple(shape):
        raise TensorMismatch(
            f"has the shape {list(weight.shape)}, but the model needs {list(shape)}"
        )


def write(destination: Param, weight: Weight) -> None:
    """Copy `weight` into `destination`, now or when the plan runs.

    The shapes must be equal. It casts only between plain floats.
    """
    expect_shape(weight, destination.shape)
    source = weight.element if isinstance(weight, LazyTensor) else element_of(weight.dtype)
    target = (
        destination.element if isinstance(destination, Region) else element_of(destination.dtype)
    )
    if problem := cast_problem(source, target):
        raise TensorMismatch(problem)
    if not isinstance(destination, Region):
        values = weight if isinstance(weight, torch.Tensor) else weight.read()
        store("the loaded weight", destination, values)
    elif isinstance(weight, LazyTensor):
        destination.record(destination.start, weight)
    else:
        raise TypeError("write was given a tensor that is no slice of the loaded weight")
