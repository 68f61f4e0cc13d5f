"""The parts of a packed matrix, and torch's products on those whose layout suits them."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch.nn import functional

from shardload.loader.core.files import Key
from shardload.loader.core.values import Computed, LazyTensor, Shape, replaced
from shardload.loader.quant.recipe import Dequantize, Plain

RUN_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
"""How much of a weight is expanded, or multiplied, at a time. On a CPU, its temporaries stay under
the size that malloc maps anew each time. On a GPU, launches cost more than the arithmetic, so a
matrix of an 8B model is one run."""


class MatrixOffset(NamedTuple):
    """Where a part begins in a matrix, or in a stack of them."""

    matrix: int
    row: int
    column: int
    transposed: bool = False
    """Whether the part's rows are the matrix's columns."""

    def moved(self, dim: int, by: int) -> "MatrixOffset":
        """Along a dimension of the part, counted from the back."""
        if dim < -2:
            return self._replace(matrix=self.matrix + by)
        if (dim == -2) != self.transposed:
            return self._replace(row=self.row + by)
        return self._replace(column=self.column + by)


@dataclass(slots=True)
class PackedPart:
    """A packed matrix is the sum of its parts."""

    name: str
    place: MatrixOffset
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


class Block(Protocol):
    @property
    def size(self) -> Shape:
        """Its rows and columns."""

    @property
    def nbytes(self) -> int: ...

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """As floats, which the caller must not change."""

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        """`inputs @ block.T`"""


def row_runs(size: Shape, device: torch.device) -> Iterator[tuple[int, int]]:
    """The first row and the count of the runs that suit the device."""
    rows, columns = size
    step = max(1, RUN_ELEMENTS[device.type] // columns)
    step -= step % 64 if step > 64 else 0  # Kernels like it, and no word of codes is cut.
    return ((first, min(step, rows - first)) for first in range(0, rows, step))


@dataclass(slots=True)
class Codes:
    """A block of a quantized weight, in the tensors that store it."""

    recipe: Dequantize
    start: Shape
    shape: Shape
    """It may have dimensions of size 1 in front."""
    stored: Sequence[torch.Tensor]

    @property
    def size(self) -> Shape:
        return self.shape[-2:]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored)

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        values = self.recipe.compute(*self._narrowed(first, count), self.stored[0].device, dtype)
        return values.reshape(count, self.shape[-1])

    def plain(self, first: int, count: int) -> Plain:
        plain = self.recipe.plain(*self._narrowed(first, count))
        assert plain is not None
        return Plain._make(None if p is None else p.reshape(p.shape[-2:]) for p in plain)

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        runs = row_runs(self.size, inputs.device)
        outputs = [functional.linear(inputs, self.rows(*run, inputs.dtype)) for run in runs]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _narrowed(self, first: int, count: int) -> tuple[Shape, Shape, Sequence[torch.Tensor]]:
        if count == self.shape[-2]:
            return self.start, self.shape, self.stored
        dim = len(self.shape) - 2
        start = replaced(self.start, dim, self.start[dim] + first)
        shape = replaced(self.shape, dim, count)
        held, needed = (
            self.recipe.regions(self.start, self.shape),
            self.recipe.regions(start, shape),
        )
        views = []
        for tensor, (source, (origin, _)) in zip(self.stored, held.items(), strict=True):
            corner, sizes = needed[source]
            offsets = map(operator.sub, corner, origin)
            views.append(tensor[*(slice(at, at + n) for at, n in zip(offsets, sizes, strict=True))])
        return start, shape, views


@dataclass(slots=True)
class Floats:
    """A block that was not quantized, such as an expert that an adapter has replaced."""

    values: torch.Tensor

    @property
    def size(self) -> Shape:
        return tuple(self.values.shape)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self.values.narrow(0, first, count).to(dtype)

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, self.values.to(inputs.dtype))


@dataclass(slots=True)
class LowRankUpdate:
    """A LoRA's `scale * up @ down`, which is never multiplied out for a product."""

    up: torch.Tensor
    down: torch.Tensor
    scale: float

    @property
    def size(self) -> Shape:
        return self.up.shape[0], self.down.shape[1]

    @property
    def nbytes(self) -> int:
        return self.up.nbytes + self.down.nbytes

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        return (self.up.narrow(0, first, count).float() @ self.down.float() * self.scale).to(dtype)

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        # In float32, as peft does: the factors are too small for float16.
        narrow = functional.linear(inputs.float(), self.down.float()) * self.scale
        return functional.linear(narrow, self.up.float()).to(inputs.dtype)


_INT4_GROUPS = (256, 128, 64, 32)
_INT4_GROWTH = 9 / 8  # Its scale and offset take 4 bytes for a group, and GGUF's may take 2.
_ROWS = 16  # All three kernels want a multiple of this many rows.
_FP8_LIMIT = 448
_ALIGNMENT = 32  # The CPU's int8 kernel reads its inputs with aligned loads.
_TRIED_ROWS = 104  # Whole tiles and a part of one, be they of 32 rows (AVX2) or 64 (AVX-512).


class NativeMatmul(ABC):
    """Some rows of a block, in the layout of one kernel."""

    def __init__(self, plain: Plain, group: int) -> None:
        """`plain` has a scale for each row, and for each `group` of columns."""
        self.size: Shape = tuple(plain.codes.shape)
        self.group = group
        padding = (0, 0, 0, -self.size[0] % _ROWS)
        codes = functional.pad(plain.codes.view(torch.uint8), padding).view(plain.codes.dtype)
        grids = (None if grid is None else functional.pad(grid, padding) for grid in plain[1:])
        self.codes, self.scales = self._arrange(Plain._make((codes.contiguous(), *grids)))

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._multiply(inputs.contiguous())[:, : self.size[0]].to(inputs.dtype)

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        codes, scales = (part.narrow(0, first, count) for part in (self.codes, self.scales))
        return (codes.float() * scales).to(dtype)

    @abstractmethod
    def _arrange(self, plain: Plain) -> tuple[torch.Tensor, torch.Tensor]: ...

    @abstractmethod
    def _multiply(self, inputs: torch.Tensor) -> torch.Tensor: ...


class Int4(NativeMatmul):
    """A value is `(code - 8) * scale + offset`, with both rounded to bfloat16."""

    def _arrange(self, plain: Plain) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scale, zero, bias = plain
        offset = (8 if zero is None else 8 - zero) * scale + (0 if bias is None else bias)
        scales = torch.stack([scale.T, offset.T], dim=2).bfloat16().contiguous()
        if codes.is_cpu:
            return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1), scales
        tiles = next(n for n in (8, 4, 2) if codes.shape[1] % (16 * n) == 0)
        pairs = codes[:, ::2] << 4 | codes[:, 1::2]
        return torch._convert_weight_to_int4pack(pairs, tiles), scales

    def _multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        kernel = torch._weight_int4pack_mm_for_cpu if inputs.is_cpu else torch._weight_int4pack_mm
        return kernel(inputs.bfloat16(), self.codes, self.group, self.scales)

    def rows(self, first: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        # Torch cannot unpack its layout. Only code that reads a layer's weight comes here.
        identity = torch.eye(self.size[1], dtype=torch.bfloat16, device=self.codes.device)
        return self._multiply(identity).T.narrow(0, first, count).to(dtype)


class Int8(NativeMatmul):
    def _arrange(self, plain: Plain) -> tuple[torch.Tensor, torch.Tensor]:
        return plain.codes, plain.scale

    def _multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.data_ptr() % _ALIGNMENT:
            inputs = inputs.clone()
        return torch._weight_int8pack_mm(inputs, self.codes, self.scales[:, 0].to(inputs.dtype))


class Fp8(NativeMatmul):
    """The kernel wants FP8 inputs too. As the sum of two, they keep bfloat16's precision."""

    def _arrange(self, plain: Plain) -> tuple[torch.Tensor, torch.Tensor]:
        return plain.codes, plain.scale

    def _multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        unit = inputs.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / _FP8_LIMIT
        scaled = inputs / unit
        high = scaled.to(torch.float8_e4m3fn).float()
        terms = torch.cat([high, (scaled - high) * 16]).to(torch.float8_e4m3fn)
        one = unit.new_ones(())
        sums = torch._scaled_mm(terms, self.codes.T, one, one, out_dtype=torch.float32)
        return (sums[: len(inputs)] + sums[len(inputs) :] / 16) * unit * self.scales.T


FAST = {"cpu": (Int4, Int8), "cuda": (Int4, Fp8)}
"""A CPU imitates the FP8 product by expanding all of the weight. CUDA's int8 product gives each
output one thread, which loops over the inputs."""


def product_for(block: Codes, dtype: torch.dtype) -> tuple[type[NativeMatmul], int] | None:
    """The kernel that suits a block and its inputs' dtype, and the columns that share a scale."""
    form, device = block.recipe.plain_form(), block.stored[0].device
    (rows, columns), first = block.size, block.start[-1]
    # In other dtypes the integer kernels are missing, or slower than expanding.
    if form is None or dtype != torch.bfloat16 or columns % 32:
        return None
    width = form.block[1]
    one_group = first // width == (first + columns - 1) // width
    kind: type[NativeMatmul]
    if form.bits == 4:
        fitting = (n for n in _INT4_GROUPS if columns % n == 0)
        group = next((n for n in fitting if one_group or width % n == first % n == 0), 0)
        if not group or rows * columns * (1 / 2 + 4 / group) > block.nbytes * _INT4_GROWTH:
            return None
        kind = Int4
    elif one_group and form.centred and form.element.dtype == torch.int8:
        kind, group = Int8, columns
    elif one_group and form.centred and form.element.dtype == torch.float8_e4m3fn:
        kind, group = Fp8, columns
    else:
        return None
    return (kind, group) if kind in FAST[device.type] and works(kind, device) else None


def arranged(
    block: Codes, first: int, count: int, kind: type[NativeMatmul], group: int
) -> NativeMatmul:
    form, plain = block.recipe.plain_form(), block.plain(first, count)
    assert form is not None
    corner, device = (block.start[-2] + first, block.start[-1]), plain.codes.device
    rows, columns = (
        (torch.arange(0, size, step, device=device) + start % extent) // extent
        for start, size, step, extent in zip(
            corner, plain.codes.shape, (1, group), form.block, strict=True
        )
    )
    grids = (None if grid is None else grid[rows][:, columns] for grid in plain[1:])
    return kind(Plain._make((plain.codes, *grids)), group)


@functools.cache
def works(kind: type[NativeMatmul], device: torch.device) -> bool:
    """These kernels are private to torch, and some GPUs lack them. So each is tried before use."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (_TRIED_ROWS, 256), generator=generator, device="cpu").to(device)
    groups = 2 if kind is Int4 else 1
    scale = torch.rand(_TRIED_ROWS, groups, generator=generator, device="cpu").to(device)
    inputs = torch.randn(3, 256, generator=generator, device="cpu").to(device, torch.bfloat16)
    stored = {Int4: torch.uint8, Int8: torch.int8, Fp8: torch.float8_e4m3fn}[kind]
    group = 256 // groups
    expected = inputs.float() @ (codes * scale.repeat_interleave(group, dim=1)).T
    try:
        found = kind(Plain(codes.float().to(stored), scale, None, None), group).linear(inputs)
    except (RuntimeError, AttributeError, TypeError, ValueError):
        return False
    return bool((found - expected).norm() < expected.norm() / 100)
