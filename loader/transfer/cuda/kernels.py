# mypy: ignore-errors
"""The Triton kernels. Their annotations are Triton's, not Python types.

Addresses come as integers, and no argument is specialised on, so that launcher.py can compile a
kernel before any tensor exists.
"""

import triton
import triton.language as tl

from shardload import _engine
from shardload._engine import LARGEST_ORDINARY, Element

# A kernel sees only those globals that are constexpr. First, the fields of csrc/descriptors.hpp.
_COLUMNS = tl.constexpr(_engine.DESCRIPTOR_BYTES // 8)
_FIRST_TILE, _SOURCE, _TARGET, _GROUPS, _RUN, _STRIDE, _ALIGNED, _SOURCE_KIND, _TARGET_KIND = map(
    tl.constexpr, range(_COLUMNS.value)
)
_TILE_GROUPS = tl.constexpr(_engine.TILE_GROUPS)
_ALIGNED_BYTES = tl.constexpr(_engine.ALIGNED_BYTES)
_ALIGNED_FLOATS = tl.constexpr(_engine.ALIGNED_FLOATS)
_BYTES = tl.constexpr(Element.BYTE.value)
_FLOAT16 = tl.constexpr(Element.F16.value)
_BFLOAT16 = tl.constexpr(Element.BF16.value)
_FLOAT32 = tl.constexpr(Element.F32.value)
_LARGEST_ORDINARY = tl.constexpr(LARGEST_ORDINARY)
_INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit(do_not_specialize=list(range(3)))
def scatter(slot: tl.int64, rows: tl.int64, count: tl.int32, CASTS: tl.constexpr):
    """Each program moves one tile of one of the `count` descriptors at `rows`.

    Without `CASTS` every row must be a copy of bytes, and the kernel compiles much sooner.
    """
    tile, table = tl.program_id(0).to(tl.int64), _pointer(rows, tl.int64)
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _COLUMNS + _FIRST_TILE) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row = table + low * _COLUMNS
    if tl.load(row + _ALIGNED) != 0:
        _move_tile(slot, row, tile, CASTS, _ALIGNED_BYTES, _ALIGNED_FLOATS)
    else:
        _move_tile(slot, row, tile, CASTS, 1, 1)


@triton.jit
def _move_tile(slot, row, tile, CASTS: tl.constexpr, BYTES: tl.constexpr, FLOATS: tl.constexpr):
    # All of these are int64, as the table is: in 32 bits a target would wrap at 2 GiB.
    reads = (tile - tl.load(row + _FIRST_TILE)) * _TILE_GROUPS + tl.arange(0, _TILE_GROUPS)
    run = tl.load(row + _RUN)
    writes = reads // run * tl.load(row + _STRIDE) + reads % run
    mask = (reads < tl.load(row + _GROUPS))[:, None]
    source = slot.to(tl.int64) + tl.load(row + _SOURCE)
    target = tl.load(row + _TARGET)
    if tl.load(row + _SOURCE_KIND) == _BYTES:
        moved = tl.load(_groups(source, reads, tl.uint8, BYTES), mask)
        tl.store(_groups(target, writes, tl.uint8, BYTES), moved, mask)
    elif CASTS:
        _cast_tile(source, reads, target, writes, mask, row, FLOATS)


@triton.jit
def _cast_tile(source, reads, target, writes, mask, row, WIDTH: tl.constexpr):
    """Every cast passes through float32, as it does in torch and in the engine."""
    kind = tl.load(row + _SOURCE_KIND)
    if kind == _FLOAT16:
        values = tl.load(_groups(source, reads, tl.float16, WIDTH), mask).to(tl.float32)
    elif kind == _BFLOAT16:
        values = tl.load(_groups(source, reads, tl.bfloat16, WIDTH), mask).to(tl.float32)
    elif kind == _FLOAT32:
        values = tl.load(_groups(source, reads, tl.float32, WIDTH), mask)
    else:
        values = tl.load(_groups(source, reads, tl.float64, WIDTH), mask).to(tl.float32)
    _store(target, writes, values, mask, tl.load(row + _TARGET_KIND), WIDTH)


@triton.jit
def _store(target, writes, values, mask, kind, WIDTH: tl.constexpr):
    if kind == _FLOAT16:
        tl.store(_groups(target, writes, tl.float16, WIDTH), values.to(tl.float16), mask)
    elif kind == _BFLOAT16:
        tl.store(_groups(target, writes, tl.bfloat16, WIDTH), values.to(tl.bfloat16), mask)
    elif kind == _FLOAT32:
        tl.store(_groups(target, writes, tl.float32, WIDTH), values, mask)
    else:
        tl.store(_groups(target, writes, tl.float64, WIDTH), values.to(tl.float64), mask)


@triton.jit(do_not_specialize=list(range(24)))
def dequantize(
    codes: tl.int64,
    scale: tl.int64,
    zero: tl.int64,
    bias: tl.int64,
    order: tl.int64,
    places: tl.int64,
    meanings: tl.int64,
    target: tl.int64,
    magnitudes: tl.int64,
    codes_stride: tl.int64,
    target_stride: tl.int64,
    target_kind: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    fields: tl.int32,
    period_values: tl.int32,
    period_bytes: tl.int32,
    skipped: tl.int32,
    group_rows: tl.int32,
    skipped_rows: tl.int32,
    group_columns: tl.int32,
    skipped_columns: tl.int32,
    grid_width: tl.int32,
    times_bits: tl.int32,
    TILE: tl.constexpr,
):
    """The formula of loader/core/formulas.py, without products, over float32 grids.

    A grid or `magnitudes` may be 0, for none. A block is small enough for 32-bit indices.
    `places` has, for each field, its width and then its position for each value of a period.
    """
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    mask, row, column = index < rows * columns, index // columns, index % columns
    period = _pointer(codes, tl.uint8) + row.to(tl.int64) * codes_stride
    period += (column + skipped) // period_values * period_bytes
    code, field, low = index * 0, fields * 0, fields * 0
    while field < fields:
        own = _pointer(places, tl.int32) + field * (period_values + 1)
        width, position = tl.load(own), tl.load(own + 1 + (column + skipped) % period_values)
        byte, shift = period + (position >> 3), position & 7
        pair = tl.load(byte, mask, 0).to(tl.int32)
        pair |= tl.load(byte + 1, mask & (shift + width > 8), 0).to(tl.int32) << 8
        code |= ((pair >> shift) & ((1 << width) - 1)) << low
        field, low = field + 1, low + width
    values = tl.load(_pointer(meanings, tl.float32) + code, mask, 0)

    group = (column + skipped_columns) // group_columns
    if order != 0:
        group = tl.load(_pointer(order, tl.float32) + column, mask, 0).to(tl.int32)
        group = tl.minimum(tl.maximum(group, 0), grid_width - 1)  # If the file has changed.
    group += (row + skipped_rows) // group_rows * grid_width
    if zero != 0:
        values -= tl.load(_pointer(zero, tl.float32) + group, mask, 0)
    if scale != 0:
        values *= tl.load(_pointer(scale, tl.float32) + group, mask, 0)
        values *= times_bits.to(tl.int32).to(tl.float32, bitcast=True)
    if bias != 0:
        values += tl.load(_pointer(bias, tl.float32) + group, mask, 0)
    writes = row.to(tl.int64) * target_stride + column
    _store(target, writes, values[:, None], mask[:, None], target_kind, 1)

    if magnitudes != 0:
        # Without the sign, floats are ordered as their bits are, with infinity and then NaN on top.
        sizes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        notable = mask & ~(tl.abs(values) <= _LARGEST_ORDINARY)
        found = tl.broadcast_to(_pointer(magnitudes, tl.int32), index.shape)
        tl.atomic_max(found, sizes, notable, sem="relaxed")
        tl.atomic_max(found + 1, sizes, notable & (sizes < _INFINITY_BITS), sem="relaxed")


@triton.jit
def _pointer(address, DTYPE: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def _groups(address, groups, DTYPE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to the elements of some groups, with a row for each group."""
    # Not by `_pointer`: Triton 3.6 loses a hint on the result of a call.
    start = address.to(tl.int64).to(tl.pointer_type(DTYPE))
    if WIDTH > 1:
        start = tl.multiple_of(start, _ALIGNED_BYTES)  # Lets the compiler use 16-byte accesses.
    return start + (groups[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
