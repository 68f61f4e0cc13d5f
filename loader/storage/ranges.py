"""Reading many ranges outside a transfer: at once, or in order while the next are fetched."""

import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from shardload.loader.core.files import Access, ByteSource, range_reader, read_range
from shardload.loader.core.values import LazyTensor
from shardload.loader.core.waiting import in_parallel
from shardload.loader.storage.fetch_budget import FetchBudget, host_bytes
from shardload.loader.storage.local import LocalFile
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.storage.remote_file import Need, is_remote

if TYPE_CHECKING:
    from shardload.loader.storage.fetcher import Fetcher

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


class Peers(Protocol):
    """What is needed of an `Agreement`."""

    def exchange(self, value: Any = None) -> list[Any]: ...


class Ahead(Protocol):
    """A fetcher that lasts for many reads, and has a plan of its own."""

    fetcher: "Fetcher"

    def borrowed(self, needs: Sequence[Need]) -> AbstractContextManager[bool]: ...

    def reach(self, needs: Sequence[Need], poll: Callable[[], object]) -> None: ...


BEING_READ_AHEAD: dict[ByteSource, Ahead] = {}
"""By file and not by thread, because engines hand tensors to their own threads."""


@dataclass(frozen=True)
class Fetching:
    fetcher: "Fetcher"
    poll: Callable[[], object]
    peers: Peers | None = None
    ahead: Ahead | None = None

    def arrivals(self, batches: Sequence[Sequence[Need]]) -> Iterator[int]:
        """The number of each batch, once its bytes are at hand. They stay until the next."""
        if not self.ahead:
            self.fetcher.plan(batches)
        if self.peers:  # None may drop a span before all have said that they want it.
            self.peers.exchange()
        for number, needs in enumerate(batches):
            if self.ahead:
                self.ahead.reach(needs, self.poll)
            else:
                self.fetcher.reach(number, needs, self.poll)
            yield number


@contextmanager
def fetching(
    reading: ReadContext,
    needs: Sequence[Need],
    poll: Callable[[], object],
    peers: Peers | None = None,
    streams: int = 1,
) -> Iterator[Fetching]:
    """Within this block, the jobs of `reading` take remote bytes from a fetcher.

    All `peers` make this call. A process may divide its memory among several `streams`.
    """
    from shardload.loader.storage.fetcher import Fetcher

    ahead = BEING_READ_AHEAD.get(needs[0][0]) if needs and not peers else None
    with ExitStack() as stack:
        if ahead and stack.enter_context(ahead.borrowed(needs)):
            fetcher = ahead.fetcher
        else:
            name, nbytes, ahead = None, host_bytes() // streams, None
            if peers:
                name, nbytes, needs = _of_the_host(needs, peers)
            budget = FetchBudget.of(nbytes, reading.local_world_size)
            fetcher = stack.enter_context(Fetcher(needs, budget, name))
        reading.fetcher = fetcher
        try:
            yield Fetching(fetcher, poll, peers, ahead)
        finally:
            reading.fetcher = None


def _of_the_host(needs: Sequence[Need], peers: Peers) -> tuple[str, int, list[Need]]:
    """A name to meet by, the budget, and the needs of all ranks here: those make fewer requests."""
    from shardload.loader.storage.fetch_buffer import place_of_process
    from shardload.loader.storage.fetcher import joined

    own, place = joined(needs), place_of_process()
    ranges = {file.shared_name: ranges for file, ranges in own.items()}
    offers = peers.exchange([place, secrets.token_hex(), host_bytes(), ranges])
    _, names, budgets, theirs = zip(*(offer for offer in offers if offer[0] == place), strict=True)
    every: list[Need] = [
        (file, start, stop)
        for file in own
        for of_rank in theirs
        for start, stop in of_rank.get(file.shared_name, ())
    ]
    return names[0], min(budgets), every


def fetched_ahead(
    items: Sequence[_Item],
    needs_of: Callable[[_Item], Sequence[Need]],
    reading: ReadContext,
    poll: Callable[[], object] = lambda: None,
    streams: int = 1,
) -> Generator[_Item, None, None]:
    """Each item, once `reading` has its bytes at hand. Close it if it is not used up."""
    batches = list(map(needs_of, items))
    if not (needs := [need for batch in batches for need in batch]):
        yield from items
        return
    with fetching(reading, needs, poll, streams=streams) as fetched:
        yield from (items[number] for number in fetched.arrivals(batches))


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
    reading = ReadContext()
    needs = [(file, offset, min(offset + length, file.size)) for offset, length in ranges]
    arrivals = fetched_ahead(needs, lambda need: [need], reading, poll, streams)
    with file.opened() as direct, closing(arrivals):
        for _, start, stop in arrivals:
            assert callable(direct)
            data = bytearray(stop - start)
            reading.fill(file, direct, start, memoryview(data))
            yield bytes(data)


READS_AT_ONCE = 32


class Range(NamedTuple):
    file: ByteSource
    offset: int
    length: int


@dataclass(frozen=True, eq=False)
class Window(ByteSource):
    """A range as a file of its own, for parsing. Tensors must be views of the real file."""

    range: Range

    def __str__(self) -> str:
        return str(self.range.file)

    @property
    def size(self) -> int:
        return self.range.length

    def read(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        return self.range.file.read(self.range.offset + offset, length) if length > 0 else b""

    def opened(self) -> AbstractContextManager[Access]:
        raise TypeError(f"the engine cannot read a part of {self} as a file")


def read_at_once(ranges: Iterable[Range]) -> dict[Range, bytes]:
    """They lie within their files. Many are under way at once: each may be a request."""
    by_file, distinct = defaultdict(list), dict.fromkeys(ranges)
    for each in distinct:
        by_file[each.file].append(each)
    # A thread costs more than many reads from a disk.
    threads = 1 if all(isinstance(file, LocalFile) for file in by_file) else READS_AT_ONCE
    step = math.ceil(len(distinct) / threads) or 1
    batches = [own[at : at + step] for own in by_file.values() for at in range(0, len(own), step)]
    found = in_parallel(_read_batch, batches, READS_AT_ONCE)
    return {each: data for batch in found for each, data in batch.items()}


def _read_batch(batch: Sequence[Range]) -> dict[Range, bytes]:
    with batch[0].file.opened() as access:
        return {each: _read(access, each) for each in batch}


def _read(access: Access, wanted: Range) -> bytes:
    """Not through `read`, where a remote file fetches a whole block and lets one thread in."""
    _, offset, length = wanted
    if isinstance(access, int):
        return read_range(access, offset, length)
    if isinstance(access, memoryview):
        return wanted.file.read(offset, length)
    data = bytearray(length)
    access(offset, memoryview(data))
    return bytes(data)
