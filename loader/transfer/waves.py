"""Pieces with remote sources, cut and grouped so that the bytes of a group fit in a few slots."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardload.loader.core.copies import Copy
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import LazyTensor
from shardload.loader.engine.ahead import remote_needs
from shardload.loader.engine.remote.budget import Budget
from shardload.loader.engine.remote.fetcher import Need, shared_name
from shardload.loader.engine.remote.schedule import Wave

_LOCAL: Wave = ("", 0)  # The first: it runs while the first requests are on their way.
_NO_OVERLAP, _TOO_MUCH_OVERLAP = 1.1, 1.5

_Part = tuple[Copy[LazyTensor], list[Need]]


@dataclass
class Work:
    pieces: list[Copy[LazyTensor]] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)


def in_waves(pieces: Iterable[Copy[LazyTensor]], budget: Budget) -> dict[Wave, Work]:
    """A wave is named after a stretch of a file, so ranks that need it need it at the same time."""
    waves: dict[Wave, Work] = defaultdict(Work)
    names: dict[ByteSource, str] = {}
    for whole in pieces:
        for piece, needs in _cut((whole, remote_needs(whole.source)), budget.span_bytes):
            wave = _LOCAL
            if needs:
                file, start, _ = max(needs, key=lambda need: need[2] - need[1])
                names[file] = names.get(file) or shared_name(file)
                wave = names[file], start // budget.wave_bytes
            waves[wave].pieces.append(piece)
            waves[wave].needs += needs
    return {wave: waves[wave] for wave in sorted(waves)}


def _cut(part: _Part, limit: int) -> Iterator[_Part]:
    """Along a dimension that divides the bytes in the file, which a transposed one does not."""
    (piece, _), nbytes = part, _nbytes([part])
    best = [part]
    for dim, size in enumerate(piece.source.shape if nbytes > limit else ()):
        if size == 1:
            continue
        halves = _halves(piece, dim)
        if _nbytes(halves) <= (_nbytes(best) if best[1:] else nbytes * _TOO_MUCH_OVERLAP):
            best = halves
        if _nbytes(halves) <= nbytes * _NO_OVERLAP:
            break
    if len(best) == 1:
        yield part
    else:
        for half in best:
            yield from _cut(half, limit)


def _halves(piece: Copy[LazyTensor], dim: int) -> list[_Part]:
    """Cut at a power of two, which splits no block of quantized values."""
    size = piece.source.shape[dim]
    middle = 1 << ((size - 1).bit_length() - 1)
    halves = piece.narrow(dim, 0, middle), piece.narrow(dim, middle, size - middle)
    return [(half, remote_needs(half.source)) for half in halves]


def _nbytes(parts: Iterable[_Part]) -> int:
    return sum(stop - start for _, needs in parts for _, start, stop in needs)
