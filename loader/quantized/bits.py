"""Small integers that are packed into words as a little-endian bit stream."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardload.loader.core.dtypes import BY_CODE
from shardload.loader.core.formulas import Formula, Integers, as_bytes
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored, replaced

if TYPE_CHECKING:
    import torch

_WORD_BITS = 32


def packed_length(count: int, bits: int) -> int:
    """The number of words that `count` values take."""
    return -(-count * bits // _WORD_BITS)


def unpacked(
    words: LazyTensor, bits: int, count: int, dim: int = -1, *, signed: bool = False
) -> LazyTensor:
    """The first `count` values of 1 to 8 `bits` along `dim` of 32-bit `words`, as uint8.

    The first value has the lowest bits of the first word, and a value may straddle two words.
    `signed` values are stored with half their range added, and come as int8.
    """
    dim %= len(words.shape)
    shape = replaced(words.shape, dim, count)
    element = BY_CODE["I8" if signed else "U8"]
    return Computed.whole(_Unpacking(words, bits, dim, signed), shape, element)


@dataclass(frozen=True, slots=True)
class _Unpacking:
    words: LazyTensor
    bits: int
    dim: int
    signed: bool

    def _lead(self, start: Shape) -> int:
        """How many values lie between the block and the last one that begins a word."""
        return start[self.dim] % (_WORD_BITS // math.gcd(_WORD_BITS, self.bits))

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        dim = self.dim
        first = packed_length(start[dim] - self._lead(start), self.bits)
        stop = packed_length(start[dim] + shape[dim], self.bits)
        return [self.words.crop(replaced(start, dim, first), replaced(shape, dim, stop - first))]

    def formula(self, start: Shape, shape: Shape) -> Formula | None:
        """Where the block is made of whole bytes, each with one value or two."""
        whole_bytes = self.bits in (4, 8) and (start[-1] | shape[-1]) * self.bits % 8 == 0
        if self.dim < len(shape) - 1 or not whole_bytes:
            return None
        words = self.words.crop((*start[:-1], 0), (*shape[:-1], self.words.shape[-1]))
        if (stream := as_bytes(words)) is None:
            return None
        codes = stream.narrow(1, start[-1] * self.bits // 8, shape[-1] * self.bits // 8)
        assert isinstance(codes, Stored)
        return Formula(codes, Integers(self.bits, 0, self.signed << (self.bits - 1)))

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        import torch

        words = inputs[0].view(torch.int32).movedim(self.dim, -1)
        # Flattening gives even a dimension of size 1 the unit stride that a view as bytes needs.
        stream = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
        values = _split(stream, self.bits).narrow(-1, self._lead(start), shape[self.dim])
        if self.signed:
            values = values.sub_(1 << (self.bits - 1)).view(torch.int8)  # Bytes wrap around.
        return values.movedim(-1, self.dim)


def _split(stream: torch.Tensor, bits: int) -> torch.Tensor:
    """The values in the bytes of the last dimension. Nothing wider than a byte is allocated."""
    import torch

    period = bits // math.gcd(8, bits)  # After this many bytes, a value begins a byte again.
    if padding := -stream.shape[-1] % period:
        stream = torch.nn.functional.pad(stream, (0, padding))
    runs = stream.unflatten(-1, (-1, period))
    values = []
    for position in range(0, 8 * period, bits):
        byte, shift = divmod(position, 8)
        value = runs[..., byte] >> shift
        if shift + bits > 8:
            value |= runs[..., byte + 1] << (8 - shift)
        values.append(value.bitwise_and_((1 << bits) - 1))
    return torch.stack(values, -1).flatten(-2)
