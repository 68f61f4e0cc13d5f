"""The arithmetic of adapters: each change as a recipe for any block of the changed tensor.

Recipes compute in at least float32 and do not round, so stacked adapters round once in all.
A tensor may have one dimension more in front than its change, as one expert of a stack has.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardload.loader.adapters.edits import Delta, LowRank, NewRows
from shardload.loader.core.dtypes import FLOAT64
from shardload.loader.core.formulas import Formula, LowRankProduct, RowLengths, formula_of
from shardload.loader.core.values import Computed, LazyTensor, Recipe, Shape, blocks

if TYPE_CHECKING:
    import torch

_LONGEST_HELD_ROW = 1 << 16  # Each of the engine's threads holds a dozen of them in float32.


def changed(value: LazyTensor, change: LowRank | Delta | NewRows, frozen: LazyTensor) -> Computed:
    """`value` after `change`. `frozen` is the same tensor before any adapter."""
    if isinstance(change, Delta):
        return _then(value, lambda base: _AddDelta(base, change))
    if isinstance(change, NewRows):
        return _then(value, lambda base: _SetRows(base, change))
    added = _like(value, _with_low_rank(value, change))
    if (magnitude := change.magnitude) is None:
        return added
    # DoRA learned its magnitudes against its own sum, whatever else is merged beside it.
    own_sum = _like(frozen, _with_low_rank(frozen, change))
    rescale = _RescaleColumns if change.transposed or change.per_input else _RescaleRows
    return _then(added, lambda base: rescale(base, own_sum, magnitude))


def _then(value: LazyTensor, make: Callable[[LazyTensor], Recipe]) -> Computed:
    """A first change wraps `value`. Later ones form a list, which Python need not recurse into."""
    so_far, base = _like(value, _SoFar()), value
    steps = [make(so_far)]
    if isinstance(recipe := _whole_recipe(base), _AddLowRank):
        base = recipe.base
        steps.insert(0, _AddLowRank(so_far, recipe.changes))
    recipe = _whole_recipe(base)
    if isinstance(recipe, _InOrder):
        return _like(value, _InOrder(recipe.base, (*recipe.steps, *steps)))
    if isinstance(recipe, _AddDelta | _SetRows | _RescaleRows | _RescaleColumns):
        return _like(value, _InOrder(base, tuple(steps)))
    return _like(value, make(value))


def _whole_recipe(value: LazyTensor) -> Recipe | None:
    """None for a part of a change, such as one expert of a changed stack."""
    if not isinstance(value, Computed):
        return None
    base = getattr(value.recipe, "base", None)
    return value.recipe if isinstance(base, LazyTensor) and base.shape == value.shape else None


@dataclass(frozen=True)
class _SoFar:
    """In a step of `_InOrder`, it stands for the result of the earlier ones."""

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return ()

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        raise AssertionError("only `_InOrder` has its values")


def _is_so_far(value: LazyTensor) -> bool:
    return isinstance(value, Computed) and isinstance(value.recipe, _SoFar)


@dataclass(frozen=True)
class _InOrder:
    base: LazyTensor
    steps: tuple[Recipe, ...]

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        needed = (value for step in self.steps for value in step.inputs(start, shape))
        return [self.base.crop(start, shape), *itertools.filterfalse(_is_so_far, needed)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        block, others = inputs[0], iter(inputs[1:])
        for step in self.steps:
            own = [block if _is_so_far(v) else next(others) for v in step.inputs(start, shape)]
            block = step.compute(start, shape, own, device)
        return block


def _with_low_rank(value: LazyTensor, change: LowRank) -> _AddLowRank:
    """LoRAs that follow each other share one recipe, since Python limits how deep recipes nest."""
    earlier = value.recipe if isinstance(value, Computed) else None
    if isinstance(earlier, _AddLowRank) and earlier.base.shape == value.shape:
        return _AddLowRank(earlier.base, (*earlier.changes, change))
    return _AddLowRank(value, (change,))


def low_rank_apart(value: Computed) -> tuple[LazyTensor, list[tuple[LowRankProduct, bool]]] | None:
    """A matrix that plain LoRAs change, as its base and their products, each maybe transposed."""
    recipe, start, shape = value.recipe, value.start, value.shape
    if not isinstance(recipe, _AddLowRank) or any(len(c.down.shape) != 2 for c in recipe.changes):
        return None
    products = [
        (LowRankProduct(*_factors(c, start, shape), c.scale), c.transposed) for c in recipe.changes
    ]
    return recipe.base.crop(start, shape), products


def _like(value: LazyTensor, recipe: Recipe) -> Computed:
    return Computed.whole(recipe, value.shape, value.element)


def _entries(vector: LazyTensor, start: int, length: int) -> LazyTensor:
    """A convolution's magnitudes come with further dimensions of size 1."""
    return vector.narrow(vector.shape.index(vector.numel()), start, length)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.element_size() >= 4 else tensor.float()


def _matmul_is_rounded(device: torch.device) -> bool:
    """Whether the process lets float32 products use TF32 or bfloat16, as inference often does."""
    import torch

    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


@dataclass(frozen=True)
class _AddLowRank:
    base: LazyTensor
    changes: tuple[LowRank, ...]

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        factors = (each for change in self.changes for each in _factors(change, start, shape))
        return [self.base.crop(start, shape), *factors]

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        formula = formula_of(self.base.crop(start, shape))
        if formula and formula.rescaled:  # Its matrix has whole rows.
            if not isinstance(_whole_recipe(self.base), _RescaleRows):
                return None
            start, shape = (start[0], 0), (shape[0], self.base.shape[-1])
        for change in self.changes:
            if not formula or change.transposed or len(change.down.shape) != 2:
                return None
            formula = formula.plus(LowRankProduct(*_factors(change, start, shape), change.scale))
        return formula

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        block = inputs[0].double() if _matmul_is_rounded(device) else _widened(inputs[0])
        for index, change in enumerate(self.changes):
            factors = inputs[1 + 2 * index : 3 + 2 * index]
            # A convolution's factors have its kernel's dimensions at the end.
            up, down = (factor.flatten(1).to(block.dtype) for factor in factors)
            left, right = (down.T, up.T) if change.transposed else (up, down)
            block = block.reshape(len(left), -1).addmm_(left, right, alpha=change.scale)
        return block.reshape(shape)


def _factors(change: LowRank, start: Shape, shape: Shape) -> tuple[LazyTensor, LazyTensor]:
    """The parts of `up` and `down` that make a block."""
    up, down = change.up, change.down
    start, shape = start[-len(down.shape) :], shape[-len(down.shape) :]
    if change.transposed:
        start, shape = start[::-1], shape[::-1]
    return up.narrow(0, start[0], shape[0]), down.crop((0, *start[1:]), (down.shape[0], *shape[1:]))


@dataclass(frozen=True)
class _AddDelta:
    base: LazyTensor
    change: Delta

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.base.crop(start, shape), self.change.value.crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return _widened(inputs[0]).add_(inputs[1], alpha=self.change.scale)


@dataclass(frozen=True)
class _SetRows:
    base: LazyTensor
    change: NewRows

    def _within(self, start: Shape, shape: Shape) -> dict[int, int]:
        """For the rows of the block that are replaced, their positions among the new rows."""
        rows = range(start[0], start[0] + shape[0])
        return {row - start[0]: i for i, row in enumerate(self.change.indices) if row in rows}

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        positions = self._within(start, shape).values()
        first, stop = min(positions, default=0), max(positions, default=-1) + 1
        new = self.change.value.crop((first, *start[1:]), (stop - first, *shape[1:]))
        return [self.base.crop(start, shape), new]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        block = _widened(inputs[0])
        if within := self._within(start, shape):
            first = min(within.values())
            block[list(within)] = inputs[1][[i - first for i in within.values()]].to(block.dtype)
        return block


@dataclass(frozen=True)
class _RescaleRows:
    """DoRA on [out, in]. Lengths need whole rows, so a rank reads more than its columns."""

    base: LazyTensor
    measured: LazyTensor
    magnitude: LazyTensor

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        rows = self.measured.narrow(0, start[0], shape[0])
        inputs = [_entries(self.magnitude, start[0], shape[0]), rows]
        return inputs if self.base == self.measured else [*inputs, self.base.crop(start, shape)]

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        """Not beside another DoRA, whose rows would have to be held too."""
        if len(shape) != 2 or self.measured.shape[-1] > _LONGEST_HELD_ROW:
            return None
        own, whole = (
            formula_of(v.narrow(0, start[0], shape[0])) for v in (self.measured, self.base)
        )
        if not (own and whole) or own.rescaled:
            return None
        # The other LoRAs come between the frozen weights and this one's product.
        others = whole.products[len(own.products) - 1 : -1]
        in_order = (*own.products[:-1], *others, own.products[-1])
        if whole != dataclasses.replace(own, products=in_order):
            return None
        lengths = _entries(self.magnitude, start[0], shape[0])
        rescaled = RowLengths(lengths, start[1], len(own.products), len(in_order))
        return dataclasses.replace(own, products=(*own.products, *others), rescaled=rescaled)

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        magnitude, rows, *other = inputs
        factor: torch.Tensor = magnitude.flatten() / rows.flatten(1).norm(dim=1)
        columns = (slice(a, a + n) for a, n in zip(start[1:], shape[1:], strict=True))
        block = other[0] if other else rows[:, *columns]
        return block * factor.reshape(-1, *(1,) * (len(shape) - 1))


@dataclass(frozen=True)
class _RescaleColumns:
    """DoRA on [in, out], or along the inputs. Each block needs whole columns, measured once."""

    base: LazyTensor
    measured: LazyTensor
    magnitude: LazyTensor

    @functools.cached_property
    def _lengths(self) -> torch.Tensor:
        import torch

        assert isinstance(self.measured, Computed)
        unrounded = dataclasses.replace(self.measured, element=FLOAT64)
        squares = torch.zeros(unrounded.shape[1], dtype=torch.float64, device="cpu")
        for start, shape in blocks(unrounded.shape):
            block = unrounded.crop(start, shape).read()
            squares.narrow(0, start[1], shape[1]).add_(block.square_().sum(0))
        return squares.sqrt()

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.base.crop(start, shape), _entries(self.magnitude, start[1], shape[1])]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        block, magnitude = inputs
        lengths = self._lengths.narrow(0, start[1], shape[1]).to(device, block.dtype)
        return block.mul_(magnitude.flatten() / lengths)
