"""The bytes of lazy tensors, in order, through one buffer of a fixed size."""

from collections.abc import Iterable, Iterator

import torch

from shardload.loader.core.dtypes import BY_CODE, ElementType
from shardload.loader.core.values import LazyTensor, Stored, blocks
from shardload.loader.transfer import Piece, move

BUFFER_BYTES = 16 << 20


def stream_bytes(tensors: Iterable[tuple[str, LazyTensor, ElementType]]) -> Iterator[memoryview]:
    """Row-major bytes of each (name, value, type to store). A chunk lasts until the next."""
    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu")
    pieces: list[Piece[LazyTensor]] = []
    used = 0
    for name, value, element in tensors:
        if element.bits % 8 and isinstance(value, Stored):  # Packed types pass through as bytes.
            element = BY_CODE["U8"]
            value = Stored(value.file, value.offset, (value.nbytes,), (1,), element)
        for start, shape in blocks(value.shape, BUFFER_BYTES // element.size):
            block = value.crop(start, shape)
            size = block.numel() * element.size
            if used + size > BUFFER_BYTES or used % element.size:
                move(pieces)
                yield buffer[:used].numpy().data
                pieces, used = [], 0
            target = buffer[used : used + size].view(element.dtype).view(shape)
            pieces.append(Piece.whole(name, block, target))
            used += size
    move(pieces)
    yield buffer[:used].numpy().data
