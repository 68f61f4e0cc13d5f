"""GGUF's block types, as rows of data over the decoder.

A block is a run of values from one row, stored with its scales. The larger ones are made of
groups, each with a small integer that multiplies the block's scale. In IQ1 to IQ3 a code stands for
four or eight values, from tables that the `gguf` package has.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, quants

from shardload.loader.core.dtypes import FLOAT16
from shardload.loader.core.formulas import BitField, Codebook, Coding, float_at, in_a_row, looked_up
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


_Codes = _Integers | tuple[Codebook, ...]


class _Factor(NamedTuple):
    at: int | _Codes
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


def _in_words(width: int, words: range, *bits: int) -> BitField:
    """At these bits of each word. `words` has their first bytes."""
    return BitField(width, tuple(8 * byte + bit for byte in words for bit in bits))


def _block(nbytes: int, codes: _Codes, scale: _Factor, bias: _Factor | None = None) -> BlockType:
    def coding(codes: _Codes) -> Coding:
        return Coding(nbytes, *codes) if isinstance(codes, _Integers) else looked_up(nbytes, *codes)

    def times(codes: _Codes, factor: _Factor, bias: _Factor | None = None) -> Decoder:
        own, scales = coding(codes), grid(factor)
        assert scales.coding is not None
        size = own.count // scales.coding.count
        return Decoder(0, own, (size,), scales, bias=grid(bias) if bias else None)

    def grid(factor: _Factor) -> Decoder:
        if factor.groups:
            return replace(times(factor.groups, _Factor(factor.at)), times=factor.times)
        if isinstance(factor.at, int):
            return Decoder(coding=float_at(factor.at, nbytes, FLOAT16))
        return Decoder(coding=coding(factor.at))

    decoder = times(codes, scale, bias)
    assert decoder.coding is not None
    return BlockType(decoder.coding.count, nbytes, decoder)


def _with_factor(kind: BlockType) -> BlockType:
    assert kind.decoder.scale is not None
    scale = replace(kind.decoder.scale, block=(_WHOLE_ROW,), scale=Decoder(1))
    return kind._replace(scaled_decoder=replace(kind.decoder, scale=scale))


def _book(entries: Any, *fields: BitField, firsts: tuple[int, ...] = ()) -> Codebook:
    """`entries` has a row for each code."""
    table = np.asarray(entries, np.float32)
    return Codebook(fields, table.shape[-1], table.tobytes(), firsts)


def _grid(kind: Any) -> Any:
    kind.init_grid()
    return kind.grid.reshape(kind.grid_shape)


def _signs(field: BitField) -> Codebook:
    """Of eight values. With seven bits, the eighth makes the number of negative ones even."""
    masks = bytes(range(256)) if field.width == 8 else quants.IQ2_XXS.ksigns
    bits = np.unpackbits(np.frombuffer(masks, np.uint8)[:, None], axis=1, bitorder="little")
    return _book(1.0 - 2.0 * bits, field)


def _odd(field: BitField, unit: float = 1) -> _Integers:
    """A code stands for an odd number of units."""
    return _Integers((field,), table=tuple((2 * n + 1) * unit for n in range(1 << field.width)))


def _ternary() -> Codebook:
    """A byte is a fraction with five digits in base 3. There is a table for each digit."""
    runs = ((range(32), 5), (range(32, 48), 5), (range(48, 52), 4))
    places = [(byte, digit) for run, digits in runs for digit in range(digits) for byte in run]
    digits = [[(byte * 3**digit % 256 * 3 >> 8) - 1] for digit in range(5) for byte in range(256)]
    field = BitField(8, tuple(8 * byte for byte, _ in places))
    return _book(digits, field, firsts=tuple(256 * digit for _, digit in places))


_WHOLE_ROW = 1 << 29
_BYTES = np.arange(256, dtype=np.uint8)
_NON_LINEAR = quants.IQ4_NL.kvalues
# FP4 as llama.cpp has it: doubled codes and halved scales, which keeps the largest scale finite.
_DOUBLED_FP4 = quants.MXFP4.kvalues
_HALVED_E8M0 = tuple(quants.MXFP4.e8m0_to_fp32_half(_BYTES).tolist())
_HALVED_E4M3 = tuple(quants.NVFP4.ue4m3_to_fp32(_BYTES).tolist())
_K_SCALES, _K_MINIMA = _Factor(0, _six_bits(4, 0)), _Factor(2, _six_bits(8, 1), -1)
# The bit above an index says which way its vector is shifted.
_IQ1 = np.concatenate([_grid(quants.IQ1_S) + sign * quants.IQ1_S.delta for sign in (1, -1)])
# IQ1_M spreads its float16 over the last bits of four words.
_IQ1_M_SCALE = _book(
    np.arange(1 << 16, dtype=np.uint16).view(np.float16)[:, None],
    *(BitField(4, (8 * byte + 12,)) for byte in range(48, 56, 2)),
)

_LAYOUTS: dict[str, tuple[Any, ...]] = {
    "Q1_0": (_Integers((in_a_row(1, 128, 2),), table=(-1, 1)), _Factor(0)),
    "Q2_0": (_Integers((in_a_row(2, 64, 2),), 1), _Factor(0)),
    "Q4_0": (_Integers((_planes(4, 32, 2, 16),), 8), _Factor(0)),
    "Q4_1": (_Integers((_planes(4, 32, 4, 16),)), _Factor(0), _Factor(2)),
    "Q5_0": (_Integers((_planes(4, 32, 6, 16), in_a_row(1, 32, 2)), 16), _Factor(0)),
    "Q5_1": (_Integers((_planes(4, 32, 8, 16), in_a_row(1, 32, 4))), _Factor(0), _Factor(2)),
    "Q8_0": (_Integers((in_a_row(8, 32, 2),), signed=True), _Factor(0)),
    "Q2_K": (
        _Integers((_planes(2, 256, 16, 32),)),
        _Factor(80, _Integers((_in_words(4, range(16), 0),))),
        _Factor(82, _Integers((_in_words(4, range(16), 4),)), -1),
    ),
    "Q3_K": (
        _Integers((_planes(2, 256, 32, 32), _planes(1, 256, 0, 32)), 4),
        _Factor(108, _Integers((_planes(4, 16, 96, 8), _planes(2, 16, 104, 4)), 32)),
    ),
    "Q4_K": (_Integers((_planes(4, 256, 16, 32),)), _K_SCALES, _K_MINIMA),
    "Q5_K": (_Integers((_planes(4, 256, 48, 32), _planes(1, 256, 16, 32))), _K_SCALES, _K_MINIMA),
    "Q6_K": (
        _Integers((_planes(4, 256, 0, 64), _planes(2, 256, 128, 32)), 32),
        _Factor(208, _Integers((in_a_row(8, 16, 192),), signed=True)),
    ),
    "TQ1_0": ((_ternary(),), _Factor(52)),
    "TQ2_0": (_Integers((_planes(2, 256, 0, 32),), 1), _Factor(64)),
    "IQ1_S": (
        (
            _book(
                _IQ1,
                in_a_row(8, 32, 2),
                _in_words(3, range(34, 50, 2), 0, 3, 6, 9),
                _in_words(1, range(34, 50, 2), 15, 15, 15, 15),
            ),
        ),
        _Factor(0, _odd(_in_words(3, range(34, 50, 2), 12))),
    ),
    "IQ1_M": (
        (_book(_IQ1, in_a_row(8, 32), in_a_row(4, 32, 32)),),
        _Factor((_IQ1_M_SCALE,), _odd(_in_words(3, range(48, 56, 2), 0, 3, 6, 9))),
    ),
    "IQ2_XXS": (
        (
            _book(_grid(quants.IQ2_XXS), _in_words(8, range(2, 66, 8), 0, 8, 16, 24)),
            _signs(_in_words(7, range(6, 66, 8), 0, 7, 14, 21)),
        ),
        _Factor(0, _odd(_in_words(4, range(6, 66, 8), 28), 1 / 8)),
    ),
    "IQ2_XS": (
        (
            _book(
                _grid(quants.IQ2_XS),
                _in_words(8, range(2, 66, 2), 0),
                _in_words(1, range(2, 66, 2), 8),
            ),
            _signs(_in_words(7, range(2, 66, 2), 9)),
        ),
        _Factor(0, _odd(in_a_row(4, 16, 66), 1 / 8)),
    ),
    "IQ2_S": (
        (
            _book(_grid(quants.IQ2_S), in_a_row(8, 32, 2), in_a_row(2, 32, 66)),
            _signs(in_a_row(8, 32, 34)),
        ),
        _Factor(0, _odd(in_a_row(4, 16, 74), 1 / 8)),
    ),
    "IQ3_XXS": (
        (
            _book(_grid(quants.IQ3_XXS), in_a_row(8, 64, 2)),
            _signs(_in_words(7, range(66, 98, 4), 0, 7, 14, 21)),
        ),
        _Factor(0, _odd(_in_words(4, range(66, 98, 4), 28), 1 / 4)),
    ),
    "IQ3_S": (
        (
            _book(_grid(quants.IQ3_S), in_a_row(8, 64, 2), in_a_row(1, 64, 66)),
            _signs(in_a_row(8, 32, 74)),
        ),
        _Factor(0, _odd(in_a_row(4, 8, 106))),
    ),
    "IQ4_NL": (_Integers((_planes(4, 32, 2, 16),), table=_NON_LINEAR), _Factor(0)),
    "IQ4_XS": (
        _Integers((_planes(4, 256, 8, 16),), table=_NON_LINEAR),
        _Factor(0, _Integers((in_a_row(4, 8, 4), in_a_row(2, 8, 2)), 32)),
    ),
    "MXFP4": (
        _Integers((_planes(4, 32, 1, 16),), table=_DOUBLED_FP4),
        _Factor(_Integers((in_a_row(8, 1, 0),), table=_HALVED_E8M0)),
    ),
    "NVFP4": (
        _Integers((_planes(4, 64, 4, 8),), table=_DOUBLED_FP4),
        _Factor(_Integers((in_a_row(8, 4, 0),), table=_HALVED_E4M3)),
    ),
}
"""The codes of each type, its scale, and any bias."""

# llama.cpp writes Q2_0, which gguf 0.19 does not have yet.
TYPE_NAMES = {42: "Q2_0", **{kind.value: kind.name for kind in GGML_QUANT_SIZES}}
_NBYTES = {"Q2_0": 18, **{kind.name: nbytes for kind, (_, nbytes) in GGML_QUANT_SIZES.items()}}
BLOCK_TYPES = {name: _block(_NBYTES[name], *layout) for name, layout in _LAYOUTS.items()}
BLOCK_TYPES["NVFP4"] = _with_factor(BLOCK_TYPES["NVFP4"])
