"""Copies that arrive one by one, moved in batches while the loaders go on."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, cast

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.backend import Transfer
from shardload.loader.transfer.compute import run_in_blocks
from shardload.loader.transfer.moving import (
    has_remote_source,
    move_fetched,
    open_transfer,
    sort_out,
)

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

BATCH_BYTES = 32 << 20
# A ring sends only while it is waited for. On a CPU the limit merely bounds the queue.
_BATCHES_AHEAD = {"cuda": 2, "cpu": 256}


class CopyQueue:
    """One job for each device, which lasts until `resources` is closed."""

    def __init__(
        self,
        resources: ExitStack,
        reading: ReadContext,
        poll: Callable[[], None],
        ring: "Ring | None" = None,
    ) -> None:
        self._resources, self._reading, self._poll, self._ring = resources, reading, poll, ring
        self._transfers: dict[torch.device, Transfer] = {}
        self._tickets: dict[torch.device, deque[int]] = defaultdict(deque)
        self._batch: list[Copy[LazyTensor]] = []
        self._bytes = 0
        self._remote: list[Copy[LazyTensor]] = []
        """They wait until they are needed: requests are planned best when all are known."""
        self._failure: BaseException | None = None

    @property
    def backends(self) -> dict[str, str]:
        return {job: how for t in self._transfers.values() for job, how in t.backends.items()}

    def add(self, copy: Copy[LazyTensor], nbytes: int) -> None:
        """It must overlap no copy that was added since the last `wait`."""
        if has_remote_source(copy):
            self._remote.append(copy)
            return
        self._batch.append(copy)
        self._bytes += nbytes
        if self._bytes >= BATCH_BYTES:
            with self._failing_for_good():
                self._start()

    def wait(self) -> None:
        """Until every copy is done, since a loader may go on to use it on any stream."""
        with self._failing_for_good():
            self._finish()

    @contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        """A failure loses other loaders' copies, so one that catches it must not hide it."""
        if self._failure is not None:
            raise self._failure
        try:
            yield
        except BaseException as error:
            self._failure = error
            raise

    def _finish(self) -> None:
        self._start()
        with torch._C._DisableTorchDispatch():  # A ring queues its last copies only now.
            if remote := self._remote:
                self._remote = []
                move_fetched(
                    remote, lambda d: nullcontext(self._transfer_to(d)), self._reading, self._poll
                )
            for transfer in self._transfers.values():
                transfer.finish()
        self._tickets.clear()

    def _start(self) -> None:
        batch, self._batch, self._bytes = self._batch, [], 0
        with torch.no_grad(), torch._C._DisableTorchDispatch():  # Hidden from an engine's modes.
            for device, (plain, computed) in sort_out(batch).items():
                transfer, tickets = self._transfer_to(device), self._tickets[device]
                tickets.append(transfer.start(cast(list[Copy[Stored]], plain)))
                run_in_blocks(computed, transfer)
                if len(tickets) > _BATCHES_AHEAD[device.type]:
                    transfer.wait(tickets.popleft())
        self._poll()

    def _transfer_to(self, device: torch.device) -> Transfer:
        if device not in self._transfers:
            opening = open_transfer(device, self._reading, lambda _: self._poll(), self._ring)
            self._transfers[device] = self._resources.enter_context(opening)
        return self._transfers[device]
