"""What the kernels and their callers agree on. Above all, the table that describes a slot."""

from enum import IntEnum

from shardload import _engine


class Column(IntEnum):
    """Each is an int64. Lengths count groups: the elements that a thread moves at once."""

    FIRST_TILE = 0
    """How many tiles the rows before this one have."""
    SOURCE = 1
    """Bytes from the start of the staging."""
    TARGET = 2
    """An address on the device."""
    GROUPS = 3
    RUN = 4
    """The length of one row of the target."""
    STRIDE = 5
    """From the start of one row of the target to the next."""
    ALIGNED = 6
    """1 if a group is ALIGNED_BYTES bytes, or ALIGNED_FLOATS floats; 0 if it is one."""
    SOURCE_KIND = 7
    """As the engine numbers elements. Both are bytes for a copy that needs no cast."""
    TARGET_KIND = 8


ROW_BYTES = 8 * len(Column)
TILE_GROUPS = 512
"""What one program of `scatter` moves."""
ALIGNED_BYTES = _engine.STAGED_ALIGNMENT
ALIGNED_FLOATS = 8

DEQUANTIZED_TILE = 2048
"""The elements that one program of `dequantize` writes."""
