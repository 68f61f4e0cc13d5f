"""The bytes of lazy tensors, in order, through one buffer of a fixed size."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import BY_CODE, ElementType
from shardload.loader.core.values import LazyTensor, Stored, blocks
from shardload.loader.engine.ahead import fetched_ahead, remote_needs
from shardload.loader.engine.reading import Reading
from shardload.loader.transfer import move

BUFFER_BYTES = 16 << 20

_Entry = tuple[str, LazyTensor, ElementType]
_Batch = tuple[list[Copy[LazyTensor]], int]


def stream_bytes(tensors: Iterable[_Entry], streams: int = 1) -> Iterator[memoryview]:
    """Row-major bytes of each (name, value, type to store). A chunk lasts until the next.

    `streams` is how many of these run side by side, and so share the memory for fetching.
    """
    buffer, reading = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu"), Reading()
    batches = fetched_ahead(
        list(_batches(tensors, buffer)),
        lambda batch: remote_needs(*(piece.source for piece in batch[0])),
        reading,
        streams=streams,
    )
    with closing(batches):
        for copies, used in batches:
            move(copies, reading=reading)
            reading.judge()
            yield buffer[:used].numpy().data


def _batches(tensors: Iterable[_Entry], buffer: torch.Tensor) -> Iterator[_Batch]:
    """Pieces that fill the buffer, with the bytes that they use of it."""
    copies: list[Copy[LazyTensor]] = []
    used = 0
    for name, value, element in tensors:
        if element.bits % 8 and isinstance(value, Stored):  # Packed types pass through as bytes.
            element = BY_CODE["U8"]
            value = Stored(value.file, value.offset, (value.nbytes,), (1,), element)
        for start, shape in blocks(value.shape, BUFFER_BYTES // element.size):
            block = value.crop(start, shape)
            size = block.numel() * element.size
            if used + size > BUFFER_BYTES or used % element.size:
                yield copies, used
                copies, used = [], 0
            target = buffer[used : used + size].view(element.dtype).view(shape)
            copies.append(Copy.whole(name, block, target))
            used += size
    yield copies, used
