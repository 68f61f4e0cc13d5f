"""GGUF's block types, as rows of data over the decoder.

A block is a run of values from one row, stored with its scales. The larger ones are made of
groups, each with a small integer that multiplies the block's scale.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardload.loader.core.dtypes import FLOAT16
from shardload.loader.core.formulas import FP4, BitField, Coding, float_at, in_a_row
from shardload.loader.quant.decoder import Decoder


class BlockType(NamedTuple):
    values: int
    nbytes: int
    decoder: Decoder
    """Its one source has the bytes of each row's blocks."""
    scaled_decoder: Decoder | None = None
    """For a type that may have a factor in a tensor of its own: a second source, by row."""


class _Integers(NamedTuple):
    """A `Coding`, before the size of its block is known."""

    fields: tuple[BitField, ...]
    offset: int = 0
    signed: bool = False
    table: tuple[float, ...] | None = None


class _Factor(NamedTuple):
    at: int | _Integers
    """The byte at which the block has a float16, or the code that stands in for one."""
    groups: _Integers | None = None
    times: int = 1


def _planes(width: int, count: int, byte: int, run: int) -> BitField:
    """Values fill the lowest bits of `run` bytes, then their next bits, then the next `run`."""
    per_byte = 8 // width
    places = (divmod(index, run) for index in range(count))
    return BitField(
        width,
        tuple(8 * (byte + n // per_byte * run + i) + n % per_byte * width for n, i in places),
    )


def _six_bits(byte: int, nibble: int) -> _Integers:
    """Four in the low bits of four bytes. Four more in the bits above those, and in nibbles."""

    def four(first: int, bit: int) -> Sequence[int]:
        return range(8 * first + bit, 8 * (first + 4), 8)

    low = BitField(4, (*four(byte, 0), *four(12, 4 * nibble)))
    return _Integers((low, BitField(2, (*four(byte, 4), *four(byte, 6)))))


def _block(nbytes: int, codes: _Integers, scale: _Factor, bias: _Factor | None = None) -> BlockType:
    def times(integers: _Integers, factor: _Factor, bias: _Factor | None = None) -> Decoder:
        coding = Coding(nbytes, *integers)
        size = coding.count // (len(factor.groups.fields[0].positions) if factor.groups else 1)
        return Decoder(0, coding, (size,), grid(factor), bias=grid(bias) if bias else None)

    def grid(factor: _Factor) -> Decoder:
        if factor.groups:
            return replace(times(factor.groups, _Factor(factor.at)), times=factor.times)
        if isinstance(factor.at, int):
            return Decoder(coding=float_at(factor.at, nbytes, FLOAT16))
        return Decoder(coding=Coding(nbytes, *factor.at))

    return BlockType(len(codes.fields[0].positions), nbytes, times(codes, scale, bias))


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# MXFP4 as llama.cpp has it: doubled codes and halved scales, which keeps the largest scale finite.
_DOUBLED_FP4 = tuple(2 * value for value in FP4)
_HALVED_E8M0 = tuple(2.0 ** (code - 128) for code in range(256))
_K_SCALES, _K_MINIMA = _Factor(0, _six_bits(4, 0)), _Factor(2, _six_bits(8, 1), -1)

BLOCK_TYPES = {
    "Q4_0": _block(18, _Integers((_planes(4, 32, 2, 16),), 8), _Factor(0)),
    "Q4_1": _block(20, _Integers((_planes(4, 32, 4, 16),)), _Factor(0), _Factor(2)),
    "Q5_0": _block(22, _Integers((_planes(4, 32, 6, 16), in_a_row(1, 32, 2)), 16), _Factor(0)),
    "Q5_1": _block(
        24, _Integers((_planes(4, 32, 8, 16), in_a_row(1, 32, 4))), _Factor(0), _Factor(2)
    ),
    "Q8_0": _block(34, _Integers((in_a_row(8, 32, 2),), signed=True), _Factor(0)),
    "Q2_K": _block(
        84,
        _Integers((_planes(2, 256, 16, 32),)),
        _Factor(80, _Integers((BitField(4, tuple(range(0, 128, 8))),))),
        _Factor(82, _Integers((BitField(4, tuple(range(4, 128, 8))),)), -1),
    ),
    "Q3_K": _block(
        110,
        _Integers((_planes(2, 256, 32, 32), _planes(1, 256, 0, 32)), 4),
        _Factor(108, _Integers((_planes(4, 16, 96, 8), _planes(2, 16, 104, 4)), 32)),
    ),
    "Q4_K": _block(144, _Integers((_planes(4, 256, 16, 32),)), _K_SCALES, _K_MINIMA),
    "Q5_K": _block(
        176, _Integers((_planes(4, 256, 48, 32), _planes(1, 256, 16, 32))), _K_SCALES, _K_MINIMA
    ),
    "Q6_K": _block(
        210,
        _Integers((_planes(4, 256, 0, 64), _planes(2, 256, 128, 32)), 32),
        _Factor(208, _Integers((in_a_row(8, 16, 192),), signed=True)),
    ),
    "IQ4_NL": _block(18, _Integers((_planes(4, 32, 2, 16),), table=_NON_LINEAR), _Factor(0)),
    "IQ4_XS": _block(
        136,
        _Integers((_planes(4, 256, 8, 16),), table=_NON_LINEAR),
        _Factor(0, _Integers((in_a_row(4, 8, 4), in_a_row(2, 8, 2)), 32)),
    ),
    "MXFP4": _block(
        17,
        _Integers((_planes(4, 32, 1, 16),), table=_DOUBLED_FP4),
        _Factor(_Integers((in_a_row(8, 1, 0),), table=_HALVED_E8M0)),
    ),
}
