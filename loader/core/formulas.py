"""The arithmetic that a device can do in one pass over a stored matrix.

    (codes - zero) * scale + bias, plus any number of products alpha * up @ down

A recipe whose blocks have that form says so in a method `formula(start, shape)`. Its `compute`
stays the definition, and serves wherever the answer is None.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardload.loader.core.dtypes import BY_CODE, FLOAT64, PLAIN_FLOATS
from shardload.loader.core.values import Computed, LazyTensor, Stored

_FLOATS = {*PLAIN_FLOATS, BY_CODE["F8_E4M3"], BY_CODE["F8_E5M2"]} - {FLOAT64}
_LARGEST_SIZE = 2**30


class Integers(NamedTuple):
    """A byte holds codes of 4 or 8 `bits`, low bits first. Each means `(code ^ flip) - offset`."""

    bits: int
    flip: int
    offset: int


_INTEGERS = {BY_CODE["U8"]: Integers(8, 0, 0), BY_CODE["I8"]: Integers(8, 128, 128)}


class Grids(NamedTuple):
    """One value for each group that the matrix touches."""

    rows: tuple[int, int]
    """The size of a group, and how much of the first group lies before the matrix."""
    columns: tuple[int, int]
    scale: LazyTensor
    zero: LazyTensor | None
    bias: LazyTensor | None


class Product(NamedTuple):
    up: LazyTensor
    down: LazyTensor
    alpha: float


@dataclass(frozen=True, slots=True)
class Formula:
    codes: Stored
    """A matrix whose rows are contiguous."""
    integers: Integers | None = None
    """None for floats."""
    grids: Grids | None = None
    products: tuple[Product, ...] = ()

    def scaled(self, grids: Grids) -> "Formula | None":
        fits = not (self.grids or self.products) and max(grids.rows + grids.columns) < _LARGEST_SIZE
        return replace(self, grids=grids) if fits else None

    def plus(self, product: Product) -> "Formula":
        return replace(self, products=(*self.products, product))

    def operands(self) -> list[LazyTensor | None]:
        """Scale, zero and bias, and then the two factors of each product."""
        grids = (self.grids.scale, self.grids.zero, self.grids.bias) if self.grids else (None,) * 3
        return [*grids, *(factor for up, down, _ in self.products for factor in (up, down))]


def formula_of(value: LazyTensor) -> Formula | None:
    """For one matrix, which may have dimensions of size 1 in front."""
    if len(value.shape) < 2 or math.prod(value.shape[:-2]) != 1:
        return None
    if isinstance(value, Computed) and hasattr(value.recipe, "formula"):
        formula: Formula | None = value.recipe.formula(value.start, value.shape)
        return formula
    if (matrix := _as_matrix(value)) is None:
        return None
    integers = _INTEGERS.get(matrix.element)
    return Formula(matrix, integers) if integers or matrix.element in _FLOATS else None


def as_bytes(value: LazyTensor) -> Stored | None:
    """The rows of a stored matrix, as bytes."""
    if (matrix := _as_matrix(value)) is None:
        return None
    (rows, columns), size = matrix.shape, matrix.element.size
    strides = (matrix.strides[0] * size, 1)
    return Stored(matrix.file, matrix.offset, (rows, columns * size), strides, BY_CODE["U8"])


def _as_matrix(value: LazyTensor) -> Stored | None:
    if not isinstance(value, Stored) or value.strides[-1] != 1:
        return None
    return Stored(value.file, value.offset, value.shape[-2:], value.strides[-2:], value.element)
