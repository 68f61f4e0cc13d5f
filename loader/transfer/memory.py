"""Memory for tensors that are about to be filled."""

import itertools
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch

from shardload.loader.core.errors import CheckpointError

_ALIGNMENT = 64  # What torch's allocator gives, and its vectorised kernels prefer.
_SMALL_BYTES = 16 << 10


def allocate_like(templates: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Uninitialised contiguous tensors with the shapes and dtypes of `templates`.

    First touch of the memory is most of a warm load on a CPU, and several times cheaper on huge
    pages. Separate allocations would each begin and end in small pages, so the tensors share one
    mapping. Each still has a storage of its own, and gives its pages back when it is dropped.
    """
    sizes = [t.nbytes if device.type == "cpu" and t.nbytes > _SMALL_BYTES else 0 for t in templates]
    *offsets, total = 0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)
    arena = _map_arena(total) if total else None
    return [
        _carve(arena, offset, template) if arena is not None and size else _empty(template, device)
        for template, offset, size in zip(templates, offsets, sizes, strict=True)
    ]


def _empty(template: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(template.shape, dtype=template.dtype, device=device)
    except torch.OutOfMemoryError:
        raise CheckpointError(
            f"the weights do not fit in the memory of {device}; use more ranks or a narrower dtype"
        ) from None


def _map_arena(size: int) -> mmap.mmap:
    try:
        arena = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise CheckpointError(
            f"{size / 1e9:,.1f} GB of weights do not fit in this machine's memory; "
            "use a narrower dtype, or spread the ranks over more machines"
        ) from None
    with suppress(OSError):  # A kernel without huge pages costs only speed.
        arena.madvise(mmap.MADV_HUGEPAGE)
    return arena


def _carve(arena: mmap.mmap, offset: int, template: torch.Tensor) -> torch.Tensor:
    end = offset + template.nbytes
    memory = memoryview(arena)[offset:end]
    first, last = offset + -offset % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if first < last:
        release = weakref.finalize(memory, arena.madvise, mmap.MADV_DONTNEED, first, last - first)
        release.atexit = False  # Other exit handlers may still read the weights.
    return torch.frombuffer(memory, dtype=template.dtype).view(template.shape).detach()
