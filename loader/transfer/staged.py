"""The destination of a reload: new values wait in host memory until all ranks have theirs."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

import torch

from shardload.loader.core.copies import Copy, by_name
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.values import LazyTensor, Stored, is_transposed
from shardload.loader.core.views import Stack, files_of
from shardload.loader.plan.planner import Target
from shardload.loader.storage.job import KINDS, Advance, CopyTable, Job
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.storage.tensors import TensorMemory, stored_in
from shardload.loader.transfer.backend import Plain
from shardload.loader.transfer.destinations import Allocation, Destination
from shardload.loader.transfer.extents import copy_into
from shardload.loader.transfer.moving import mark_written, move, prepare_ring

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

_HOST = torch.device("cpu")
_COPIES_IN_A_TABLE = 64  # The engine looks at one table while Python writes the next.


class Staged(Destination):
    """Each copy is read into a tensor of its own, so a few experts cost only their own memory.

    A source that is in host memory already is checked where it lies. A sender's own tensor stays
    there only with `may_borrow`, which promises the commit before the sender goes on.
    """

    def __init__(self, targets: Sequence[Target], may_borrow: bool) -> None:
        self._written = [target.tensor for target in targets]
        self._staged: list[Copy[LazyTensor]] = []
        self._borrowed: list[Plain] = []
        self._ready: list[Copy[LazyTensor]] = []
        for copy in (copy for target in targets for copy in _in_blocks(target.copies)):
            self.bytes_held += copy.source.numel() * copy.tensor.itemsize
            if parts := _borrowable(copy, may_borrow):
                self._borrowed += parts
            else:
                self._staged.append(copy)
        self.needs = [Allocation(copy.view(), _HOST) for copy in self._staged]
        self.devices = {tensor.device for tensor in self._written}
        self.bytes_borrowed = sum(copy.source.nbytes for copy in self._borrowed)
        self._threads = 1
        self._rings: dict[torch.device, Ring | None] = {}
        self._pinned = ExitStack()
        weakref.finalize(self, self._pinned.close)  # Registered memory must not be unmapped.

    def reserve(self, memory: Iterator[torch.Tensor]) -> list[Copy[LazyTensor]]:
        for device in self.devices:
            ring = self._pinned.enter_context(prepare_ring(device, self.bytes_held))
            self._rings[device] = ring
        reads = [Copy.whole(copy.name, copy.source, next(memory)) for copy in self._staged]
        self._ready = [
            Copy(copy.name, stored_in(read.tensor, is_own=True), copy.tensor, copy.start)
            for copy, read in zip(self._staged, reads, strict=True)
        ]
        return reads

    def check(self, reading: ReadContext, advance: Advance) -> None:
        """Raises for all that the commit would meet."""
        self._threads, copies = reading.threads, self._borrowed
        for ring in filter(None, self._rings.values()):
            ring.reserve()
        if not copies:
            return
        with Job(reading, advance) as job:
            table, count = CopyTable(job), 0
            for copy in (copy for copy in copies if copy.source.element in KINDS):
                table.add_look(copy.name, copy.source)
                if (count := count + len(_members(copy.source))) >= _COPIES_IN_A_TABLE:
                    table.submit()
                    table, count = CopyTable(job), 0
            table.submit()
            job.wait()
        if found := reading.stats.out_of_range:
            held = {n: element_of(copy.tensor.dtype) for copy in copies for n in copy.names}
            found[:] = [extreme._replace(held=held[extreme.name]) for extreme in found]
        reading.check_values()
        self._ready += [Copy(c.name, _lasting(c.source), c.tensor, c.start) for c in copies]

    def commit(self) -> None:
        mark_written(self._written)
        with self._pinned, torch.inference_mode():
            for device, ring in self._rings.items():
                copies = [copy for copy in self._ready if copy.tensor.device == device]
                move(copies, reading=ReadContext(self._threads), ring=ring)

    def discard(self) -> None:
        self._pinned.close()


def _in_blocks(copies: Iterable[Copy[LazyTensor]]) -> Iterator[Copy[LazyTensor]]:
    """Into contiguous tensors wherever that can be, so that the commit needs no scratch memory."""
    for whole in copies:
        if whole.tensor.is_contiguous():
            yield whole
        else:
            yield from (copy_into(c.name, c.source, c.view()) or c for c in by_name([whole]))


def _borrowable(copy: Copy[LazyTensor], may_borrow: bool) -> list[Plain]:
    """Its parts, if all are plain copies from memory that stays as it is."""
    parts = list(copy.by_kind())
    for part in parts:
        first = part.source.block(0) if isinstance(part.source, Stack) else part.source
        if not (isinstance(first, Stored) and copy.tensor.is_contiguous()) or is_transposed(first):
            return []
        files = files_of([part.source])
        if not all(isinstance(f, TensorMemory) and (f.is_own or may_borrow) for f in files):
            return []
    return cast(list[Plain], parts)


def _members(source: Stored | Stack) -> Sequence[LazyTensor]:
    return source.members if isinstance(source, Stack) else [source]


def _lasting(value: LazyTensor) -> LazyTensor:
    if isinstance(value, Stack):
        return Stack([*map(_lasting, value.members)], value.names, value.start, value.shape[1:])
    assert isinstance(value, Stored) and isinstance(value.file, TensorMemory)
    return Stored(value.file.lasting(), value.offset, value.shape, value.strides, value.element)
