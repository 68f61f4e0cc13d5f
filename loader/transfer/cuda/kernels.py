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
# The fields of `Node` in dequantizing.py, and its numbers in the table.
_NODE_SOURCE, _KIND, _PERIOD_VALUES, _PERIOD_BYTES, _WIDTHS = map(tl.constexpr, range(5))
_STRADDLES, _DOWNWARDS, _HAS_TABLE, _FLIP, _OFFSET = map(tl.constexpr, range(5, 10))
_BLOCK_ROWS, _BLOCK_COLUMNS, _GRIDS, _HAS_TERMS, _DIVIDES = map(tl.constexpr, range(10, 15))
_IS_FLAT, _ORDER, _ORDER_OF_ROWS, _NUMBERS, _BOOKS = map(tl.constexpr, range(15, 20))
_TIMES, _PLUS, _HEIGHT, _WIDTH, _FLAT_WIDTH, _ORDER_GROUPS, _POSITIONS = map(tl.constexpr, range(7))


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


@triton.jit(do_not_specialize=list(range(21)))
def dequantize(
    source_0: tl.int64,
    source_1: tl.int64,
    source_2: tl.int64,
    source_3: tl.int64,
    source_4: tl.int64,
    source_5: tl.int64,
    stride_0: tl.int64,
    stride_1: tl.int64,
    stride_2: tl.int64,
    stride_3: tl.int64,
    stride_4: tl.int64,
    stride_5: tl.int64,
    table: tl.int64,
    top: tl.int32,
    left: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    target: tl.int64,
    target_stride: tl.int64,
    target_kind: tl.int32,
    magnitudes: tl.int64,
    NODES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Each program writes one tile of an `Encoded` block. `magnitudes` may be 0, for none."""
    sources = source_0, source_1, source_2, source_3, source_4, source_5
    strides = stride_0, stride_1, stride_2, stride_3, stride_4, stride_5
    across = tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = _tile(NODES, sources, strides, table, top, left, rows, columns, row, column)
    mask = (row < rows) & (column < columns)
    if TRANSPOSED:
        writes = column.to(tl.int64) * target_stride + row
    else:
        writes = row.to(tl.int64) * target_stride + column
    if target_kind == _FLOAT16:
        tl.store(_pointer(target, tl.float16) + writes, values.to(tl.float16), mask)
    elif target_kind == _BFLOAT16:
        tl.store(_pointer(target, tl.bfloat16) + writes, values.to(tl.bfloat16), mask)
    else:
        tl.store(_pointer(target, tl.float32) + writes, values, mask)

    if magnitudes != 0:
        # Without the sign, floats are ordered as their bits are, with infinity and then NaN on top.
        sizes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        largest, found = tl.max(sizes), _pointer(magnitudes, tl.int32)
        if not (largest.to(tl.float32, bitcast=True) <= _LARGEST_ORDINARY):
            tl.atomic_max(found, largest, sem="relaxed")
            finite = tl.max(tl.where(sizes < _INFINITY_BITS, sizes, 0))
            tl.atomic_max(found + 1, finite, sem="relaxed")


@triton.jit(do_not_specialize=list(range(22)))
def multiply(
    source_0: tl.int64,
    source_1: tl.int64,
    source_2: tl.int64,
    source_3: tl.int64,
    source_4: tl.int64,
    source_5: tl.int64,
    stride_0: tl.int64,
    stride_1: tl.int64,
    stride_2: tl.int64,
    stride_3: tl.int64,
    stride_4: tl.int64,
    stride_5: tl.int64,
    table: tl.int64,
    top: tl.int32,
    left: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    inputs: tl.int64,
    inputs_stride: tl.int64,
    outputs: tl.int64,
    outputs_stride: tl.int64,
    tokens: tl.int32,
    NODES: tl.constexpr,
    ALONG_ROWS: tl.constexpr,
    KIND: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Each program adds to some float32 outputs of every token, `STEP` inputs at a time.

    The weights are rounded to the inputs' type, as they would be if they were expanded.
    """
    sources = source_0, source_1, source_2, source_3, source_4, source_5
    strides = stride_0, stride_1, stride_2, stride_3, stride_4, stride_5
    token = tl.arange(0, TOKENS)[:, None]
    own = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    if ALONG_ROWS:
        count, length = rows, columns
    else:
        count, length = columns, rows
    sums, done = tl.zeros((TOKENS, OUTPUTS), tl.float32), length * 0
    while done < length:
        step = done + tl.arange(0, STEP)
        if ALONG_ROWS:
            row, column = own, step[:, None]
        else:
            row, column = step[:, None], own
        weights = _tile(NODES, sources, strides, table, top, left, rows, columns, row, column)
        reads = _floats(inputs, KIND) + token * inputs_stride + step[None, :]
        given = tl.load(reads, (token < tokens) & (step[None, :] < length), 0)
        sums = tl.dot(given, weights.to(given.dtype), sums, input_precision="ieee")
        done += STEP
    writes = _pointer(outputs, tl.float32) + token * outputs_stride + own
    mask = (token < tokens) & (own < count)
    tl.store(writes, tl.load(writes, mask) + sums, mask)


@triton.jit
def _tile(NODES: tl.constexpr, sources, strides, table, top, left, rows, columns, row, column):
    """Past the block's edges it repeats their values, so that no load needs a mask."""
    row, column = top + tl.minimum(row, rows - 1), left + tl.minimum(column, columns - 1)
    return _values(NODES, 0, sources, strides, _pointer(table, tl.int32), top, left, row, column)


@triton.jit
def _values(NODES: tl.constexpr, N: tl.constexpr, sources, strides, table, top, left, row, column):
    """Node `N` at these places of its whole matrix. Its sources begin at (`top`, `left`)."""
    NODE: tl.constexpr = NODES[N]
    GRIDS: tl.constexpr = NODE[_GRIDS]
    numbers = table + NODE[_NUMBERS]
    source, stride = sources[NODE[_NODE_SOURCE]].to(tl.int64), strides[NODE[_NODE_SOURCE]]
    if len(NODE[_BOOKS]) > 0:
        values = _looked_up(NODE, source, stride, numbers + _POSITIONS, top, left, row, column)
    else:
        values = _codes(NODE, source, stride, numbers + _POSITIONS, top, left, row, column)

    height = NODE[_BLOCK_ROWS] if NODE[_BLOCK_ROWS] != 0 else tl.load(numbers + _HEIGHT)
    width = NODE[_BLOCK_COLUMNS] if NODE[_BLOCK_COLUMNS] != 0 else tl.load(numbers + _WIDTH)
    if NODE[_IS_FLAT]:
        flat = tl.load(numbers + _FLAT_WIDTH).to(tl.int64)
        top, left = top * 0, (top * flat + left) // width
        row, column = top, (row * flat + column) // width
    elif NODE[_ORDER] < 0:
        top, left, row, column = top // height, left // width, row // height, column // width
    else:
        order = _pointer(sources[NODE[_ORDER]], tl.int32)
        last = tl.load(numbers + _ORDER_GROUPS) - 1  # In case the file has changed.
        if NODE[_ORDER_OF_ROWS]:
            row = tl.minimum(tl.maximum(tl.load(order + (row - top)), 0), last)
            top, left, column = top * 0, left // width, column // width
        else:
            column = tl.minimum(tl.maximum(tl.load(order + (column - left)), 0), last)
            top, left, row = top // height, left * 0, row // height

    if GRIDS[1] != 0:
        values -= _values(NODES, GRIDS[1], sources, strides, table, top, left, row, column)
    if GRIDS[0] != 0:
        scale = _values(NODES, GRIDS[0], sources, strides, table, top, left, row, column)
        if NODE[_DIVIDES]:
            values = tl.div_rn(values, scale)
        else:
            values *= scale
    if NODE[_HAS_TERMS]:
        values *= tl.load(numbers + _TIMES).to(tl.float32, bitcast=True)
    if GRIDS[2] != 0:
        values += _values(NODES, GRIDS[2], sources, strides, table, top, left, row, column)
    if NODE[_HAS_TERMS]:
        plus = tl.load(numbers + _PLUS).to(tl.float32, bitcast=True)
        values = tl.where(plus == 0, values, values + plus)  # Which keeps the sign of a zero.
    return values


@triton.jit
def _codes(NODE: tl.constexpr, source, stride, positions, top, left, row, column):
    """What they stand for, in float32."""
    COUNT: tl.constexpr = NODE[_PERIOD_VALUES]
    BYTES: tl.constexpr = NODE[_PERIOD_BYTES]
    WIDTHS: tl.constexpr = NODE[_WIDTHS]
    if NODE[_DOWNWARDS]:
        position = tl.load(positions + row % COUNT)
        word = (row // COUNT - top // COUNT) * (BYTES // 4) + (position >> 5)
        at = source + word.to(tl.int64) * stride + 4 * (column - left)
        code = tl.load(_pointer(at, tl.uint32)) >> (position & 31).to(tl.uint32)
        if NODE[_STRADDLES]:
            runs_on = (position & 31) + WIDTHS[0] > 32
            high = tl.load(_pointer(at + tl.where(runs_on, stride, 0), tl.uint32))
            code |= tl.where(runs_on, high << (-position & 31).to(tl.uint32), 0)
        code = (code & ((1 << WIDTHS[0]) - 1)).to(tl.int32)
    else:
        at = source + (row - top).to(tl.int64) * stride + (column // COUNT - left // COUNT) * BYTES
        if NODE[_KIND] == _BYTES:
            code = tl.zeros(at.shape, tl.int32)
            for field in tl.static_range(len(WIDTHS) - 1, -1, -1):
                position = tl.load(positions + field * COUNT + column % COUNT)
                code = code << WIDTHS[field] | _bits(at, position, WIDTHS[field], NODE[_STRADDLES])
    if NODE[_KIND] != _BYTES:
        values = tl.load(_floats(at + NODE[_OFFSET], NODE[_KIND])).to(tl.float32)
    elif NODE[_HAS_TABLE]:
        values = tl.load(positions + len(WIDTHS) * COUNT + code).to(tl.float32, bitcast=True)
    else:
        values = ((code ^ NODE[_FLIP]) - NODE[_OFFSET]).to(tl.float32)
    return values


@triton.jit
def _looked_up(NODE: tl.constexpr, source, stride, numbers, top, left, row, column):
    COUNT: tl.constexpr = NODE[_PERIOD_VALUES]
    period = column // COUNT - left // COUNT
    at = source + (row - top).to(tl.int64) * stride + period * NODE[_PERIOD_BYTES]
    values = tl.full(at.shape, 1, tl.float32)
    for book in tl.static_range(len(NODE[_BOOKS])):
        values *= _entry(NODE, book, at, numbers, column % COUNT)
    return values


@triton.jit
def _entry(NODE: tl.constexpr, N: tl.constexpr, at, numbers, place):
    """What codebook `N` gives for each `place` in the period `at`."""
    BOOK: tl.constexpr = NODE[_BOOKS][N]
    COUNT: tl.constexpr = NODE[_PERIOD_VALUES]
    LENGTH: tl.constexpr = BOOK[0]
    WIDTHS: tl.constexpr = BOOK[1]
    CODES: tl.constexpr = COUNT // LENGTH
    own = numbers + BOOK[2] + place // LENGTH
    code = tl.zeros(at.shape, tl.int32)
    for field in tl.static_range(len(WIDTHS) - 1, -1, -1):
        position = tl.load(own + field * CODES)
        code = code << WIDTHS[field] | _bits(at, position, WIDTHS[field], True)
    code += tl.load(own + len(WIDTHS) * CODES)
    entries = numbers + BOOK[2] + (len(WIDTHS) + 1) * CODES
    return tl.load(entries + code * LENGTH + place % LENGTH).to(tl.float32, bitcast=True)


@triton.jit
def _bits(at, position, WIDTH: tl.constexpr, STRADDLES: tl.constexpr):
    pair = tl.load(_pointer(at + (position >> 3), tl.uint8)).to(tl.int32)
    if STRADDLES:
        pair |= tl.load(_pointer(at + ((position + WIDTH - 1) >> 3), tl.uint8)).to(tl.int32) << 8
    return pair >> (position & 7) & ((1 << WIDTH) - 1)


@triton.jit
def _floats(address, KIND: tl.constexpr):
    if KIND == _FLOAT16:
        pointer = _pointer(address, tl.float16)
    elif KIND == _BFLOAT16:
        pointer = _pointer(address, tl.bfloat16)
    else:
        pointer = _pointer(address, tl.float32)
    return pointer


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
