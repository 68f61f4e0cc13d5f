"""From the staging to the parameters with torch's own copies, while Triton is not there."""

from collections.abc import Callable

import torch

from shardload import _engine
from shardload.loader.engine.table import ELEMENTS


def unpack_with_torch(
    packed: _engine.PackedSlot, staged: torch.Tensor, bytes_of: Callable[[int], torch.Tensor]
) -> None:
    """`bytes_of` gives a buffer as flat bytes."""
    for scatter in packed.scatters.tolist():
        _, first, width, buffer, offset, stride, rows, run, stored, held, *_ = scatter
        flat = bytes_of(buffer)
        written = width if stored == held else run * ELEMENTS[held].size
        source = staged.as_strided((rows, width), (width, 1), staged.storage_offset() + first)
        steps = (stride if rows > 1 else written, 1)
        target = flat.as_strided((rows, written), steps, flat.storage_offset() + offset)
        if stored != held:
            source, target = source.view(ELEMENTS[stored].dtype), target.view(ELEMENTS[held].dtype)
        target.copy_(source)
