"""Moving lazy tensors into real ones, on any device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch

from shardload.loader.devices import ring_bytes
from shardload.loader.errors import UsageError
from shardload.loader.transfer.compute import is_transposed, run_in_blocks
from shardload.loader.transfer.cpu import CpuTransfer
from shardload.loader.transfer.pieces import Advance, Piece, Transfer
from shardload.loader.values import Joined, LazyTensor, Stored, replaced

__all__ = ["Piece", "move", "open_transfer", "read_tensor"]


def open_transfer(
    device: torch.device, ring: int | None = None
) -> AbstractContextManager[Transfer]:
    """A GPU is reached through `ring` bytes of pinned memory, which the block's end releases."""
    if device.type == "cpu":
        return nullcontext(CpuTransfer())
    if device.type != "cuda":
        raise UsageError(f"weights cannot be loaded to {device}; use cpu or cuda")
    from shardload.loader.transfer.cuda.pipeline import RingTransfer
    from shardload.loader.transfer.cuda.runtime import CudaRuntime
    from shardload.loader.transfer.cuda.unpacking import unpacker_for

    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return RingTransfer(CudaRuntime(device), unpacker_for(device), ring or ring_bytes())


def move(pieces: Iterable[Piece[LazyTensor]], advance: Advance = lambda _: None) -> dict[str, str]:
    """Fill the pieces, whose shapes and dtypes have been checked. Returns the back ends used."""
    by_device: dict[torch.device, list[Piece[LazyTensor]]] = defaultdict(list)
    for piece in pieces:
        by_device[piece.tensor.device].extend(_unjoined(piece))
    backends = {}
    for device, local in by_device.items():
        copies: list[Piece[LazyTensor]] = []
        computed: list[Piece[LazyTensor]] = []
        for piece in local:
            (copies if _is_plain_copy(piece) else computed).append(piece)
        with open_transfer(device) as transfer, torch.no_grad():
            transfer.copy(cast(list[Piece[Stored]], copies), advance)
            run_in_blocks(computed, transfer, advance)
        backends.update(transfer.backends)
    return backends


def read_tensor(value: LazyTensor, name: str = "a tensor") -> torch.Tensor:
    tensor = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    move([Piece.whole(name, value, tensor)])
    return tensor


def _unjoined(piece: Piece[LazyTensor]) -> Iterator[Piece[LazyTensor]]:
    source = piece.source
    if isinstance(source, Joined):
        dim = source.dim + len(piece.start) - len(source.shape)
        for position, part in source.placed_parts():
            start = replaced(piece.start, dim, piece.start[dim] + position)
            yield from _unjoined(Piece(piece.name, part, piece.tensor, start))
    elif all(source.shape):
        yield piece


def _is_plain_copy(piece: Piece[LazyTensor]) -> bool:
    source = piece.source
    return isinstance(source, Stored) and piece.tensor.is_contiguous() and not is_transposed(source)
