"""The value checks for mapped bytes that torch, and not the engine, has read."""

from collections.abc import Iterable

import torch

from shardload.loader.core.values import Stored
from shardload.loader.engine.job import Job
from shardload.loader.engine.table import CopyTable
from shardload.loader.foreign.extents import Extent
from shardload.loader.foreign.feed import FedTensor

_BATCH_BYTES = 32 << 20


class ValueScanner:
    """Has the engine's threads read those bytes again, while the loaders go on."""

    def __init__(self, job: Job) -> None:
        self._job, self._table, self._bytes = job, CopyTable(job), 0

    def add(self, fed: FedTensor, part: Extent, dtype: torch.dtype) -> None:
        """A tensor that is not mapped was scanned when it was read."""
        whole = fed.value
        if not fed.mapped or not isinstance(whole, Stored) or not part.nbytes:
            return
        if dtype is whole.dtype:
            offset = whole.offset + part.start
            view = Stored(whole.file, offset, part.shape, part.strides, whole.element)
            whole = view.in_file_order()
        self._scan(fed.name, whole)

    def finish(self, history: Iterable[FedTensor]) -> None:
        """What a loader has computed on counts whole, also where torch did not see it."""
        for fed in history:
            unseen = fed.written_meanwhile and not fed.copies
            if fed.mapped and (fed.computed_on or unseen) and isinstance(fed.value, Stored):
                self._scan(fed.name, fed.value)
        self._job.wait(self._table.submit())

    def _scan(self, name: str, view: Stored) -> None:
        self._table.add_look(name, view)
        self._bytes += view.nbytes
        if self._bytes >= _BATCH_BYTES:
            self._table.submit()
            self._table, self._bytes = CopyTable(self._job), 0
