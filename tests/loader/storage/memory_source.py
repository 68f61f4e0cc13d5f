"""All that a new source takes: `memory://NAME` is the files that `STORE` has below that name."""

from contextlib import nullcontext
from dataclasses import dataclass

from shardload import CheckpointError
from shardload.loader.core.files import ByteSource

STORE: dict[str, bytes] = {}


@dataclass(frozen=True)
class MemoryFile(ByteSource):
    """Equal to any other of its URL, whatever the bytes are by then."""

    url: str

    @property
    def size(self):
        return len(STORE[self.url])

    def __str__(self):
        return self.url

    def read(self, offset, length):
        return STORE[self.url][offset : offset + length]

    def opened(self):
        return nullcontext(self._fill)

    def _fill(self, offset, buffer):
        buffer[:] = self.read(offset, len(buffer))


@dataclass(frozen=True)
class MemoryFolder:
    url: str
    path = None

    def __str__(self):
        return self.url

    def names(self):
        places = (url.rpartition("/") for url in STORE)
        return sorted(name for folder, _, name in places if folder == self.url)

    def subfolder(self, name):
        return MemoryFolder(f"{self.url}/{name}")

    def fetch(self, names):
        pass

    def file(self, name):
        if f"{self.url}/{name}" not in STORE:
            raise CheckpointError(f"{self.url}/{name} is missing")
        return MemoryFile(f"{self.url}/{name}")


def locate(name, options):
    if name in STORE:
        folder, _, file = name.rpartition("/")
        return MemoryFolder(folder), file
    return MemoryFolder(name.rstrip("/")), None
