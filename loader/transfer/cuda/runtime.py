"""The little that the ring needs of CUDA."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from shardload.loader.core.devices import kept_for_reuse
from shardload.loader.core.nvml import find_gpu
from shardload.loader.storage.read_context import reader_threads

_PORTABLE = 1  # cudaHostRegisterPortable


def use_device(device: torch.device) -> None:
    """For a new thread, whose first CUDA call would otherwise make a context on GPU 0."""
    torch.cuda.mem_get_info(device)  # Makes the context, and unlike the next, without the GIL.
    torch.cuda.set_device(device)


@dataclass(frozen=True)
class CudaStream:
    _stream: torch.cuda.Stream

    def submit(self, work: Callable[[], object]) -> None:
        """Queue the device operations that `work` makes."""
        # Triton launches on the current device and stream, wherever its arguments live.
        # Only in inference mode may torch write to tensors that were made in it.
        stream = self._stream
        with torch.cuda.device(stream.device), torch.cuda.stream(stream), torch.inference_mode():
            work()

    def record(self, timed: bool = False) -> torch.cuda.Event:
        # A thread that waits for a blocking event sleeps, which leaves its core to the readers.
        event = torch.cuda.Event(enable_timing=timed, blocking=True)
        event.record(self._stream)
        return event

    def wait(self, event: torch.cuda.Event) -> None:
        self._stream.wait_event(event)


class CudaRuntime:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    @functools.cached_property
    def _place(self) -> tuple[str | None, set[int]]:
        """Asked for first by a thread of the ring, because NVML is slow to start."""
        gpu = find_gpu(self.device)
        return (gpu.link(), gpu.near_cpus()) if gpu else (None, set())

    @property
    def link(self) -> str | None:
        return self._place[0]

    def new_stream(self) -> CudaStream:
        return CudaStream(torch.cuda.Stream(self.device))

    def current_stream(self) -> CudaStream:
        return CudaStream(torch.cuda.current_stream(self.device))

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] + kept_for_reuse(self.device)

    def near_cpus(self, threads: int) -> set[int]:
        """Where that many readers should run. Empty for anywhere."""
        # A container may hold only a core or two of the GPU's node. Far cores beat too few.
        cpus = self._place[1]
        return cpus if 2 * len(cpus) >= threads else set()

    def move_thread_near(self) -> None:
        """Let the calling thread, a new one, run where the readers do."""
        if cpus := self.near_cpus(reader_threads()):
            with suppress(OSError):
                os.sched_setaffinity(0, cpus)  # On Linux, 0 is the calling thread.

    def adopt_thread(self) -> None:
        use_device(self.device)

    @contextmanager
    def pinned(self, memory: torch.Tensor) -> Iterator[bool]:
        """Lock host memory for asynchronous copies. Gives whether the system allowed it."""
        # Not `pin_memory=True`: torch rounds the size up, and keeps the block after the load.
        cudart = torch.cuda.cudart()
        if int(cudart.cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)):
            # The thread's next launch would report the refusal as its own error, and clear it.
            with suppress(RuntimeError):
                torch.ones(1, device=self.device)
            yield False
            return
        try:
            yield True
        finally:
            with torch.cuda.device(self.device):
                cudart.cudaHostUnregister(memory.data_ptr())
