"""Runs of zeros that no training leaves, as an unfinished download or a failed disk does.

Whole rows and matrices are often zero on purpose. A run that begins in the middle of a row and
goes on into other tensors knows nothing of the model.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from shardload.loader.core.files import ByteSource, range_reader
from shardload.loader.core.values import Stored

_SHORTEST_RUN = 512  # A sector.
_PAGE = 4096
_SHORTEST_CROSSING = 32  # Numbers may well begin with a few zero bytes.
_SAMPLE_ELEMENTS = 4096
_FEWEST_SAMPLES = 8
_LARGEST_READ = 4 << 20

Read = Callable[[int, int], bytes]
Layout = Sequence[tuple[str, Stored]]
"""What lies in one file, by the name of the tensor that is made from it."""


def damaged_runs(
    file: ByteSource, suspects: Collection[int], layout: Callable[[], Layout]
) -> Iterator[tuple[range, list[str]]]:
    """Among the runs at the `suspects` offsets. Each comes with the tensors in it, in order."""
    file.read_ahead(range(at - _SHORTEST_RUN, at + _SHORTEST_RUN) for at in suspects)
    with range_reader(file) as read:
        runs = [run for run in _runs_at(read, sorted(suspects)) if len(run) >= _SHORTEST_RUN]
        views = sorted(layout() if runs else (), key=lambda named: named[1].offset)
        starts = np.array([view.offset for _, view in views], dtype=np.int64)
        ends = starts + [view.span for _, view in views]
        for run in runs:
            covered = np.minimum(ends, run.stop) - np.maximum(starts, run.start)
            is_reached = covered >= np.minimum(ends - starts, _SHORTEST_CROSSING)
            first = [views[n] for n in np.flatnonzero((starts < run.start) & (covered > 0))[:1]]
            later = [views[n] for n in np.flatnonzero((starts >= run.start) & is_reached)]
            view = next((view for _, view in first if view.span == view.nbytes), None)
            others = [other for _, other in later]
            if _is_a_lost_tail(run, view, others) or (
                view and _crosses_from_within_a_row(read, run, view, others)
            ):
                yield run, list(dict.fromkeys(name for name, _ in (*first, *later)))


def _runs_at(read: Read, offsets: Sequence[int]) -> Iterator[range]:
    stop = 0
    for offset in offsets:
        if offset >= stop:
            stop = offset + _zeros_beside(read, offset, backwards=False)
            yield range(offset - _zeros_beside(read, offset, backwards=True), stop)


def _zeros_beside(read: Read, offset: int, backwards: bool) -> int:
    count, size = 0, _SHORTEST_RUN
    while True:
        first = max(offset - count - size, 0) if backwards else offset + count
        data = read(first, offset - count - first if backwards else size)
        zeros = len(data) - len(data.rstrip(b"\0") if backwards else data.lstrip(b"\0"))
        count += zeros
        if zeros < size:
            return count
        size = min(2 * size, _LARGEST_READ)


def _is_a_lost_tail(run: range, view: Stored | None, others: Sequence[Stored]) -> bool:
    """Where rows say nothing: the run begins on a page, or in bytes whose rows are unknown."""
    matrices = {other.offset for other in others if len(other.shape) > 1}
    if len(matrices) < 2 or run.stop < others[0].file.size:
        return False
    if view is None:
        return others[0].offset - run.start >= _SHORTEST_CROSSING
    page = run.start + -run.start % _PAGE  # The value before it may end in zero bytes.
    return page - run.start < view.element.size and page < view.offset + view.nbytes


def _crosses_from_within_a_row(
    read: Read, run: range, view: Stored, others: Sequence[Stored]
) -> bool:
    """For a run that begins within `view`, which is dense, and reaches the `others`."""
    if view.numel() < _FEWEST_SAMPLES:
        return False
    size = view.element.size
    row = max(length for length, step in zip(view.shape, view.strides, strict=True) if step == 1)
    first = math.ceil((run.start - view.offset) / size)
    if row == view.numel():  # Padding leaves zeros at the end of a vector.
        goes_on = any(len(o.shape) > 1 and o.offset + o.nbytes <= run.stop for o in others)
    else:
        goes_on = bool(others) or (run.stop == view.file.size and first + row < view.numel())
    if not goes_on or first < _FEWEST_SAMPLES:
        return False
    # Pruned and padded rows end in zeros too, but then the rows before have runs as long.
    count = min(first, max(_SAMPLE_ELEMENTS, 2 * row))
    before = np.frombuffer(read(view.offset + (first - count) * size, count * size), np.uint8)
    nonzero = np.flatnonzero(before.reshape(count, size).any(axis=1))
    usual = int(np.diff(nonzero, prepend=-1).max()) - 1
    return -first % row > 2 * usual + 1
