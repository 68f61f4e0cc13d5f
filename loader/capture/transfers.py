"""Copies that arrive one by one, and are each waited for."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

import torch

from shardload import _engine
from shardload.loader.capture.mapped import Window
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.storage.job import Buffer, CopyTable, Geometry
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.backend import Transfer
from shardload.loader.transfer.cpu import CpuTransfer
from shardload.loader.transfer.extents import copy_into
from shardload.loader.transfer.moving import move_and_wait, open_transfer

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

_CPU = torch.device("cpu")
_SMALL_BYTES, _LONGEST_RUN = 4 << 20, 32 << 20
_LARGEST_GAP = 64 << 10  # Headers and small objects lie between neighbours.


class Transfers:
    """One job for each device, which lasts until `resources` is closed.

    When a method returns, its copies are done. On a GPU they are queued, and the caller's stream
    waits for them, so the host fills the ring's next slot while the last one is sent.
    """

    def __init__(
        self,
        resources: ExitStack,
        reading: ReadContext,
        poll: Callable[[], None],
        ring: "Ring | None",
    ) -> None:
        self._resources, self._reading, self._poll, self._ring = resources, reading, poll, ring
        self._by_device: dict[torch.device, Transfer] = {}
        self._failure: BaseException | None = None
        self.may_map = reading.forced in (None, _engine.ReadPath.MAP)
        resources.callback(self._name_the_files)
        self._job = self._to(_CPU).job
        self.takes_rows = isinstance(self._to(_CPU), CpuTransfer)
        """Whether the engine writes straight to the CPU's tensors, as `copy_row` needs."""

    @property
    def backends(self) -> dict[str, str]:
        return {job: how for t in self._by_device.values() for job, how in t.backends.items()}

    def prefault(self, tensors: Iterable[torch.Tensor]) -> None:
        """First touch is most of a warm load. Small tensors get huge pages only together."""
        places = sorted((t.data_ptr(), t.nbytes, turn) for turn, t in enumerate(tensors))
        runs: list[tuple[int, int, int]] = []
        for start, size, turn in places:
            if size >= _SMALL_BYTES:  # The threads that fill it fault it in.
                _engine.prefer_huge_pages(start, size)
                continue
            earliest, first, length = runs[-1] if runs else (0, 0, _LONGEST_RUN)
            if length < _LONGEST_RUN and 0 <= start - first - length < _LARGEST_GAP:
                runs[-1] = min(earliest, turn), first, start + size - first
            else:
                runs.append((turn, start, size))
        ranges: list[Buffer] = [run[1:] for run in sorted(runs)]
        for memory in ranges:
            _engine.prefer_huge_pages(*memory)
        self._job.prefault(ranges)

    def copy_row(
        self,
        name: str,
        whole: Stored,
        held: ElementType,
        window: Window,
        offset: int,
        address: int,
        row: Geometry,
    ) -> None:
        """From a part of `whole`, to the CPU. It takes a few microseconds beside the bytes."""
        self.require_sound()
        try:
            self._job.copy(window, offset, address, self._job.tag(name, whole, held), row)
        except BaseException as error:
            self._failure = error
            raise

    def fill(self, name: str, value: LazyTensor, target: torch.Tensor) -> bool:
        """`target.copy_(value)`, unless the engine cannot write there."""
        with torch._C._DisableTorchDispatch():
            copy = copy_into(name, value, target) if target.is_cpu or target.is_cuda else None
        if copy:
            self.run([copy])
        return copy is not None

    def run(self, copies: list[Copy[LazyTensor]]) -> None:
        self._attempt(
            lambda: move_and_wait(
                copies, lambda device: nullcontext(self._to(device)), self._reading, self._poll
            )
        )

    def inspect(self, name: str, value: Stored) -> None:
        (table := CopyTable(self._job)).add_look(name, value)
        self._attempt(lambda: self._job.wait(table.submit()))

    def require_sound(self) -> None:
        """A failure ends its job, so a loader that catches it must not hide it."""
        if self._failure is not None:
            raise self._failure

    def _attempt(self, work: Callable[[], object]) -> None:
        self.require_sound()
        try:
            with torch.no_grad(), torch._C._DisableTorchDispatch():  # Hidden from engines' modes.
                work()
        except BaseException as error:
            self._failure = error
            raise

    def _to(self, device: torch.device) -> Transfer:
        if device not in self._by_device:
            opening = open_transfer(device, self._reading, lambda _: self._poll(), self._ring)
            self._by_device[device] = self._resources.enter_context(opening)
        return self._by_device[device]

    def _name_the_files(self) -> None:
        """The check for runs of zeros goes by files."""
        zeros = self._reading.stats.zeros
        for window in [source for source in zeros if isinstance(source, Window)]:
            zeros.setdefault(window.file, set()).update(zeros.pop(window))
