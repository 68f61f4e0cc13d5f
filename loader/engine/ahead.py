"""Work that is done item by item, while the remote bytes of the next items are being fetched."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TypeVar

from shardload.loader.core.files import ByteSource, range_reader
from shardload.loader.core.values import LazyTensor
from shardload.loader.engine.reading import Reading
from shardload.loader.engine.remote.fetcher import Fetcher, Need, is_remote
from shardload.loader.engine.remote.host import Host, meet
from shardload.loader.engine.remote.schedule import Wave

ReadRanges = Callable[[ByteSource, Sequence[tuple[int, int]]], Generator[bytes, None, None]]

_Item = TypeVar("_Item")


def remote_needs(*values: LazyTensor) -> list[Need]:
    """A store serves one range for each request, so a strided view needs all that it spans."""
    return [
        (part.file, part.offset, part.offset + part.span)
        for value in values
        for part in value.stored_parts()
        if is_remote(part.file) and all(part.shape)
    ]


@contextmanager
def fetching(
    reading: Reading, waves: Mapping[Wave, Iterable[Need]], host: Host, poll: Callable[[], object]
) -> Iterator[Fetcher]:
    """Within this block, the jobs of `reading` take remote bytes from the fetcher."""
    with Fetcher(waves, host, poll) as reading.fetcher:
        try:
            yield reading.fetcher
        finally:
            reading.fetcher = None


def fetched_ahead(
    items: Sequence[_Item],
    needs_of: Callable[[_Item], Sequence[Need]],
    reading: Reading,
    poll: Callable[[], object] = lambda: None,
    streams: int = 1,
) -> Generator[_Item, None, None]:
    """Each item, once `reading` has its bytes at hand. Close it if it is not used up."""
    waves = {("", number): needs_of(item) for number, item in enumerate(items)}
    if not any(waves.values()):
        yield from items
        return
    with (
        meet(None, reading.neighbours, streams) as host,
        fetching(reading, waves, host, poll) as fetcher,
    ):
        for wave, item in zip(waves, items, strict=True):
            fetcher.reach(wave)
            yield item


def read_ranges(
    file: ByteSource,
    ranges: Sequence[tuple[int, int]],
    poll: Callable[[], object] = lambda: None,
    streams: int = 1,
) -> Generator[bytes, None, None]:
    """The bytes of each (offset, length), as `file.read` gives them."""
    if not is_remote(file):
        with range_reader(file) as read:
            yield from (read(offset, length) for offset, length in ranges)
        return
    reading = Reading()
    needs = [(file, offset, min(offset + length, file.size)) for offset, length in ranges]
    arrivals = fetched_ahead(needs, lambda need: [need], reading, poll, streams)
    with file.opened() as direct, closing(arrivals):
        for _, start, stop in arrivals:
            assert callable(direct)
            data = bytearray(stop - start)
            reading.fill(file, direct, start, memoryview(data))
            yield bytes(data)
