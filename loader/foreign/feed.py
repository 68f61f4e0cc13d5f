"""Real tensors for code that we do not own: views of mapped files, valid while they are held."""

import bisect
import mmap
import os
import weakref
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch.utils._mode_utils import no_dispatch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import LazyTensor, Stored, row_major_strides
from shardload.loader.engine.prefetch import PrefetchWindow
from shardload.loader.engine.reading import Reading
from shardload.loader.foreign.extents import Extent
from shardload.loader.transfer import read_tensor


@dataclass(eq=False)
class FedTensor:
    """A tensor that was handed out, and what became of it."""

    name: str
    value: LazyTensor
    mapped: bool = False
    copies: list[tuple[Extent, str, Extent]] = field(default_factory=list)
    """Each part that went straight into a tensor of the model, with its name and the place."""
    computed_on: bool = False
    """Whether it was read in any other way, so that `copies` is not the whole story."""
    written_meanwhile: set[str] = field(default_factory=set)
    """The model's tensors that were written while this was the last one handed out."""

    @property
    def used(self) -> bool:
        return self.computed_on or bool(self.copies)


class TensorFeed:
    """Hands out contiguous tensors. Writing to one changes neither its file nor another."""

    def __init__(self, reading: Reading | None = None) -> None:
        self._reading = reading
        self.history: list[FedTensor] = []
        """What was handed out so far."""
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, FedTensor]
        self._by_storage = weakref.WeakKeyDictionary()

    def iterate(
        self, values: Iterable[tuple[str, LazyTensor]]
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        queue = [FedTensor(name, value) for name, value in values]
        files = _Files()
        with PrefetchWindow(fed.value for fed in queue) as window:
            for position, fed in enumerate(queue):
                window.reach(position)
                self.history.append(fed)
                with no_dispatch():  # A recorder may be on; these operations are not the loader's.
                    tensor = files.view(fed.value)
                    fed.mapped = tensor is not None
                    if tensor is None:
                        tensor = read_tensor(fed.value, fed.name, self._reading)
                self._by_storage[tensor.untyped_storage()] = fed
                yield fed.name, tensor
        files.require_unchanged()

    def origin_of(self, tensor: torch.Tensor) -> FedTensor | None:
        """The fed tensor of which `tensor` is a view."""
        return self._by_storage.get(tensor.untyped_storage())


def in_file_order(checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
    """File by file, and by name within each, which keeps the tensors of a layer together."""
    positions = {file: position for position, file in enumerate(checkpoint.files)}

    def place(name: str) -> tuple[int, str]:
        first = next(checkpoint[name].stored_parts(), None)
        return positions.get(first.file, 0) if first else 0, name

    return sorted(names, key=place)


def as_stored(fed: FedTensor, view: torch.Tensor) -> Stored | None:
    """Where a view of a fed tensor lies in its file, if the file still has the view's values."""
    whole = fed.value
    if not fed.mapped or not isinstance(whole, Stored) or view.is_neg() or view.is_conj():
        return None
    if not all(view.stride()) or view.dtype != whole.dtype:
        return None
    extent = Extent.of(view)
    if _may_be_modified(view.data_ptr(), extent.stop - extent.start):
        return None
    offset = whole.offset + extent.start
    return Stored(whole.file, offset, tuple(view.shape), view.stride(), element_of(view.dtype))


class _Files:
    """Maps one file at a time. Each tensor keeps the mapping alive that it is a view of."""

    def __init__(self) -> None:
        self._seen: dict[ByteSource, None] = {}
        self._file: ByteSource | None = None
        self._mapping: torch.UntypedStorage | None = None
        self._claimed: list[tuple[int, int]] = []

    def view(self, value: LazyTensor) -> torch.Tensor | None:
        if not isinstance(value, Stored) or not value.numel():
            return None
        if value.offset % value.element.size or value.strides != row_major_strides(value.shape):
            return None
        # Opening refuses a file that has shrunk, whose mapping would raise SIGBUS.
        with value.file.opened() as access:
            if value.file is not self._file:
                self._file = value.file
                self._mapping = _map(access, value.file.size) if isinstance(access, int) else None
                self._seen[value.file] = None
                self._claimed.clear()
        start, stop = value.offset, value.offset + value.nbytes
        if self._mapping is None or not self._claim(start, stop):
            return None
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        return empty.set_(self._mapping[start:stop], 0, value.shape, value.strides)

    def _claim(self, start: int, stop: int) -> bool:
        """Hand out each byte once: tensors of a torch file may overlap, and a holder may write."""
        position = bisect.bisect(self._claimed, (start, stop))
        neighbours = self._claimed[max(position - 1, 0) : position + 1]
        if any(start < end and begin < stop for begin, end in neighbours):
            return False
        self._claimed.insert(position, (start, stop))
        return True

    def require_unchanged(self) -> None:
        for file in self._seen:
            with file.opened():
                pass


def _map(descriptor: int, size: int) -> torch.UntypedStorage | None:
    """A copy-on-write mapping. Unlike one from `mmap.mmap`, it keeps no descriptor open."""
    try:
        mapping = torch.UntypedStorage.from_file(f"/proc/self/fd/{descriptor}", False, size)
    except RuntimeError:  # The file system or the overcommit policy refuses; reading still works.
        return None
    return cast(torch.UntypedStorage, mapping)


_PRESENT_OR_SWAPPED, _FILE_PAGE = np.uint64(3 << 62), np.uint64(1 << 61)


def _may_be_modified(address: int, size: int) -> bool:
    """Whether a page of a private mapping has left its file.

    The kernel is asked because torch does not see writes by numpy or by other threads.
    """
    first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            entries = os.pread(pagemap.fileno(), (last - first + 1) * 8, first * 8)
    except OSError:
        return True
    pages = np.frombuffer(entries, np.uint64)
    private = ((pages & _PRESENT_OR_SWAPPED) != 0) & ((pages & _FILE_PAGE) == 0)
    return len(pages) <= last - first or bool(private.any())
