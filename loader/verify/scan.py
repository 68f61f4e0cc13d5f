"""Finding NaN and infinity in stored tensors, from their bits and without torch."""

import math
from collections.abc import Iterator

import numpy as np

from shardload.loader.core.codings import Coding
from shardload.loader.core.dtypes import BY_CODE, ElementType
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.values import Computed, LazyTensor, Stored, blocks
from shardload.loader.quantized.decoder import Decoder
from shardload.loader.quantized.recipe import Dequantize

CHUNK_BYTES = 4 << 20

# A value is not finite if its bits, under the first number, reach the second.
_NOT_FINITE = {
    "F16": (0x7FFF, 0x7C00),
    "BF16": (0x7FFF, 0x7F80),
    "F32": (0x7FFF_FFFF, 0x7F80_0000),
    "F64": (0x7FFF_FFFF_FFFF_FFFF, 0x7FF0_0000_0000_0000),
    "F8_E4M3": (0x7F, 0x7F),
    "F8_E5M2": (0x7F, 0x7C),
    "F8_E8M0": (0xFF, 0xFF),
}
_NEGATIVE_ZERO_IS_NAN = ("F8_E4M3FNUZ", "F8_E5M2FNUZ")


def can_scan(value: Stored) -> bool:
    return value.element.code in _NOT_FINITE or value.element.code in _NEGATIVE_ZERO_IS_NAN


def stored_values(value: LazyTensor) -> Iterator[Stored]:
    """Its stored parts. Where blocks of codes have float scales inside them, only those."""
    recipe = value.recipe if isinstance(value, Computed) else None
    for stored in value.stored_parts():
        if isinstance(recipe, Dequantize) and len(recipe.sources) == 1:
            yield from list(_floats_within(stored, recipe.decoder)) or [stored]
        else:
            yield stored


def _floats_within(rows: Stored, decoder: Decoder) -> Iterator[Stored]:
    """`rows` has the bytes of whole blocks."""
    if (coding := decoder.coding) and (element := coding.floats):
        yield _one_in_each_block(rows, coding, element)
    elif coding and coding.table and coding.count == 1:  # MXFP4's power of two.
        yield _one_in_each_block(rows, coding, BY_CODE["F8_E8M0"])
    for grid in filter(None, decoder.grids):
        yield from _floats_within(rows, grid)


def _one_in_each_block(rows: Stored, coding: Coding, element: ElementType) -> Stored:
    offset = rows.offset + coding.fields[0].positions[0] // 8
    shape = (*rows.shape[:-1], rows.shape[-1] // coding.nbytes)
    strides = tuple(step // element.size for step in (*rows.strides[:-1], coding.nbytes))
    return Stored(rows.file, offset, shape, strides, element)


def chunks(value: Stored) -> Iterator[Stored]:
    """Views in file order that hold each element, and span about `CHUNK_BYTES` at most."""
    if not value.numel():
        return
    whole = value.in_file_order()
    shape, strides = whole.shape, whole.strides
    limit = min(CHUNK_BYTES * math.prod(shape) // whole.span, CHUNK_BYTES)
    for start, extent in blocks(shape, max(limit, 1)):
        offset = whole.offset + sum(map(int.__mul__, start, strides)) * whole.element.size
        yield Stored(whole.file, offset, extent, strides, whole.element)


def ranges(start: int, size: int) -> list[tuple[int, int]]:
    """The offset and length of each chunk of these bytes."""
    return [(start + at, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES)]


def count_not_finite(chunk: Stored, data: bytes) -> int:
    if len(data) < chunk.span:
        raise CheckpointError(f"{chunk.file} shrank while it was read")
    size = chunk.element.size
    strides = [stride * size for stride in chunk.strides]
    bits = np.ndarray(chunk.shape, f"<u{size}", data, strides=strides)
    if chunk.element.code in _NEGATIVE_ZERO_IS_NAN:
        return int(np.count_nonzero(bits == 0x80))
    mask, least = _NOT_FINITE[chunk.element.code]
    magnitudes = bits & mask
    return int(np.count_nonzero(magnitudes >= least)) if magnitudes.max() >= least else 0
