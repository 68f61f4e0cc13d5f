"""The arithmetic that a device can do in one pass over a stored matrix.

    (codes - zero) * scale * times + bias, plus any number of products alpha * up @ down

A recipe whose blocks have that form says so in a method `formula(start, shape)`. Its `compute`
stays the definition, and serves wherever the answer is None.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardload.loader.core.codings import Coding, stream
from shardload.loader.core.dtypes import BFLOAT16, BY_CODE, FLOAT16, FLOAT32, ElementType
from shardload.loader.core.values import Computed, LazyTensor, Stored

FORMULA_TARGETS = (FLOAT16, BFLOAT16, FLOAT32)
"""What a formula can be rounded to."""
_FLOATS = {*FORMULA_TARGETS, BY_CODE["F8_E4M3"], BY_CODE["F8_E5M2"]}
_INTEGERS = {BY_CODE["U8"]: stream(8, 8), BY_CODE["I8"]: stream(8, 8, signed=True)}


class Decoding(NamedTuple):
    """The numbers of a formula that dequantizes."""

    coding: Coding | None = None
    """None for floats."""
    skipped: int = 0
    """How many of a row's codes lie before the matrix."""
    rows: tuple[int, int] = (1, 0)
    """The size of a group, and how much of the first group lies before the matrix."""
    columns: tuple[int, int] = (1, 0)
    times: float = 1
    transposed: bool = False
    """Whether the result is the transpose of the matrix that all else describes."""


def decoding_of(element: ElementType) -> Decoding | None:
    """For codes that are not packed. None if no kernel reads them."""
    return Decoding(_INTEGERS.get(element)) if element in _INTEGERS or element in _FLOATS else None


class Product(NamedTuple):
    up: LazyTensor
    down: LazyTensor
    alpha: float


@dataclass(frozen=True, slots=True)
class Formula:
    codes: LazyTensor
    """One matrix."""
    decoding: Decoding
    grids: tuple[LazyTensor | None, ...] = (None,) * 4
    """Scale, zero and bias, for each group that the matrix touches; and each column's group."""
    products: tuple[Product, ...] = ()

    @property
    def is_scaled(self) -> bool:
        return self.grids[0] is not None

    def plus(self, product: Product) -> "Formula | None":
        if self.decoding.transposed:
            return None
        return replace(self, products=(*self.products, product))

    def operands(self) -> list[LazyTensor | None]:
        """The grids, and then the two factors of each product."""
        return [*self.grids, *(factor for up, down, _ in self.products for factor in (up, down))]


def formula_of(value: LazyTensor) -> Formula | None:
    """For one matrix, which may have dimensions of size 1 in front."""
    if len(value.shape) < 2 or math.prod(value.shape[:-2]) != 1:
        return None
    if isinstance(value, Computed) and hasattr(value.recipe, "formula"):
        formula: Formula | None = value.recipe.formula(value.start, value.shape)
        return formula
    if not isinstance(value, Stored) or value.strides[-1] != 1:
        return None
    decoding = decoding_of(value.element)
    return decoding and Formula(value, decoding)
