"""Triton's kernels, compiled on a thread of their own: its start alone outlasts a whole load."""

import functools
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch

from shardload.loader.core.devices import failure_text
from shardload.loader.transfer.cuda.runtime import use_device

_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
_SWITCH_SECONDS = 5e-5
_COMPILER = ThreadPoolExecutor(1, "shardload-triton")


class Kernel(NamedTuple):
    """A function of kernels.py. Its other arguments are all integers, so it compiles once."""

    name: str
    constants: tuple[tuple[str, object], ...] = ()


COPY = Kernel("scatter", (("CASTS", False),))
CAST = Kernel("scatter", (("CASTS", True),))


@contextmanager
def _yielding_the_gil() -> Iterator[None]:
    """Triton's start is mostly Python. By default a load would wait 5 ms for it at every call."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


class Launcher:
    def __init__(self, device: torch.device) -> None:
        self.failure: str | None = None
        """Why Triton is out of use."""
        self._device, self._waits = device, False
        self._compiled: dict[Kernel, Future[Any]] = {}

    def start(self, kernel: Kernel) -> None:
        """Have it compiled, without waiting for that."""
        if self.failure is None and kernel not in self._compiled:
            self._compiled[kernel] = _COMPILER.submit(self._compile, kernel)

    def is_ready(self, kernel: Kernel) -> bool:
        if self._waits:
            self.start(kernel)
            wait(self._compiled.values())
        return kernel in self._compiled and self._compiled[kernel].done() and self.failure is None

    def compile_now(self) -> None:
        """In order to test or to time them: wait for the kernels, and later for each scheme's."""
        self._waits = True
        for kernel in (COPY, CAST):
            self.start(kernel)
        wait(self._compiled.values())

    def launch(self, kernel: Kernel, programs: int, *arguments: int) -> None:
        """On the current device and stream, once it is ready."""
        _launch(self._compiled[kernel].result(), kernel, programs, *arguments)

    @_yielding_the_gil()
    def _compile(self, kernel: Kernel) -> Any:
        try:
            function = getattr(load_kernels(), kernel.name)
            use_device(self._device)
            # A launch of no programs compiles and loads it, and touches no memory of the GPU.
            _launch(function, kernel, 0, *[0] * (len(function.arg_names) - len(kernel.constants)))
        except Exception as error:  # No C compiler, no cache folder, an old GPU: each its own.
            self.failure = self.failure or failure_text(error)
            return None
        return function


@functools.cache
def launcher_for(device: torch.device) -> Launcher:
    """One for the life of the process."""
    return Launcher(device)


def load_kernels() -> ModuleType:
    import triton

    from shardload.loader.transfer.cuda import kernels

    if not isinstance(kernels.scatter, triton.JITFunction):
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot reach a GPU")
    return kernels


def _launch(function: Any, kernel: Kernel, programs: int, *arguments: int) -> None:
    function[(programs,)](*arguments, **dict(kernel.constants), **_OPTIONS)
