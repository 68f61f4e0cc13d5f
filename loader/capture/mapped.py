"""Ordinary tensors over a private memory map of their file, as a plain loop would get them."""

import bisect
import math
import weakref
from contextlib import AbstractContextManager

import torch

from shardload import _engine
from shardload.loader.capture.records import FedTensor
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.files import Access, ByteSource
from shardload.loader.core.values import Stored
from shardload.loader.storage.job import MAX_OPEN_BYTES

WINDOW_BYTES = MAX_OPEN_BYTES


class Window(ByteSource):
    """One map of a file, for a few of its tensors. Their pages are unmapped when they are gone.

    The engine copies from this very map, so it sees whatever any code has done to a tensor.
    """

    def __init__(self, file: ByteSource, mapping: _engine.PrivateMap) -> None:
        self.file, self._mapping = file, weakref.ref(mapping)
        self.nbytes = 0
        self._bounds: list[int] = []

    def __str__(self) -> str:
        return str(self.file)

    @property
    def size(self) -> int:
        return self.file.size

    @property
    def memory_when_open(self) -> int:
        return WINDOW_BYTES

    def read(self, offset: int, length: int) -> bytes:
        return self.file.read(offset, length)

    def opened(self) -> AbstractContextManager[Access]:
        return self.file.opened()

    def private_map(self) -> _engine.PrivateMap | None:
        return self._mapping()

    def claim(self, start: int, stop: int) -> bool:
        """Tensors of a torch file may share bytes, but a change to one must not show in another."""
        bounds = self._bounds
        at = bisect.bisect_right(bounds, start)
        if self.nbytes >= WINDOW_BYTES or at % 2 or (at < len(bounds) and bounds[at] < stop):
            return False
        bounds[at:at] = start, stop
        self.nbytes += stop - start
        return True

    def detach(self, kept: list[Stored]) -> None:
        """Give these tensors memory of their own, so that the file may change or go."""
        ranges = [(value.offset, value.offset + value.nbytes) for value in kept]
        if (mapping := self._mapping()) and not mapping.detach(ranges):
            raise CheckpointError(f"{self.file} cannot be read: it shrank during the load")


Mapped = tuple[weakref.ref[torch.UntypedStorage], FedTensor, Stored, Window]


class MappedTensors:
    """Makes them, and knows them again by their storage. It keeps none of them alive."""

    def __init__(self) -> None:
        self.window: Window | None = None
        self._bytes = memoryview(b"")
        self._by_storage: dict[int, Mapped] = {}

    def tensor(self, fed: FedTensor, value: Stored) -> torch.Tensor | None:
        """For a dense `value` of a local file. None if its file system has no memory maps."""
        file, start, window = value.file, value.offset, self.window
        stop = start + math.prod(value.shape) * value.element.size
        if window is None or window.file is not file or not window.claim(start, stop):
            with file.opened() as descriptor:
                assert isinstance(descriptor, int)
                mapping = _engine.PrivateMap(descriptor, file.size)
            if not mapping.usable:
                return None
            self.window = window = Window(file, mapping)
            self._bytes = mapping.bytes.data
            window.claim(start, stop)
        tensor = torch.frombuffer(self._bytes[start:stop], dtype=value.element.dtype)
        storage = tensor.untyped_storage()
        self._by_storage[id(storage)] = weakref.ref(storage), fed, value, window
        return tensor.resize_(value.shape)

    def find(self, storage: torch.UntypedStorage) -> Mapped | None:
        known = self._by_storage.get(id(storage))
        return known if known and known[0]() is storage else None

    def held(self) -> list[Mapped]:
        """Those that are still in use."""
        return [known for known in self._by_storage.values() if known[0]() is not None]

    def close(self) -> None:
        self.window, self._bytes = None, memoryview(b"")
