"""The table that tells the kernel what a slot holds. It travels at the end of the slot."""

from enum import IntEnum

from shardload.loader import dtypes


class Column(IntEnum):
    """Each is an int64. Lengths count groups: the elements that a thread moves at once."""

    FIRST_TILE = 0
    """How many tiles the rows before this one have."""
    SOURCE = 1
    """Bytes from the start of the slot."""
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
    TARGET_KIND = 8
    FLAG = 9
    """Which flag to set if a finite value becomes infinite."""


ROW_BYTES = 8 * len(Column)
TILE_GROUPS = 512
"""What one program of the kernel moves."""
ALIGNED_BYTES = 16
ALIGNED_FLOATS = 8

BYTES_KIND = 0
"""Both kinds of a copy that needs no cast."""
FLOAT_KINDS = {element: kind for kind, element in enumerate(dtypes.PLAIN_FLOATS, 1)}
