"""The little that the pipeline needs of CUDA. Tests put threads behind the same interface."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

import torch

from shardload.loader.nvml import find_gpu
from shardload.loader.transfer.engine import reader_threads

_PORTABLE = 1  # cudaHostRegisterPortable


class Event(Protocol):
    """The point that a stream's queue had reached when the event was recorded."""

    def synchronize(self) -> None:
        """Block the calling thread until the stream has passed it."""

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds from this timed event to another. Both must have passed."""


class Stream(Protocol):
    """A queue of work that runs in order, some time after it is queued."""

    def submit(self, work: Callable[[], object]) -> None:
        """Queue the device operations that `work` makes."""

    def record(self, timed: bool = False) -> Event: ...

    def wait(self, event: Any) -> None:
        """Hold back what is queued from now on until `event` has passed."""


class Runtime(Protocol):
    device: torch.device
    link: str | None
    """The connection to the host, for the report."""

    def new_stream(self) -> Stream: ...

    def current_stream(self) -> Stream: ...

    def adopt_thread(self) -> None:
        """Prepare the calling thread, a new one, to work for this device."""

    def pinned(self, memory: torch.Tensor) -> AbstractContextManager[bool]:
        """Lock host memory for asynchronous copies. Gives whether the system allowed it."""


class CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def submit(self, work: Callable[[], object]) -> None:
        # Triton launches on the current device and stream, wherever its arguments live.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            work()

    def record(self, timed: bool = False) -> Event:
        # A thread that waits for a blocking event sleeps, which leaves its core to the readers.
        event = torch.cuda.Event(enable_timing=timed, blocking=True)
        event.record(self._stream)
        return event

    def wait(self, event: torch.cuda.Event) -> None:
        self._stream.wait_event(event)


class CudaRuntime:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        gpu = find_gpu(device)
        self.link = gpu.link() if gpu else None
        self._near_cpus = gpu.near_cpus() if gpu else set()

    def new_stream(self) -> Stream:
        return CudaStream(torch.cuda.Stream(self.device))

    def current_stream(self) -> Stream:
        return CudaStream(torch.cuda.current_stream(self.device))

    def adopt_thread(self) -> None:
        torch.cuda.set_device(self.device)  # Or its first CUDA call makes a context on GPU 0.
        # A container may hold only a core or two of the GPU's node. Far cores beat too few.
        if 2 * len(self._near_cpus) >= reader_threads():
            with suppress(OSError):
                os.sched_setaffinity(0, self._near_cpus)  # On Linux, 0 is the calling thread.

    @contextmanager
    def pinned(self, memory: torch.Tensor) -> Iterator[bool]:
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
