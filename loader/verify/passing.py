"""Looking at the values of a file while its bytes pass by for a digest, so it is fetched once."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing

from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Stored
from shardload.loader.engine.ahead import ReadRanges

Named = tuple[str, Stored]


class Onlooker:
    """Its `read` is a `ReadRanges`, and gives `look` each chunk of `file` that passes whole."""

    def __init__(
        self,
        file: ByteSource,
        chunks: Iterable[Named],
        read: ReadRanges,
        look: Callable[[str, Stored, bytes], None],
    ) -> None:
        self._file, self._read, self._look = file, read, look
        self._coming = deque(sorted(chunks, key=lambda named: named[1].offset))
        self._missed: list[Named] = []
        self._start, self._kept = 0, b""

    def read(
        self, file: ByteSource, ranges: Sequence[tuple[int, int]]
    ) -> Generator[bytes, None, None]:
        with closing(self._read(file, ranges)) as arrivals:
            for (offset, _), data in zip(ranges, arrivals, strict=True):
                if file == self._file:
                    self._take(offset, data)
                yield data

    def unseen(self) -> list[Named]:
        return [*self._missed, *self._coming]

    def _take(self, offset: int, data: bytes) -> None:
        if offset == self._start + len(self._kept):
            offset, data = self._start, self._kept + data
        self._start, self._kept = 0, b""
        while self._coming:
            name, chunk = self._coming[0]
            first = chunk.offset - offset
            if first < 0:
                self._missed.append((name, chunk))
            elif first + chunk.span <= len(data):
                self._look(name, chunk, data[first : first + chunk.span])
            else:
                self._start, self._kept = chunk.offset, data[first:]
                return
            self._coming.popleft()
