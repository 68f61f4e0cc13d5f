"""What a load to a GPU needs before its first byte, made ready while the plan is made."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Self

import torch

from shardload import _engine
from shardload.loader.core.devices import RING_VARIABLE, ring_bytes
from shardload.loader.core.errors import CheckpointError
from shardload.loader.transfer.cuda.launcher import Launcher, launcher_for
from shardload.loader.transfer.cuda.runtime import CudaRuntime, CudaStream

SLOTS = 8
STAGES = 2
"""Copies of a slot on the device."""
_SMALLEST_RING = 1 << 20


def ring_for(device: torch.device, nbytes: int | None) -> "Ring":
    """Pinning costs by the page, so a small load gets a small ring."""
    if device == torch.device("cuda"):
        device = torch.device("cuda", torch.cuda.current_device())
    size = ring_bytes()
    if nbytes is not None:
        size = min(size, max(_SMALLEST_RING, 1 << nbytes.bit_length()))
    return Ring(CudaRuntime(device), launcher_for(device), size)


class Ring:
    """Pinned memory and two streams, for a `with` block. No copy may be under way at its end."""

    def __init__(self, runtime: CudaRuntime, launcher: Launcher, size: int) -> None:
        self.runtime, self.launcher, self.slot_bytes = runtime, launcher, size // SLOTS
        self.is_pinned = False
        self._pin = ExitStack()
        self._staging: torch.Tensor | None = None

    def __enter__(self) -> Self:
        self._threads = ThreadPoolExecutor(2, "shardload-ring")
        self._streams = self._threads.submit(self._start_device)
        self._memory = self._threads.submit(self._allocate)
        return self

    def __exit__(self, *_: object) -> None:
        with self._pin:
            self._threads.shutdown()
        del self._memory
        self._staging = None

    def streams(self) -> tuple[CudaStream, CudaStream]:
        """For copies, and for kernels. Like `slots`, it waits until they are there."""
        return self._streams.result()

    def slots(self) -> torch.Tensor:
        """A row of bytes for each."""
        return self._memory.result().view(SLOTS, -1)

    def reserve(self) -> torch.Tensor:
        """Get all the memory that the next transfer needs. Returns its staging on the device."""
        self.slots()
        shape, device = (STAGES, self.slot_bytes), self.runtime.device
        try:
            if self._staging is None:
                self._staging = torch.empty(shape, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            raise CheckpointError(
                f"{device} has no memory for {STAGES * self.slot_bytes / 1e6:,.0f} MB of "
                f"staging; free some memory, or set {RING_VARIABLE} lower"
            ) from None
        return self._staging

    def take_staging(self) -> torch.Tensor:
        staging, self._staging = self.reserve(), None
        return staging

    def _start_device(self) -> tuple[CudaStream, CudaStream]:
        self.runtime.adopt_thread()
        return self.runtime.new_stream(), self.runtime.new_stream()

    def _allocate(self) -> torch.Tensor:
        pages = mmap.mmap(-1, SLOTS * self.slot_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            # Before Linux 5.9, a write after a fork would leave the page that the GPU reads.
            pages.madvise(mmap.MADV_DONTFORK)
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
        # The first touch decides the NUMA node, and need not wait for the context.
        self.runtime.move_thread_near()
        _engine.touch(memory.data_ptr(), memory.nbytes)
        self._streams.result()
        self.runtime.adopt_thread()
        self.is_pinned = self._pin.enter_context(self.runtime.pinned(memory))
        return memory
