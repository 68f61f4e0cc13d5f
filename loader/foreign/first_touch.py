"""Takes the page faults of fresh CPU parameters off the thread that runs the loaders."""

import threading
from collections.abc import Sequence

import torch

from shardload import _engine
from shardload.loader.engine.reading import reader_threads

_STEP_BYTES = 4 << 20  # After each, it looks whether the load has ended.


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
        for storage in storages:
            address = storage.data_ptr()
            stop = address + storage.nbytes()
            for start in range(address, stop, _STEP_BYTES):
                if self._stopped.is_set():
                    return
                _engine.touch(start, min(_STEP_BYTES, stop - start))
