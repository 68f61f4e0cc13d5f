"""Dividing the copies of a parameter into parts that can be held as the files store them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardload.loader.adapters.recipes import low_rank_apart
from shardload.loader.core.copies import Copy
from shardload.loader.core.keys import Key
from shardload.loader.core.values import Computed, Joined, LazyTensor
from shardload.loader.core.view_recipes import Permuted, Reshaped
from shardload.loader.quantized.recipe import Dequantize


class Place(NamedTuple):
    """Where a part begins in a matrix, or in a stack of them."""

    matrix: int
    row: int
    column: int
    transposed: bool = False
    """Whether the part's rows are the matrix's columns."""

    def moved(self, dim: int, by: int) -> "Place":
        """Along a dimension of the part, counted from the back."""
        if dim < -2:
            return self._replace(matrix=self.matrix + by)
        if (dim == -2) != self.transposed:
            return self._replace(row=self.row + by)
        return self._replace(column=self.column + by)


@dataclass(slots=True)
class Part:
    """A packed matrix is the sum of its parts."""

    name: str
    place: Place
    kind: Literal["codes", "floats", "update"]
    values: tuple[LazyTensor, ...]
    """One block, or the factors `up` and `down` of a low-rank update."""
    scale: float = 1

    @property
    def size(self) -> tuple[int, int]:
        """The rows and columns of the matrix that it covers."""
        rows, columns = (1, *self.values[0].shape)[-2], self.values[-1].shape[-1]
        return (columns, rows) if self.place.transposed else (rows, columns)

    def key(self) -> Key:
        return self.place, self.kind, self.scale, *[value.key() for value in self.values]

    def operands(self) -> list[LazyTensor]:
        """What must be in memory."""
        if self.kind != "codes":
            return list(self.values)
        [value] = self.values
        assert isinstance(value, Computed)
        return list(value.recipe.inputs(value.start, value.shape))


def parts_of(copies: Iterable[Copy[LazyTensor]]) -> list[Part]:
    parts: list[Part] = []
    for copy in copies:
        matrix, row, column = (0, *copy.start)[-3:]
        parts += _divide(copy.name, copy.source, Place(matrix, row, column))
    return parts


def _divide(name: str, value: LazyTensor, place: Place) -> Iterator[Part]:
    if not value.numel():
        return
    dims = len(value.shape)
    if isinstance(value, Joined):
        for position, part in value.placed_parts():
            yield from _divide(name, part, place.moved(value.dim - dims, position))
    elif dims > 2 and value.shape[-3] > 1:
        for index in range(value.shape[-3]):
            yield from _divide(name, value.narrow(-3, index, 1), place.moved(-3, index))
    elif isinstance(value, Computed) and dims > 1 and (parts := _computed(name, value, place)):
        yield from parts
    else:
        yield Part(name, place, "floats", (value,))


def _computed(name: str, value: Computed, place: Place) -> list[Part]:
    """Nothing, if the value has to be computed once and held as floats, as DoRA's does."""
    recipe, dims = value.recipe, len(value.shape)
    parts: list[Part] = []
    if isinstance(recipe, Dequantize):
        parts = [Part(name, place, "codes", (value,))]
    elif isinstance(recipe, Permuted) and recipe.order[-2:] == (dims - 1, dims - 2):
        turned = place._replace(transposed=not place.transposed)
        parts = list(_divide(name, recipe.block(value.start, value.shape), turned))
    elif isinstance(recipe, Reshaped):
        block = recipe.block(value.start, value.shape)
        if block and block.shape[-2:] == value.shape[-2:]:
            parts = list(_divide(name, block, place))
    elif apart := low_rank_apart(value):
        parts = list(_divide(name, apart[0], place))
        for (up, down, scale), transposed in apart[1]:
            beside = place._replace(transposed=place.transposed != transposed)
            parts.append(Part(name, beside, "update", (up, down), scale))
    return parts if any(part.kind == "codes" for part in parts) else []
