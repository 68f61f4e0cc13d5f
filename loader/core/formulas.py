"""The arithmetic that a device can do in one pass over a stored matrix.

(codes - zero) * scale * times + bias, plus any number of products alpha * up @ down

DoRA then scales each row to a length.

A recipe whose blocks have that form says so in a method `formula(start, shape)`. Its `compute`
stays the definition, and serves wherever the answer is None.
"""

from __future__ import annotations

import array
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from shardload.loader.core.dtypes import BFLOAT16, BY_CODE, FLOAT16, FLOAT32, ElementType
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored

if TYPE_CHECKING:
    import torch

FP4 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
"""E2M1, as a table."""


class BitField(NamedTuple):
    """Some bits of each value of a period."""

    width: int
    positions: tuple[int, ...]
    """Of each value's lowest bit. Bit `n` is bit `n % 8` of byte `n // 8` of the period."""


@dataclass(frozen=True, eq=False, repr=False)
class Codebook:
    """Codes of up to 16 bits, each of which stands for `length` values in a row."""

    fields: tuple[BitField, ...]
    """Each has at most 8 bits."""
    length: int
    entries: bytes
    """Of float32."""
    firsts: tuple[int, ...] = ()
    """If given, the entry that each code of a period counts from."""

    @property
    def floats(self) -> Sequence[float]:
        return array.array("f", self.entries)

    @functools.cached_property
    def largest(self) -> float:
        return max(map(abs, self.floats))

    def values(self, periods: torch.Tensor) -> torch.Tensor:
        import torch

        entries, firsts = _entries(self, periods.device)
        codes = _codes(self.fields, periods, torch.int32).add_(firsts)
        return torch.nn.functional.embedding(codes, entries).flatten(-3)


@dataclass(frozen=True, eq=False)
class Coding:
    """A row is a series of periods, each with `count` values in `nbytes` bytes.

    Other codings may use other bits of the same bytes. A code has at most 8 bits.
    """

    nbytes: int
    fields: tuple[BitField, ...]
    """The parts of a code, with its lowest bits first."""
    offset: int = 0
    """A code stands for `code - offset`,"""
    signed: bool = False
    """or is in two's complement,"""
    table: tuple[float, ...] | None = None
    """or is an index into these values,"""
    floats: ElementType | None = None
    """or is the one float of its period (`float_at`)."""
    books: tuple[Codebook, ...] = ()
    """Or there are no fields, and a value is the product of what these give (`looked_up`)."""

    def key(self) -> Coding:
        return self  # One object for each coding: the functions below remember theirs.

    @functools.cached_property
    def count(self) -> int:
        if self.books:
            return len(self.books[0].fields[0].positions) * self.books[0].length
        return len(self.fields[0].positions)

    @property
    def is_integer(self) -> bool:
        return not (self.table or self.floats or self.books)

    @property
    def largest(self) -> float:
        """No value has a larger magnitude. Not for floats."""
        if self.books:
            return math.prod(book.largest for book in self.books)
        return max(map(abs, self.table)) if self.table else 1 << self.bits

    @functools.cached_property
    def bits(self) -> int:
        return sum(field.width for field in self.fields)

    @functools.cached_property
    def flip_and_offset(self) -> tuple[int, int]:
        """Without a table, a code stands for `(code ^ flip) - offset`."""
        flip = 1 << self.bits >> 1 if self.signed else 0
        return flip, flip + self.offset

    def codes(self, rows: torch.Tensor) -> torch.Tensor:
        """As uint8, from the bytes of whole periods."""
        return _codes(self.fields, self._periods(rows), rows.dtype).flatten(-2)

    def values(self, rows: torch.Tensor) -> torch.Tensor:
        """As float32, from the bytes of whole periods."""
        if self.books:
            factors = (book.values(self._periods(rows)) for book in self.books)
            return functools.reduce(operator.imul, factors)
        if self.floats:
            periods = self._periods(rows)
            own = periods.narrow(-1, self.fields[0].positions[0] // 8, self.floats.size)
            return own.flatten().clone().view(self.floats.dtype).view(own.shape[:-1]).float()
        return meanings(self, rows.device)[self.codes(rows).int()]

    def _periods(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.view(*rows.shape[:-1], rows.shape[-1] // self.nbytes, self.nbytes)


def _codes(fields: Sequence[BitField], periods: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    codes, low = None, 0
    for field in fields:
        byte, shift, next_byte = _indices(field, periods.device)
        part = periods[..., byte] >> shift
        if next_byte is not None:
            part |= periods[..., next_byte] << (8 - shift)
        part = part.bitwise_and_((1 << field.width) - 1).to(dtype)
        codes = part if codes is None else codes.bitwise_or_(part << low)
        low += field.width
    assert codes is not None
    return codes


@functools.lru_cache(maxsize=256)
def _entries(book: Codebook, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    import torch

    entries = torch.frombuffer(bytearray(book.entries), dtype=torch.float32).view(-1, book.length)
    return entries.to(device), torch.tensor(book.firsts or 0, dtype=torch.int32, device=device)


@functools.lru_cache(maxsize=256)
def meanings(coding: Coding, device: torch.device) -> torch.Tensor:
    """What each code stands for, as float32."""
    import torch

    flip, offset = coding.flip_and_offset
    table = coding.table or [(code ^ flip) - offset for code in range(1 << coding.bits)]
    return torch.tensor(table, dtype=torch.float32, device=device)


@functools.lru_cache(maxsize=256)
def _indices(
    field: BitField, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Each value's byte and shift. Where some values straddle two bytes, also their last byte."""
    import torch

    positions = torch.tensor(field.positions, device=device)
    straddles = any(position % 8 + field.width > 8 for position in field.positions)
    last = (positions + field.width - 1) // 8 if straddles else None
    return positions // 8, (positions % 8).byte(), last


def in_a_row(width: int, count: int, byte: int = 0) -> BitField:
    """A little-endian bit stream that begins at `byte`."""
    return BitField(width, tuple(8 * byte + width * index for index in range(count)))


@functools.lru_cache(maxsize=256)
def stream(
    bits: int,
    word_bits: int = 32,
    *,
    offset: int = 0,
    signed: bool = False,
    table: tuple[float, ...] | None = None,
    order: Sequence[int] | None = None,
) -> Coding:
    """A bit stream in words, lowest bits first. `order` has each value's place in its word."""
    period = math.lcm(bits, word_bits)
    field = BitField(bits, tuple(bits * place for place in order or range(period // bits)))
    return Coding(period // 8, (field,), offset, signed, table)


@functools.cache
def float_at(byte: int, nbytes: int, element: ElementType) -> Coding:
    """One float in each period of `nbytes`."""
    return Coding(nbytes, (in_a_row(element.bits, 1, byte),), floats=element)


def looked_up(nbytes: int, *books: Codebook) -> Coding:
    return Coding(nbytes, (), books=books)


FP4_PAIRS = stream(4, 8, table=FP4)
EXPONENTS = stream(8, 8, table=(*(2.0 ** (code - 127) for code in range(255)), math.nan))
"""E8M0, where it is stored as uint8."""


def packed_length(count: int, bits: int, word_bits: int = 32) -> int:
    """The number of words that `count` values take."""
    return -(-count * bits // word_bits)


FORMULA_TARGETS = (FLOAT16, BFLOAT16, FLOAT32)
"""What a formula can be rounded to."""
KERNEL_FLOATS = (*FORMULA_TARGETS, BY_CODE["F8_E4M3"], BY_CODE["F8_E5M2"])


@functools.cache
def byte_coding(element: ElementType) -> Coding:
    """For an element of one byte."""
    import torch

    if not element.dtype.is_floating_point:
        return stream(8, 8, signed=element.dtype.is_signed)
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    return stream(8, 8, table=tuple(codes.view(element.dtype).float().tolist()))


class Order(NamedTuple):
    """For inputs that were grouped out of order."""

    source: int
    """Has the group of each column, or of each row."""
    groups: int
    of_rows: bool


@dataclass(frozen=True, eq=False)
class Decoding:
    """A `Decoder` (quant/decoder.py) as kernels take it: of one matrix, and turned so that its rows
    and those of all its grids run along the memory."""

    source: int
    element: ElementType
    coding: Coding | None = None
    """None for one of `KERNEL_FLOATS`."""
    dims: int = 2
    """Of the source, which may lack trailing ones of size 1. A vector counts as one row."""
    turned: bool = False
    """Whether it reads the transpose of the source."""
    downwards: bool = False
    """Whether the coding runs down each column of 32-bit words, as GPTQ's does."""
    block: tuple[int, int] = (1, 1)
    grids: tuple[Decoding | None, ...] = (None,) * 3
    times: float = 1
    plus: float = 0
    divides: bool = False
    flat_width: int = 0
    order: Order | None = None

    @functools.cached_property
    def nodes(self) -> tuple[Decoding, ...]:
        """Itself, and all grids beneath it."""
        return self, *(node for grid in self.grids if grid for node in grid.nodes)

    @functools.cached_property
    def readers(self) -> dict[int, Decoding]:
        """One for each source."""
        return {node.source: node for node in self.nodes}

    def padded(self, shape: Shape) -> Shape:
        """That of the source, with all its dimensions."""
        return (*shape, *(1,) * (self.dims - len(shape)))


class Encoded(NamedTuple):
    """A block of a matrix, apart from its sources."""

    decoding: Decoding
    area: tuple[int, int, int, int]
    """Its first row and column in the whole weight, and its rows and columns."""
    transposed: bool = False
    """Whether its values are the transpose of what the other fields describe."""


class LowRankProduct(NamedTuple):
    up: LazyTensor
    down: LazyTensor
    alpha: float


class RowLengths(NamedTuple):
    """They are those of whole rows, so the matrix may be wider than the result."""

    lengths: LazyTensor
    first: int
    """The result's first column."""
    measured: int
    """A row's factor is the one that would give it its length after this many products."""
    scaled: int
    """It scales the row after this many. Any others are added afterwards."""


@dataclass(frozen=True, slots=True)
class Formula:
    encoded: Encoded
    sources: tuple[LazyTensor | None, ...]
    """By their numbers: what the block needs of each, turned as the decoding reads it."""
    products: tuple[LowRankProduct, ...] = ()
    rescaled: RowLengths | None = None

    @property
    def codes(self) -> LazyTensor:
        codes = self.sources[self.encoded.decoding.source]
        assert codes is not None
        return codes

    @property
    def is_scaled(self) -> bool:
        return any(self.encoded.decoding.grids)

    def plus(self, product: LowRankProduct) -> Formula:
        return replace(self, products=(*self.products, product))

    def factors(self) -> list[LazyTensor]:
        """The two of each product, and any lengths of the rows."""
        factors = (factor for up, down, _ in self.products for factor in (up, down))
        return [*factors, *(self.rescaled or ())[:1]]


def formula_of(value: LazyTensor) -> Formula | None:
    """For one matrix, which may have dimensions of size 1 in front."""
    if len(value.shape) < 2 or math.prod(value.shape[:-2]) != 1:
        return None
    if isinstance(value, Computed) and hasattr(value.recipe, "formula"):
        formula: Formula | None = value.recipe.formula(value.start, value.shape)
        return formula
    if not isinstance(value, Stored) or value.strides[-1] != 1 or not value.numel():
        return None
    if value.element not in KERNEL_FLOATS:
        return None
    rows, columns = value.shape[-2:]
    return Formula(Encoded(_floats(value.element), (0, 0, rows, columns)), (value,))


@functools.cache
def _floats(element: ElementType) -> Decoding:
    return Decoding(0, element)
