"""The recipe of every dequantized weight: a decoder, and the stored tensors that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardload.loader.core.dtypes import PLAIN_FLOATS, ElementType
from shardload.loader.core.formulas import Coding, Formula
from shardload.loader.core.values import Computed, Joined, LazyTensor, Shape, Stored
from shardload.loader.core.views import Stack, reshape, transpose
from shardload.loader.quant.decoder import Decoder, GridBlock, Held

if TYPE_CHECKING:
    import torch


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

        held = self.held(start, shape, inputs)
        return decode(self.decoder, start, shape, held, dtype or torch.float32)

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        codes, elements = self.sources[self.decoder.source], tuple(s.element for s in self.sources)
        strides = codes.strides if isinstance(codes, Stored) else ()
        encoded = self.decoder.encoded(elements, strides, start, shape)
        if not encoded or not all(map(_arrives_as_it_is, self.sources)):
            return None
        sources: list[LazyTensor | None] = [None] * len(self.sources)
        for number, region in self.regions(start, shape).items():
            value = self.sources[number].crop(*region)
            if reader := encoded.decoding.readers.get(number):
                value = (
                    reshape(value, reader.padded(value.shape))
                    if reader.dims > len(value.shape)
                    else value
                )
                value = transpose(value) if reader.turned else value
            sources[number] = value
        return Formula(encoded, tuple(sources))

    def bound(self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor]) -> float:
        from shardload.loader.quant.arithmetic import bound

        return bound(self.decoder, start, shape, self.held(start, shape, inputs))

    def held(self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor]) -> Held:
        return dict(zip(self.regions(start, shape), inputs, strict=True))


def _arrives_as_it_is(value: LazyTensor) -> bool:
    """Floats that are computed or cast may arrive as another type. Integers never do."""
    return isinstance(value, Stored) or value.element not in PLAIN_FLOATS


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
