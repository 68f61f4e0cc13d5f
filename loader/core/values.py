"""Lazy tensors: what a checkpoint holds, before any of it is read.

There are three kinds. `Stored` is a view of bytes in a file, `Joined` is a concatenation, and
`Computed` is a function of other lazy tensors. Every transformation is made of these, and so
is every view (views.py).
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from shardload.loader.core.dtypes import FLOAT32, PLAIN_FLOATS, ElementType
from shardload.loader.core.files import ByteSource, Key, key_of

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]

BLOCK_ELEMENTS = 1 << 20
"""How much of a tensor is in scratch memory at a time, where it cannot go straight to its place."""


def replaced(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def checked_dim(shape: Shape, dim: int, start: int, length: int) -> int:
    """`dim` as a position from the front, if the range lies within it."""
    if not -len(shape) <= dim < len(shape) or not 0 <= start <= start + length <= shape[dim]:
        raise IndexError(f"[{start}, {start + length}) in dimension {dim} is outside {list(shape)}")
    return dim % len(shape)


def row_major_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


class LazyTensor:  # Not an ABC, whose `isinstance` is slow enough to show in a plan.
    """A tensor whose shape and dtype are known. Only `read` does any I/O."""

    __slots__ = ()
    shape: Shape
    element: ElementType

    @property
    def dtype(self) -> torch.dtype:
        return self.element.dtype

    @property
    def nbytes(self) -> int:
        return self.numel() * self.element.bits // 8

    @property
    def kind(self) -> Hashable:
        """Equal only for tensors that differ in nothing but where their stored parts lie.

        What holds for a block of one of them, such as its size in the files, holds for all.
        """
        return id(self)

    def numel(self) -> int:
        return math.prod(self.shape)

    def narrow(self, dim: int, start: int, length: int) -> LazyTensor:
        """Like `torch.Tensor.narrow`. Reading the result touches only what it needs."""
        dim = checked_dim(self.shape, dim, start, length)
        return self if length == self.shape[dim] else self._narrow(dim, start, length)

    def crop(self, start: Shape, shape: Shape) -> LazyTensor:
        """`narrow` in every dimension."""
        if shape == self.shape and not any(start):
            return self
        value = self
        for dim, (first, length) in enumerate(zip(start, shape, strict=True)):
            value = value.narrow(dim, first, length)
        return value

    def read(self) -> torch.Tensor:
        """The values, as a CPU tensor that owns its memory."""
        from shardload.loader.transfer.moving import read_tensor

        return read_tensor(self)

    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self.stored_parts())

    def __repr__(self) -> str:
        return f"<lazy {self.element.name} tensor of shape {list(self.shape)}>"

    @abstractmethod
    def key(self) -> Key:
        """Equal for tensors that are surely equal: made in the same way, from the same bytes.

        That holds across openings, for as long as the files are unchanged. It reads nothing.
        """

    @abstractmethod
    def stored_parts(self) -> Iterator[Stored]:
        """Everything that must be read from files to give this value."""

    @abstractmethod
    def _narrow(self, dim: int, start: int, length: int) -> LazyTensor: ...


@dataclass(slots=True, repr=False)
class Stored(LazyTensor):
    """A strided view of a file. `offset` counts bytes, and `strides` count elements."""

    file: ByteSource
    offset: int
    shape: Shape
    strides: Shape
    element: ElementType

    kind = property(operator.attrgetter("shape", "strides", "element"))

    @property
    def identity(self) -> tuple[object, ...]:
        """Hashable, and equal for the same view of the same bytes, as torch files store ties."""
        return self.file, self.offset, self.shape, self.strides, self.element

    def key(self) -> Key:
        return Stored, self.file.key(), self.offset, self.shape, self.strides, self.element

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.element.size

    def in_file_order(self) -> Stored:
        """Each value once, as the file has them: a stride of 0 only repeats. Not if empty."""
        axes = sorted(zip(self.strides, self.shape, strict=True), reverse=True)
        axes = [(stride, size) for stride, size in axes if stride and size > 1]
        shape, strides = tuple(size for _, size in axes), tuple(stride for stride, _ in axes)
        return Stored(self.file, self.offset, shape, strides, self.element)

    def permute(self, order: Sequence[int]) -> Stored:
        shape = tuple(self.shape[dim] for dim in order)
        strides = tuple(self.strides[dim] for dim in order)
        return Stored(self.file, self.offset, shape, strides, self.element)

    def stored_parts(self) -> Iterator[Stored]:
        yield self

    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.element.bits // 8

    def _narrow(self, dim: int, start: int, length: int) -> Stored:
        offset = self.offset + start * self.strides[dim] * self.element.size
        shape = replaced(self.shape, dim, length)
        return Stored(self.file, offset, shape, self.strides, self.element)


def is_transposed(value: Stored) -> bool:
    """Whether walking it in order would jump about in its file."""
    return _is_transposed(value.shape, value.strides)


@functools.lru_cache(maxsize=1024)
def _is_transposed(shape: Shape, strides: Shape) -> bool:
    steps = [stride for stride, size in zip(strides, shape, strict=True) if size > 1]
    return steps != sorted(steps, reverse=True)


@dataclass(slots=True, repr=False)
class Joined(LazyTensor):
    """`parts`, concatenated along `dim`. They agree in every other dimension."""

    parts: tuple[LazyTensor, ...]
    dim: int
    shape: Shape
    element: ElementType
    _ends: list[int] | None = field(default=None, init=False, compare=False)

    def key(self) -> Key:
        return Joined, self.dim, self.shape, self.element, *[part.key() for part in self.parts]

    def placed_parts(self) -> Iterator[tuple[int, LazyTensor]]:
        """Each part, with the position along `dim` at which it starts."""
        position = 0
        for part in self.parts:
            yield position, part
            position += part.shape[self.dim]

    def stored_parts(self) -> Iterator[Stored]:
        for part in self.parts:
            yield from part.stored_parts()

    def stored_bytes(self) -> int:
        return sum(part.stored_bytes() for part in self.parts)

    def _narrow(self, dim: int, start: int, length: int) -> LazyTensor:
        parts = []
        if length and dim != self.dim:
            parts = [part._narrow(dim, start, length) for part in self.parts]
        elif length:
            if self._ends is None:  # A loader may ask for each of a thousand experts in turn.
                self._ends = list(itertools.accumulate(part.shape[dim] for part in self.parts))
            stop, ends = start + length, self._ends
            for index in range(bisect.bisect_right(ends, start), len(ends)):
                part = self.parts[index]
                if (origin := ends[index] - part.shape[dim]) >= stop:
                    break
                if (first := max(start, origin)) < (end := min(stop, ends[index])):
                    parts.append(part.narrow(dim, first - origin, end - first))
        if len(parts) == 1 and parts[0].element is self.element:
            return parts[0]
        return Joined(tuple(parts), self.dim, replaced(self.shape, dim, length), self.element)


class Recipe(Protocol):
    """Makes any block of a tensor, given by its `start` and `shape`, from other tensors.

    Make it a dataclass, so that its fields are its key (`key_of` in files.py).
    One that is dequantizing or a low-rank update also has a method `formula` (formulas.py).
    """

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        """What the block is made from, narrowed to what it needs."""

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        """The block, from `inputs` as scratch tensors on `device`, which it may overwrite.

        It may be wider than the declared dtype: rounding happens once, on the way to the target.
        So an input that is itself computed arrives unrounded too.
        """


@dataclass(slots=True, repr=False)
class Computed(LazyTensor):
    """The block of a recipe's result that begins at `start`."""

    recipe: Recipe
    start: Shape
    shape: Shape
    element: ElementType
    mark: Hashable = field(default=None, compare=False)
    """The same on many of one `kind`, whose recipes have all that they read as `sources`.

    A slice has none.
    """

    @classmethod
    def whole(cls, recipe: Recipe, shape: Shape, element: ElementType) -> Computed:
        return cls(recipe, (0,) * len(shape), shape, element)

    @property
    def kind(self) -> Hashable:
        return self.mark or id(self)

    def key(self) -> Key:
        return Computed, key_of(self.recipe), self.start, self.shape, self.element

    def stored_parts(self) -> Iterator[Stored]:
        if self.numel():
            for value in self.recipe.inputs(self.start, self.shape):
                yield from value.stored_parts()

    def _narrow(self, dim: int, start: int, length: int) -> Computed:
        first = replaced(self.start, dim, self.start[dim] + start)
        return Computed(self.recipe, first, replaced(self.shape, dim, length), self.element)


def blocks(shape: Shape, limit: int = BLOCK_ELEMENTS) -> Iterator[tuple[Shape, Shape]]:
    """Tile `shape` in row-major order with (start, shape) blocks of at most `limit` elements."""
    if math.prod(shape) <= limit:
        if all(shape):
            yield (0,) * len(shape), shape
        return
    step = max(1, limit // math.prod(shape[1:]))
    for row in range(0, shape[0], step):
        for start, inner in blocks(shape[1:], limit):
            yield (row, *start), (min(step, shape[0] - row), *inner)


@dataclass(frozen=True)
class MeanRow:
    """Every row is the mean of the rows of `table`."""

    table: LazyTensor

    @functools.cached_property
    def _mean(self) -> torch.Tensor:
        """Every block needs all rows. They are read once, a few at a time, and not as inputs."""
        shape = self.table.shape
        runs = blocks(shape, max(BLOCK_ELEMENTS, math.prod(shape[1:])))
        sums = (self.table.crop(*run).read().double().sum(0, keepdim=True) for run in runs)
        return functools.reduce(operator.add, sums) / shape[0]

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return ()

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        columns = (slice(a, a + n) for a, n in zip(start[1:], shape[1:], strict=True))
        return self._mean[:, *columns].expand(shape).to(device, self.table.dtype, copy=True)


def commonest_float(values: Iterable[LazyTensor]) -> ElementType:
    """The plain float type that most elements have, or float32 if none has one."""
    counts: Counter[ElementType] = Counter()
    forms = Counter(map(operator.attrgetter("element", "shape"), values))
    for (element, shape), n in forms.items():
        counts[element] += n * math.prod(shape)
    return max((FLOAT32, *PLAIN_FLOATS), key=counts.__getitem__)
