"""Host memory for copies of tensors that arrive one at a time."""

import ctypes

import torch

from shardload.loader.transfer.memory import allocate_like

_HOST = torch.device("cpu")
_SMALL_BYTES = 4 << 20
_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64


class Copies:
    """Of thousands of experts, none would fill a huge page alone. So they share slabs."""

    def __init__(self) -> None:
        self.close()

    def close(self) -> None:
        """The last slab now lasts only as long as the copies in it."""
        self._slab, self._used = torch.empty(0, dtype=torch.uint8, device=_HOST), 0

    def of(self, block: torch.Tensor) -> torch.Tensor:
        """A contiguous one."""
        size = block.nbytes
        if not 0 < size <= _SMALL_BYTES:
            return allocate_like([block], _HOST)[0].copy_(block.detach())
        if self._used + size > self._slab.nbytes:
            template = torch.empty(_SLAB_BYTES, dtype=torch.uint8, device="meta")
            [self._slab], self._used = allocate_like([template], _HOST), 0
        copy = self._slab[self._used : self._used + size].view(block.dtype).view(block.shape)
        self._used += size + -size % _ALIGNMENT
        if not (block.is_cpu and block.is_contiguous()):
            return copy.copy_(block.detach())
        # torch would wait for all its threads each time, and a trainer may keep their cores busy.
        ctypes.memmove(copy.data_ptr(), block.data_ptr(), size)
        return copy
