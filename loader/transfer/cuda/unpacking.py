"""From the staging to the parameters: one Triton launch for a slot, or torch's own copies."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from shardload.loader.engine.table import BYTE, ELEMENTS, Field
from shardload.loader.transfer.cuda.descriptors import (
    ALIGNED_BYTES,
    ALIGNED_FLOATS,
    TILE_GROUPS,
    Column,
)
from shardload.loader.transfer.cuda.launcher import CAST, COPY, Kernel

Rows = NDArray[np.int64]

_SIZES = np.array([ELEMENTS[kind].size if kind != BYTE else 1 for kind in range(len(ELEMENTS) + 1)])


def kernel_for(scatters: Rows) -> Kernel:
    return CAST if (scatters[:, Field.FROM] != scatters[:, Field.TO]).any() else COPY


def describe(scatters: Rows, addresses: Rows, descriptors: Rows) -> int:
    """Write a descriptor for each of the scatters. Returns how many tiles they make."""
    fields, columns = scatters.T, descriptors.T
    is_cast, size = fields[Field.FROM] != fields[Field.TO], _SIZES[fields[Field.TO]]
    target = addresses[fields[Field.BUFFER]] + fields[Field.TARGET_OFFSET]
    # A cast counts floats, and a copy counts bytes.
    unit = np.where(is_cast, size, 1)
    run, stride = fields[Field.RUN] * size // unit, fields[Field.TARGET_STRIDE] // unit
    group = np.where(is_cast, ALIGNED_FLOATS, ALIGNED_BYTES)
    aligned = (target % ALIGNED_BYTES | (run | stride) % group) == 0
    group[~aligned] = 1
    columns[Column.SOURCE], columns[Column.TARGET] = fields[Field.SOURCE_OFFSET], target
    columns[Column.RUN], columns[Column.STRIDE] = run // group, stride // group
    columns[Column.GROUPS] = fields[Field.ROWS] * columns[Column.RUN]
    columns[Column.ALIGNED] = aligned
    columns[Column.SOURCE_KIND] = fields[Field.FROM] * is_cast
    columns[Column.TARGET_KIND] = fields[Field.TO] * is_cast
    tiles = (columns[Column.GROUPS] + (TILE_GROUPS - 1)) // TILE_GROUPS
    ends = tiles.cumsum()
    columns[Column.FIRST_TILE] = ends - tiles
    return int(ends[-1])


def unpack_with_torch(
    scatters: Rows, staged: torch.Tensor, bytes_of: Callable[[int], torch.Tensor]
) -> None:
    """`bytes_of` gives a buffer as flat bytes."""
    for _, first, width, buffer, offset, stride, rows, run, stored, held, *_ in scatters.tolist():
        flat = bytes_of(buffer)
        written = width if stored == held else run * ELEMENTS[held].size
        source = staged.as_strided((rows, width), (width, 1), staged.storage_offset() + first)
        steps = (stride if rows > 1 else written, 1)
        target = flat.as_strided((rows, written), steps, flat.storage_offset() + offset)
        if stored != held:
            source, target = source.view(ELEMENTS[stored].dtype), target.view(ELEMENTS[held].dtype)
        target.copy_(source)
