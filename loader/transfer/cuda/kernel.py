# mypy: ignore-errors
"""The Triton kernel that scatters a slot. Its annotations are Triton's, not Python types."""

import triton
import triton.language as tl

from shardload.loader import dtypes
from shardload.loader.transfer.cuda import descriptors
from shardload.loader.transfer.cuda.descriptors import FLOAT_KINDS, Column

# A kernel sees only those globals that are constexpr.
_COLUMNS = tl.constexpr(len(Column))
_FIRST_TILE = tl.constexpr(Column.FIRST_TILE.value)
_SOURCE = tl.constexpr(Column.SOURCE.value)
_TARGET = tl.constexpr(Column.TARGET.value)
_GROUPS = tl.constexpr(Column.GROUPS.value)
_RUN = tl.constexpr(Column.RUN.value)
_STRIDE = tl.constexpr(Column.STRIDE.value)
_ALIGNED = tl.constexpr(Column.ALIGNED.value)
_SOURCE_KIND = tl.constexpr(Column.SOURCE_KIND.value)
_TARGET_KIND = tl.constexpr(Column.TARGET_KIND.value)
_FLAG = tl.constexpr(Column.FLAG.value)
_TILE_GROUPS = tl.constexpr(descriptors.TILE_GROUPS)
_ALIGNED_BYTES = tl.constexpr(descriptors.ALIGNED_BYTES)
_ALIGNED_FLOATS = tl.constexpr(descriptors.ALIGNED_FLOATS)
_BYTES = tl.constexpr(descriptors.BYTES_KIND)
_FLOAT16 = tl.constexpr(FLOAT_KINDS[dtypes.FLOAT16])
_BFLOAT16 = tl.constexpr(FLOAT_KINDS[dtypes.BFLOAT16])
_FLOAT32 = tl.constexpr(FLOAT_KINDS[dtypes.FLOAT32])
_INFINITY = tl.constexpr(float("inf"))


# Specialising on the count would compile again for one row, and for multiples of 16.
@triton.jit(do_not_specialize=["count"])
def scatter(slot, table, count, flags, CASTS: tl.constexpr):
    """Each program moves one tile of one of the `count` rows of `table`.

    Without `CASTS` every row must be a copy of bytes, and the kernel compiles much sooner.
    """
    tile = tl.program_id(0).to(tl.int64)
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _COLUMNS + _FIRST_TILE) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row = table + low * _COLUMNS
    if tl.load(row + _ALIGNED) != 0:
        _move_tile(slot, row, tile, flags, CASTS, _ALIGNED_BYTES, _ALIGNED_FLOATS)
    else:
        _move_tile(slot, row, tile, flags, CASTS, 1, 1)


@triton.jit
def _move_tile(
    slot, row, tile, flags, CASTS: tl.constexpr, BYTES: tl.constexpr, FLOATS: tl.constexpr
):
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
        _cast_tile(source, reads, target, writes, mask, row, flags, FLOATS)


@triton.jit
def _cast_tile(source, reads, target, writes, mask, row, flags, WIDTH: tl.constexpr):
    """Every cast passes through float32, as it does in torch and in the engine."""
    kind = tl.load(row + _SOURCE_KIND)
    if kind == _FLOAT16:
        values = tl.load(_groups(source, reads, tl.float16, WIDTH), mask).to(tl.float32)
        finite = tl.abs(values) < _INFINITY
    elif kind == _BFLOAT16:
        values = tl.load(_groups(source, reads, tl.bfloat16, WIDTH), mask).to(tl.float32)
        finite = tl.abs(values) < _INFINITY
    elif kind == _FLOAT32:
        values = tl.load(_groups(source, reads, tl.float32, WIDTH), mask)
        finite = tl.abs(values) < _INFINITY
    else:
        doubles = tl.load(_groups(source, reads, tl.float64, WIDTH), mask)
        values = doubles.to(tl.float32)
        finite = tl.abs(doubles) < _INFINITY

    kind = tl.load(row + _TARGET_KIND)
    if kind == _FLOAT16:
        stored = _store(target, writes, values, mask, tl.float16, WIDTH)
    elif kind == _BFLOAT16:
        stored = _store(target, writes, values, mask, tl.bfloat16, WIDTH)
    elif kind == _FLOAT32:
        stored = _store(target, writes, values, mask, tl.float32, WIDTH)
    else:
        stored = _store(target, writes, values, mask, tl.float64, WIDTH)

    # Threads race only to write the same 1, so this needs neither a reduction nor an atomic.
    overflowed = mask & finite & (tl.abs(stored) == _INFINITY)
    tl.store(tl.broadcast_to(flags + tl.load(row + _FLAG), overflowed.shape), 1, overflowed)


@triton.jit
def _store(target, writes, values, mask, DTYPE: tl.constexpr, WIDTH: tl.constexpr):
    cast = values.to(DTYPE)
    tl.store(_groups(target, writes, DTYPE, WIDTH), cast, mask)
    return cast.to(tl.float32)


@triton.jit
def _groups(address, groups, DTYPE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to the elements of some groups, with a row for each group."""
    start = address.to(tl.pointer_type(DTYPE))
    if WIDTH > 1:
        start = tl.multiple_of(start, _ALIGNED_BYTES)  # Lets the compiler use 16-byte accesses.
    return start + (groups[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
