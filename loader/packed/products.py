"""Torch's products on integers and FP8, for the blocks whose layout they fit."""

import functools
from abc import ABC, abstractmethod

import torch
from torch.nn import functional

from shardload.loader.core.values import Shape
from shardload.loader.packed.blocks import Codes
from shardload.loader.quantized.recipe import Plain

_INT4_GROUPS = (256, 128, 64, 32)
_INT4_GROWTH = 9 / 8  # Its scale and offset take 4 bytes for a group, and GGUF's may take 2.
_ROWS = 16  # All three kernels want a multiple of this many rows.
_FP8_LIMIT = 448
_ALIGNMENT = 32  # The CPU's int8 kernel reads its inputs with aligned loads.
_TRIED_ROWS = 104  # Whole tiles and a part of one, be they of 32 rows (AVX2) or 64 (AVX-512).


class Product(ABC):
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


class Int4(Product):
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


class Int8(Product):
    def _arrange(self, plain: Plain) -> tuple[torch.Tensor, torch.Tensor]:
        return plain.codes, plain.scale

    def _multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.data_ptr() % _ALIGNMENT:
            inputs = inputs.clone()
        return torch._weight_int8pack_mm(inputs, self.codes, self.scales[:, 0].to(inputs.dtype))


class Fp8(Product):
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


def product_for(block: Codes, dtype: torch.dtype) -> tuple[type[Product], int] | None:
    """The kernel that suits a block and its inputs' dtype, and the columns that share a scale."""
    form, device = block.recipe.plain_form(), block.stored[0].device
    (rows, columns), first = block.size, block.start[-1]
    # In other dtypes the integer kernels are missing, or slower than expanding.
    if form is None or dtype != torch.bfloat16 or columns % 32:
        return None
    width = form.block[1]
    one_group = first // width == (first + columns - 1) // width
    kind: type[Product]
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


def arranged(block: Codes, first: int, count: int, kind: type[Product], group: int) -> Product:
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
def works(kind: type[Product], device: torch.device) -> bool:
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
