"""Views of any lazy tensor, named after torch's. None of them reads or changes a value.

A view of a `Stored` is a `Stored` or a `Joined` of them, so it stays a copy for the engine, unless
that would take a great many tiny parts. A view of a `Joined` joins the views of its parts. A view
of a `Computed` has a recipe `Permuted` or `Reshaped`, and undoing it gives back the original.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from shardload.loader.core.dtypes import FLOAT32, FLOAT64, PLAIN_FLOATS
from shardload.loader.core.files import ByteSource, Key
from shardload.loader.core.formulas import Formula, formula_of
from shardload.loader.core.values import (
    BLOCK_ELEMENTS,
    Computed,
    Joined,
    LazyTensor,
    Shape,
    Stored,
    checked_dim,
    replaced,
    row_major_strides,
)

if TYPE_CHECKING:
    import torch

_LONGEST_GAP = 1 << 14  # Computing so many needless elements costs no more than another copy.
_LARGEST_COVER = 4 * BLOCK_ELEMENTS


class Group(NamedTuple):
    """Dimensions of two shapes that hold the same elements. Those of size 1 are in no group."""

    old: tuple[int, ...]
    new: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def groups_of(old: Shape, new: Shape) -> tuple[Group, ...]:
    """The smallest groups, for two shapes with the same number of elements, which is not 0."""
    dims = [[dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new)]
    groups = []
    while dims[0]:
        taken: tuple[list[int], list[int]] = [], []
        counts = [1, 1]
        while not taken[0] or counts[0] != counts[1]:
            side = counts[1] < counts[0]
            taken[side].append(dim := dims[side].pop(0))
            counts[side] *= (old, new)[side][dim]
        groups.append(Group(tuple(taken[0]), tuple(taken[1])))
    return tuple(groups)


@dataclass(frozen=True)
class Permuted:
    source: LazyTensor
    order: Shape

    def block(self, start: Shape, shape: Shape) -> LazyTensor:
        """The block of the source that has the same elements."""
        back = [self.order.index(dim) for dim in range(len(shape))]
        return self.source.crop(tuple(start[d] for d in back), tuple(shape[d] for d in back))

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.block(start, shape)]

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        """Of a dequantized matrix that is transposed, as experts are for some models."""
        swaps = self.order[-2:] == (len(shape) - 1, len(shape) - 2)
        inner = formula_of(self.block(start, shape)) if swaps else None
        if inner is None or inner.factors():
            return None
        flipped = inner.encoded._replace(transposed=not inner.encoded.transposed)
        return Formula(flipped, inner.sources)

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        return inputs[0].permute(self.order).contiguous()


class _Cover(NamedTuple):
    """The smallest block of a source around a block of its view, and where that lies in it."""

    start: Shape
    shape: Shape
    offset: int
    strides: Shape
    cut: int | None
    """The view's dimension in which to halve its block, if too much of the cover is needless."""


@dataclass(frozen=True)
class Reshaped:
    source: LazyTensor
    shape: Shape

    def block(self, start: Shape, shape: Shape) -> LazyTensor | None:
        """The block of the source that has the same elements, if there is one."""
        cover = _cover(self.source.shape, self.shape, start, shape)
        is_exact = math.prod(cover.shape) == math.prod(shape)
        return self.source.crop(cover.start, cover.shape) if is_exact else None

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        cover = _cover(self.source.shape, self.shape, start, shape)
        if cover.cut is None:
            return [self.source.crop(cover.start, cover.shape)]
        dim, whole = cover.cut, Computed(self, start, shape, self.source.element)
        half = shape[dim] // 2
        halves = whole.narrow(dim, 0, half), whole.narrow(dim, half, shape[dim] - half)
        return [Joined(halves, dim, shape, whole.element)]

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        block = self.block(start, shape)
        return formula_of(block) if block and block.shape[-2:] == shape[-2:] else None

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        cover, values = _cover(self.source.shape, self.shape, start, shape), inputs[0].contiguous()
        if cover.cut is not None:
            return values
        offset = int(values.storage_offset()) + cover.offset
        return values.as_strided(shape, cover.strides, offset).contiguous()


@functools.lru_cache(maxsize=1024)  # Every layer is cut in the same places.
def _cover(old: Shape, new: Shape, start: Shape, shape: Shape) -> _Cover:
    corner, sizes, strides = [0] * len(old), list(old), (0,) * len(new)
    offset, unit, cut, runs = 0, 1, None, 1
    for group in reversed(groups_of(old, new)):
        steps = dict(zip(group.new, _steps(new, group.new), strict=True))
        first = sum(start[dim] * step for dim, step in steps.items())
        last = first + sum((shape[dim] - 1) * step for dim, step in steps.items())
        for dim, step in zip(group.old, _steps(old, group.old), strict=True):
            corner[dim], sizes[dim] = first // step, last // step - first // step + 1
            first, last = first - corner[dim] * step, last - corner[dim] * step
            if sizes[dim] > 1:
                break
        for dim, step in steps.items():
            strides = replaced(strides, dim, step * unit)
        covered = math.prod(sizes[dim] for dim in group.old)
        offset, unit = offset + first * unit, unit * covered
        if covered != (wanted := math.prod(shape[dim] for dim in group.new)):
            cut = next(dim for dim in group.new if shape[dim] > 1)
            runs = 1 if last - first + 1 == wanted else shape[cut]
    if unit - math.prod(shape) <= runs * _LONGEST_GAP and unit <= _LARGEST_COVER:
        cut = None
    return _Cover(tuple(corner), tuple(sizes), offset, strides, cut)


def _steps(shape: Shape, dims: Sequence[int]) -> Shape:
    return row_major_strides(tuple(shape[dim] for dim in dims))


_FEW_PARTS = 16
_SHORTEST_RUN = 256  # In elements. With shorter runs, torch rearranges faster than the engine.


def permute(value: LazyTensor, order: Sequence[int]) -> LazyTensor:
    order = tuple(checked_dim(value.shape, dim, 0, 0) for dim in order)
    if sorted(order) != list(range(len(value.shape))):
        raise ValueError(f"{list(order)} is no order of the dimensions of {list(value.shape)}")
    shape = tuple(value.shape[dim] for dim in order)
    moved = [dim for dim in order if value.shape[dim] != 1]
    if moved == sorted(moved) or not value.numel():
        return reshape(value, shape)
    if isinstance(value, Stored):
        return value.permute(order)
    if isinstance(value, Joined):
        parts = tuple(permute(part, order) for part in value.parts)
        return Joined(parts, order.index(value.dim), shape, value.element)
    if isinstance(value, Computed) and isinstance(recipe := value.recipe, Permuted):
        return permute(recipe.block(value.start, value.shape), [recipe.order[d] for d in order])
    return Computed.whole(Permuted(value, order), shape, value.element)


def transpose(value: LazyTensor, first: int = -2, second: int = -1) -> LazyTensor:
    order = list(range(len(value.shape)))
    order[first], order[second] = order[second], order[first]
    return permute(value, order)


def reshape(value: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    """One size may be -1."""
    shape = _completed(tuple(shape), value)
    if shape == value.shape:
        return value
    if not value.numel():
        return Joined((), 0, shape, value.element)
    view: LazyTensor | None = None
    if isinstance(value, Stored):
        view = _reshaped_stored(value, shape)
    elif isinstance(value, Joined):
        view = _reshaped_joined(value, shape)
    elif isinstance(value, Computed):
        view = _reshaped_view(value, shape)
    return view or Computed.whole(Reshaped(value, shape), shape, value.element)


def unsqueeze(value: LazyTensor, dim: int) -> LazyTensor:
    dim = checked_dim((*value.shape, 1), dim, 0, 0)
    shape = (*value.shape[:dim], 1, *value.shape[dim:])
    if dim == 0 and isinstance(value, Stored) and shape[1:]:  # As for each of a model's experts.
        strides = (shape[1] * value.strides[0], *value.strides)
        return Stored(value.file, value.offset, shape, strides, value.element)
    return reshape(value, shape)


def select(value: LazyTensor, dim: int, index: int) -> LazyTensor:
    dim = checked_dim(value.shape, dim, index, 1)
    return reshape(value.narrow(dim, index, 1), value.shape[:dim] + value.shape[dim + 1 :])


def strided(value: LazyTensor, dim: int, start: int, step: int) -> LazyTensor:
    """The indices `start::step` of one dimension."""
    dim = checked_dim(value.shape, dim, start, 0)
    count = len(range(start, value.shape[dim], step))
    if count <= 1:
        return value.narrow(dim, start, count)
    first = min(start, value.shape[dim] - count * step)
    if first < 0:  # There is no room for as many whole steps.
        rest = strided(value, dim, start + step, step)
        return concatenate([value.narrow(dim, start, 1), rest], dim)
    steps = (*value.shape[:dim], count, step, *value.shape[dim + 1 :])
    return select(reshape(value.narrow(dim, first, count * step), steps), dim + 1, start - first)


def regroup(value: LazyTensor, dim: int, sizes: Sequence[int], order: Sequence[int]) -> LazyTensor:
    """Reorder one dimension: view it as `sizes`, put those in `order`, and make them one again.

    Sizes (-1, 2) in the order (1, 0) turn interleaved rows into the even ones, then the odd ones.
    """
    dim = checked_dim(value.shape, dim, 0, 0)
    split = reshape(value, (*value.shape[:dim], *sizes, *value.shape[dim + 1 :]))
    after = range(dim + len(sizes), len(split.shape))
    return reshape(permute(split, [*range(dim), *(dim + n for n in order), *after]), value.shape)


def concatenate(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    """Floats of several widths take a type that holds them all exactly."""
    first = parts[0]
    dim = checked_dim(first.shape, dim, 0, 0)
    shapes, elements = {part.shape for part in parts}, {part.element for part in parts}
    if len({(len(shape), replaced(shape, dim, 0)) for shape in shapes}) > 1:
        raise ValueError(f"the shapes {sorted(map(list, shapes))} do not join in dimension {dim}")
    if len(elements) > 1 and not elements.issubset(PLAIN_FLOATS):
        raise ValueError(f"the dtypes {sorted(e.name for e in elements)} do not join")
    if len(parts) == 1:
        return first
    widest = FLOAT64 if FLOAT64 in elements else FLOAT32
    shape = replaced(first.shape, dim, sum(part.shape[dim] for part in parts))
    return Joined(tuple(parts), dim, shape, first.element if len(elements) == 1 else widest)


def stack(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    if dim != 0:
        return concatenate([unsqueeze(part, dim) for part in parts], dim)
    runs = [tuple(run) for _, run in itertools.groupby(parts, kind_of)]
    return concatenate([Stack.of(run) if run[1:] else unsqueeze(run[0], 0) for run in runs])


kind_of = operator.attrgetter("kind")


class Stack(Joined):
    """The same block of each of `members`, which are of one kind, along a new first dimension.

    Slicing it and counting its bytes cost as much as for one member. Its `parts` are made only if
    somebody asks for them.
    """

    __slots__ = ("_parts", "members", "names", "start")

    def __init__(
        self, members: Sequence[LazyTensor], names: Sequence[str], start: Shape, block: Shape
    ) -> None:
        self.members, self.start = members, start
        self.names = names
        """Those of the members, if messages are to name them rather than the stack."""
        self.dim, self.shape, self.element = 0, (len(members), *block), members[0].element
        self._parts: tuple[LazyTensor, ...] = ()

    @classmethod
    def of(cls, members: Sequence[LazyTensor], names: Sequence[str] = ()) -> Stack:
        shape = members[0].shape
        return cls(members, names, (0,) * len(shape), shape)

    @property
    def parts(self) -> tuple[LazyTensor, ...]:  # type: ignore[override]
        self._parts = self._parts or tuple(map(self._part, self.members))
        return self._parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Joined) and (other.dim, other.parts) == (0, self.parts)

    def __reduce__(self) -> tuple[object, ...]:
        return Stack, (self.members, self.names, self.start, self.shape[1:])

    def key(self) -> Key:
        return Stack, self.start, self.shape, *[member.key() for member in self.members]

    def block(self, index: int) -> LazyTensor:
        """`select(self, 0, index)`."""
        member, shape = self.members[index], self.shape[1:]
        return member if shape == member.shape else member.crop(self.start, shape)

    def stored_parts(self) -> Iterator[Stored]:
        for index in range(len(self.members)):
            yield from self.block(index).stored_parts()

    def stored_bytes(self) -> int:
        return len(self.members) * self.block(0).stored_bytes()

    def _part(self, member: LazyTensor) -> LazyTensor:
        return unsqueeze(member, 0).crop((0, *self.start), (1, *self.shape[1:]))

    def _narrow(self, dim: int, start: int, length: int) -> LazyTensor:
        shape = replaced(self.shape, dim, length)
        if not length:
            return Joined((), 0, shape, self.element)
        if dim:
            first = replaced(self.start, dim - 1, self.start[dim - 1] + start)
            return Stack(self.members, self.names, first, shape[1:])
        if length == 1 and not self.names:
            return self._part(self.members[start])
        kept = slice(start, start + length)
        return Stack(self.members[kept], self.names[kept], self.start, shape[1:])


def files_of(values: Iterable[LazyTensor]) -> set[ByteSource]:
    """The files of the tensors' `stored_parts`, which are made only where that cannot be helped."""
    files: set[ByteSource] = set()
    for kind, run in itertools.groupby(values, type):
        if kind is Stored:
            files.update(map(operator.attrgetter("file"), run))
            continue
        for value in run:
            if isinstance(value, Stack) and _is_plain(value.members[0]):
                files |= files_of(value.members)
            elif isinstance(value, Computed) and value.mark:
                files.update([source.file for source in cast(Any, value.recipe).sources])
            elif type(value) is Joined:
                files |= files_of(value.parts)
            else:
                files.update(part.file for part in value.stored_parts())
    return files


def _is_plain(value: LazyTensor) -> bool:
    """Whether every block of it comes from the same files."""
    return isinstance(value, Stored) or (isinstance(value, Computed) and bool(value.mark))


def _completed(shape: Shape, value: LazyTensor) -> Shape:
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = replaced(shape, shape.index(-1), value.numel() // known)
    if math.prod(shape) != value.numel() or min(shape, default=0) < 0:
        raise ValueError(f"the shape {list(value.shape)} cannot become {list(shape)}")
    return shape


def _reshaped_stored(value: Stored, shape: Shape) -> LazyTensor | None:
    strides = [0] * len(shape)
    for group in groups_of(value.shape, shape):
        step = value.strides[group.old[-1]]
        dense = row_major_strides(tuple(value.shape[dim] for dim in group.old))
        if any(value.strides[dim] != n * step for dim, n in zip(group.old, dense, strict=True)):
            return _reshaped_in_parts(value, shape, group)
        for dim in reversed(group.new):
            strides[dim], step = step, step * shape[dim]
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            strides[dim] = shape[dim + 1] * strides[dim + 1] if dim + 1 < len(shape) else 1
    return Stored(value.file, value.offset, shape, tuple(strides), value.element)


def _reshaped_joined(value: Joined, shape: Shape) -> LazyTensor | None:
    parts = [part for part in value.parts if part.shape[value.dim]]
    if len(parts) == 1:
        whole = reshape(parts[0], shape)
        if whole.element is value.element:
            return whole
        return Joined((whole,), 0, shape, value.element) if shape else None
    group = next(group for group in groups_of(value.shape, shape) if value.dim in group.old)
    dim, (size, total) = group.new[0], (shape[group.new[0]], value.shape[value.dim])
    if value.dim != group.old[0] or any(part.shape[value.dim] * size % total for part in parts):
        return _reshaped_in_parts(value, shape, group)
    sizes = (part.shape[value.dim] * size // total for part in parts)
    views = (reshape(part, replaced(shape, dim, n)) for part, n in zip(parts, sizes, strict=True))
    return Joined(tuple(views), dim, shape, value.element)


def _reshaped_in_parts(value: LazyTensor, shape: Shape, group: Group) -> Joined | None:
    """Cut at places where the old and the new dimensions of `group` both begin a row."""
    old, new = group.old[0], group.new[0]
    count = math.gcd(value.shape[old], shape[new])
    length, rows = value.shape[old] // count, shape[new] // count
    cuts: Sequence[int] = range(count + 1)
    if isinstance(value, Joined) and value.dim == old:  # Only around the seams.
        seams = [position for position, _ in value.placed_parts()]
        cuts = sorted({count, *(n // length for n in seams), *(-(-n // length) for n in seams)})
    pieces = len(cuts) - 1
    if pieces == 1 or (
        pieces > _FEW_PARTS and math.prod(value.shape[old:]) < pieces * _SHORTEST_RUN
    ):
        return None
    parts = (
        reshape(
            value.narrow(old, a * length, (b - a) * length), replaced(shape, new, (b - a) * rows)
        )
        for a, b in itertools.pairwise(cuts)
    )
    return Joined(tuple(parts), new, shape, value.element)


def _reshaped_view(value: Computed, shape: Shape) -> LazyTensor | None:
    """Views do not pile up: at most a `Permuted` over a `Reshaped`, wherever that can say it."""
    recipe = value.recipe
    if isinstance(recipe, Reshaped) and (block := recipe.block(value.start, value.shape)):
        return reshape(block, shape)
    if isinstance(recipe, Permuted) and _without_ones(shape) == _without_ones(value.shape):
        block = recipe.block(value.start, value.shape)
        places = iter(dim for dim in recipe.order if block.shape[dim] != 1)
        # Each new dimension with its place in the source. Those of size 1 go in front.
        ranks = [-1 if size == 1 else next(places) for size in shape]
        inner = sorted(range(len(shape)), key=ranks.__getitem__)
        unturned = reshape(block, [shape[dim] for dim in inner])
        return permute(unturned, [inner.index(dim) for dim in range(len(shape))])
    return None


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
