"""Takes the page faults of fresh CPU parameters off the thread that runs the loaders."""

import ctypes
import mmap
import threading
from collections.abc import Sequence

import torch

from shardload import _engine
from shardload.loader.transfer.engine import reader_threads

_MADV_POPULATE_WRITE = 23  # It changes no value. Kernels before 5.14 refuse it, at no harm.
_STEP_BYTES = 4 << 20  # A step holds up the `mmap` calls of other threads.


class FirstTouch:
    """First touch is most of a warm load, so all tensors get huge pages.

    The engine's threads touch what large copies fill. Stacks of experts are filled by thousands
    of small copies on one busy thread, so a second thread goes ahead of it.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            _engine.prefer_huge_pages(storage.data_ptr(), storage.nbytes())
        stacks = [t.untyped_storage() for t in tensors if t.dim() > 2 and reader_threads() > 1]
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._touch, args=(stacks,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _touch(self, storages: Sequence[torch.UntypedStorage]) -> None:
        madvise = ctypes.CDLL(None).madvise  # Unlike `mmap.madvise`, it releases the GIL.
        madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        for storage in storages:
            address = storage.data_ptr()
            stop = address + storage.nbytes()
            for start in range(address + -address % mmap.PAGESIZE, stop, _STEP_BYTES):
                if self._stopped.is_set():
                    return
                madvise(start, min(_STEP_BYTES, stop - start), _MADV_POPULATE_WRITE)
