"""The recipe of every dequantized weight: a decoder, and the stored tensors that it reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from shardload.loader.core.dtypes import BY_CODE, FLOAT32, ElementType
from shardload.loader.core.formulas import Coding, Formula
from shardload.loader.core.values import Computed, Joined, LazyTensor, Shape, Stored
from shardload.loader.core.views import Stack
from shardload.loader.quant.decoder import Decoder, GridBlock, Held

if TYPE_CHECKING:
    import torch

_INT8, _UINT8 = BY_CODE["I8"], BY_CODE["U8"]
_SMALLEST_BLOCK = 8  # For a formula, whose scales are read whole and must stay small.


class PlainForm(NamedTuple):
    """A scheme whose values are `(codes - zero) * scale + bias`, with grids over plain codes."""

    element: ElementType
    """Of the codes: uint8 for fewer than 8 bits, int8 for 8, or a kind of FP8."""
    bits: int
    block: Shape
    """The rows and columns that share a scale. It may be larger than the matrix."""
    centred: bool
    """Whether there is neither a zero nor a bias."""


class Plain(NamedTuple):
    """A block in its `PlainForm`. The float32 grids have a value for each group that it touches."""

    codes: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None
    bias: torch.Tensor | None


@dataclass(frozen=True, slots=True)
class Dequantize:
    sources: tuple[LazyTensor, ...]
    decoder: Decoder

    def regions(self, start: Shape, shape: Shape) -> dict[int, GridBlock]:
        """Where each of `inputs` lies in its source. Those of a smaller block lie within them."""
        return dict(self.decoder.regions(self.sources, start, shape))

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.sources[n].crop(*region) for n, region in self.regions(start, shape).items()]

    def compute(
        self,
        start: Shape,
        shape: Shape,
        inputs: Sequence[torch.Tensor],
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """In float32, or rounded once to `dtype`. `inputs` may be views, and stay as they are."""
        import torch

        from shardload.loader.quant.arithmetic import decode

        held = self._held(start, shape, inputs)
        return decode(self.decoder, start, shape, held, dtype or torch.float32)

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        decoder, codes = self.decoder, self.sources[self.decoder.source]
        block = decoder.block_of(len(shape))
        if decoder.flat_width or math.prod(block) < _SMALLEST_BLOCK:
            return None
        if not (isinstance(codes, Stored) or _is_stored_rows(codes, codes.element)):
            return None
        regions = self.regions(start, shape)
        start, shape = decoder.turned(start), decoder.turned(shape)
        if not (decoding := decoder.decoding(codes.element, start, shape, block)):
            return None
        decoding = decoding._replace(transposed=decoder.transposed)
        touched = decoder.touched(start, shape)
        grids = [self._grid(grid, *touched) if grid else None for grid in decoder.grids]
        order = decoder.groups and self.sources[n := decoder.groups.source].crop(*regions[n])
        return Formula(codes.crop(*regions[decoder.source]), decoding, (*grids, order))

    def bound(self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor]) -> float:
        from shardload.loader.quant.arithmetic import bound

        return bound(self.decoder, start, shape, self._held(start, shape, inputs))

    def plain_form(self) -> PlainForm | None:
        """None for code tables, and for groups that are not blocks of the matrix."""
        decoder, coding = self.decoder, self.decoder.coding
        irregular = decoder.groups or decoder.flat_width or decoder.divides or decoder.plus
        if irregular or not decoder.scale or (coding and (coding.table or coding.floats)):
            return None
        block, centred = decoder.turned(decoder.block_of(2)), not (decoder.zero or decoder.bias)
        if coding is None:
            element = self.sources[decoder.source].element
            fits = element.bits == 8 and element is not _UINT8
            return PlainForm(element, 8, block, centred) if fits else None
        centred &= coding.flip_and_offset[1] == (128 if coding.bits == 8 else 0)
        return PlainForm(_INT8 if coding.bits == 8 else _UINT8, coding.bits, block, centred)

    def plain(self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor]) -> Plain | None:
        """The block as torch's integer and FP8 products take it, if it has a `plain_form`."""
        import torch

        from shardload.loader.quant.arithmetic import decode, scales_of

        if self.plain_form() is None:
            return None
        decoder, held = self.decoder, self._held(start, shape, inputs)
        start, shape, codes = decoder.turned(start), decoder.turned(shape), held[decoder.source]
        scale, zero, bias = scales_of(decoder, start, shape, held)[2:]
        assert scale is not None
        if coding := decoder.coding:
            offset = coding.flip_and_offset[1] - (128 if coding.bits == 8 else 0)
            # By the kernel, which is far faster than torch's shifts. bfloat16 holds 8 bits exactly.
            codes = decode(Decoder(decoder.source, coding), start, shape, held, torch.bfloat16)
            codes = codes.add_(offset).to(torch.int8 if coding.bits == 8 else torch.uint8)
            if offset:
                zero = torch.full_like(scale, offset) if zero is None else zero + offset
        plain = Plain(codes, scale * decoder.times, zero, bias)
        if decoder.transposed:
            return Plain._make(None if part is None else part.mT for part in plain)
        return plain

    def _grid(self, grid: Decoder, start: Shape, shape: Shape) -> LazyTensor:
        value = Computed(Dequantize(self.sources, grid), start, shape, FLOAT32)
        return value.recipe.inputs(start, shape)[0] if grid == Decoder(grid.source) else value

    def _held(self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor]) -> Held:
        return dict(zip(self.regions(start, shape), inputs, strict=True))


def _is_stored_rows(value: LazyTensor, element: ElementType) -> bool:
    """As GGUF's reordered rows are. Other kinds may arrive as another type, or as views."""
    if isinstance(value, Joined):
        return all(_is_stored_rows(part, element) for part in value.parts)
    return isinstance(value, Stored) and value.element is element and value.strides[-1] == 1


def affine(
    codes: LazyTensor,
    scale: LazyTensor,
    block: Shape,
    element: ElementType,
    *,
    zero: LazyTensor | None = None,
    bias: LazyTensor | None = None,
    coding: Coding | None = None,
    columns: int | None = None,
) -> Computed:
    """`decoded`, for grids that are tensors of their own. Packed rows hold `columns` codes."""
    sources = [value for value in (codes, scale, zero, bias) if value is not None]
    minus = None if zero is None else Decoder(2)
    plus = None if bias is None else Decoder(len(sources) - 1)
    shape = (*codes.shape[:-1], codes.shape[-1] if columns is None else columns)
    return decoded(Decoder(0, coding, block, Decoder(1), minus, plus), sources, shape, element)


def decoded(
    decoder: Decoder, sources: Sequence[LazyTensor], shape: Shape, element: ElementType
) -> Computed:
    """The caller has checked that the sources have the shapes which `decoder` implies."""
    return Computed.whole(Dequantize(tuple(sources), decoder), shape, element)


def is_quantized(value: LazyTensor) -> bool:
    """Whether any of it is dequantized on the way."""
    if isinstance(value, Stack):
        return is_quantized(value.block(0))
    if isinstance(value, Joined):
        return any(map(is_quantized, value.parts))
    if not isinstance(value, Computed) or not value.numel():
        return False
    recipe = value.recipe
    return isinstance(recipe, Dequantize) or any(
        map(is_quantized, recipe.inputs(value.start, value.shape))
    )
