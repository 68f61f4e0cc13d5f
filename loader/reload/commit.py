"""Writing staged values into a live model, with no memory beyond what was reserved for it."""

from collections.abc import Iterable

import torch

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.values import blocks

RESERVE_BYTES = 32 << 20

Reserves = dict[torch.device, torch.Tensor]


def reserve_for(targets: Iterable[torch.Tensor]) -> Reserves:
    """A copy from the host into a strided block of a GPU would allocate as much again there."""
    sizes: dict[torch.device, int] = {}
    for target in filter(_needs_reserve, targets):
        sizes[target.device] = max(sizes.get(target.device, 0), min(target.nbytes, RESERVE_BYTES))
    try:
        return {d: torch.empty(size, dtype=torch.uint8, device=d) for d, size in sizes.items()}
    except torch.OutOfMemoryError:
        raise CheckpointError(
            f"a reload needs up to {RESERVE_BYTES / 1e6:.0f} MB on the GPU, which is full; "
            "free some memory"
        ) from None


def write_block(target: torch.Tensor, values: torch.Tensor, reserves: Reserves) -> None:
    """`values` are contiguous host memory, with the shape and dtype of `target`."""
    if not _needs_reserve(target):
        target.copy_(values)
        return
    reserve = reserves[target.device]
    for start, shape in blocks(tuple(target.shape), len(reserve) // target.itemsize):
        index = tuple(slice(first, first + size) for first, size in zip(start, shape, strict=True))
        piece = values[index]
        target[index].copy_(reserve[: piece.nbytes].view(target.dtype).view(shape).copy_(piece))


def _needs_reserve(target: torch.Tensor) -> bool:
    return not target.is_cpu and not target.is_contiguous()
