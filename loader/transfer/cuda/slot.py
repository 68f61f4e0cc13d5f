"""One slot of the ring: pinned host memory that readers fill and the copy stream drains."""

import mmap
from contextlib import ExitStack, suppress

import numpy as np
import torch

from shardload.loader.transfer.cuda.packing import Cargo
from shardload.loader.transfer.cuda.runtime import Event, Runtime
from shardload.loader.transfer.engine import CopyTable
from shardload.loader.transfer.pieces import Advance
from shardload.loader.values import row_major_strides


class Slot:
    """It takes memory when it is first filled, so a small load pins little."""

    def __init__(self, runtime: Runtime, capacity: int) -> None:
        self._runtime, self._capacity = runtime, capacity
        self._pin = ExitStack()
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.is_pageable = False
        self.sent: Event | None = None
        """Passes when the last copy out of this slot is done."""

    def fill(self, cargo: Cargo, poll: Advance) -> int:
        """Read the parts and describe them. Returns the number of tiles for the kernel."""
        table, tiles = cargo.describe()
        if self.sent is not None:
            self.sent.synchronize()
        if cargo.nbytes > len(self.memory):
            self._allocate(min(self._capacity, 1 << (cargo.nbytes - 1).bit_length()))
        buffer = (self.memory.data_ptr(), cargo.table_offset)
        reads = CopyTable()
        for part in cargo.parts:
            dense = row_major_strides(part.source.shape)
            reads.add(part.name, part.source, buffer, part.slot_offset, dense, part.source.element)
        reads.run(poll)
        self.memory.numpy()[cargo.table_offset : cargo.nbytes].view(np.int64)[:] = np.ravel(table)
        return tiles

    def release(self) -> None:
        """No copy out of the slot may be under way."""
        self._pin.close()
        self.memory = self.memory.new_empty(0)

    def _allocate(self, size: int) -> None:
        self.release()
        # Pinning costs by the page. It also touches the pages first, on this thread's NUMA node.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            # Before Linux 5.9, a write after a fork would leave the page that the GPU reads.
            pages.madvise(mmap.MADV_DONTFORK)
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.memory = torch.frombuffer(pages, dtype=torch.uint8)
        self.is_pageable |= not self._pin.enter_context(self._runtime.pinned(self.memory))
