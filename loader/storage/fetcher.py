"""One rank's part of a schedule: its requests, its waits, and its reads from the slots."""

import hashlib
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from shardload.loader.core import trace
from shardload.loader.core.files import ByteSource, Filler
from shardload.loader.storage.fetch_buffer import SharedFetchBuffer
from shardload.loader.storage.fetch_schedule import Fetch, FetchBatch, make_schedule, merged
from shardload.loader.storage.remote_file import RemoteFile

Need = tuple[ByteSource, int, int]
"""A file, a start and a stop."""

_POLL_SECONDS = 0.02
_THIS_PROCESS = secrets.token_hex(8)


def is_remote(file: ByteSource) -> bool:
    return isinstance(file, RemoteFile)


def shared_name(file: ByteSource) -> str:
    """Ranks have the same name only for the same version of a file, as its ETag tells."""
    assert isinstance(file, RemoteFile)
    key = file.key()
    text = f"{_THIS_PROCESS} {file} {id(file)}" if key is file else repr(key)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]


class Fetcher:
    """A `with` block, in which the caller must `reach` each of its batches, in their order."""

    def __init__(
        self,
        batches: Mapping[FetchBatch, Iterable[Need]],
        host: SharedFetchBuffer,
        poll: Callable[[], object],
    ) -> None:
        self.host, self._poll = host, poll
        self._names: dict[ByteSource, str] = {}
        ours = [
            (
                batch,
                merged((self._name(f), start, stop) for f, start, stop in needs if is_remote(f)),
            )
            for batch, needs in batches.items()
        ]
        self._files = {name: f for f, name in self._names.items() if isinstance(f, RemoteFile)}
        needs_by_rank = {
            rank: {tuple(batch): list(map(tuple, ranges)) for batch, ranges in theirs}
            for rank, theirs in host.gather(ours).items()
        }
        self._schedule = make_schedule(needs_by_rank, host.budget.span_bytes, host.budget.slots)
        self._own = [fetch for fetch in self._schedule.fetches if fetch.owner == host.rank]
        self._batch: int | None = None
        self._held: list[Fetch] = []
        self._changed = threading.Condition()  # For all below.
        self._passed = dict.fromkeys(needs_by_rank, -1)
        self._arrived: set[int] = set()
        self._failure: BaseException | None = None
        self._stopped = False
        self._requests = ThreadPoolExecutor(host.budget.slots, "fetch")
        work = [self._dispatch, self._listen] if host.addresses else [self._dispatch]
        self._threads = [
            threading.Thread(target=self._guarded, args=(each,), daemon=True) for each in work
        ]

    def __enter__(self) -> Self:
        try:
            for thread in self._threads:
                thread.start()
        except RuntimeError:  # At the limit on threads. One that has started must end.
            self.__exit__(RuntimeError)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._pass_batch()
                for file in self._files.values():
                    file.require_same_samples()
        finally:
            with self._changed:
                self._stopped = True
                self._changed.notify_all()
            self.host.hang_up()
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join()
            self._requests.shutdown(cancel_futures=True)

    def summary(self) -> str:
        nbytes, ranks = sum(f.stop - f.start for f in self._own), len(self._passed)
        shared = f", shared among {ranks} ranks" if ranks > 1 else ""
        return f"{nbytes / 1e6:,.1f} MB in {len(self._own):,} requests{shared}"

    def reach(self, batch: FetchBatch) -> None:
        """Give up the last batch's bytes, which nothing may still read, and wait for this one's."""
        self._pass_batch()
        self._batch = self._schedule.numbers[batch]
        held = self._schedule.held.get((self.host.rank, self._batch), [])
        numbers = {fetch.number for fetch in held}
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._failure or numbers <= self._arrived, _POLL_SECONDS
                )
                if self._failure:
                    raise self._failure
                if numbers <= self._arrived:
                    break
            self._poll()
        self._held = held

    def fill(self, file: ByteSource, direct: Filler, offset: int, target: memoryview) -> None:
        """A `Filler`. What the slots of this batch lack, it gets from `direct`."""
        name, done = self._names.get(file), 0
        for fetch in self._held:  # They are in file order.
            start = max(fetch.start, offset + done) - offset
            stop = min(fetch.stop - offset, target.nbytes)
            if fetch.file != name or start >= stop:
                continue
            if done < start:
                direct(offset + done, target[done:start])
            place = self._place(fetch) + offset + start - fetch.start
            # numpy copies without the GIL.
            np.frombuffer(target, np.uint8)[start:stop] = np.frombuffer(
                self.host.memory, np.uint8, stop - start, place
            )
            done = stop
        if done < target.nbytes:
            direct(offset + done, target[done:])

    def _name(self, file: ByteSource) -> str:
        if file not in self._names:
            self._names[file] = shared_name(file)
        return self._names[file]

    def _place(self, fetch: Fetch) -> int:
        return fetch.slot * self.host.budget.span_bytes

    def _pass_batch(self) -> None:
        if self._batch is not None:
            self._held = []
            self.host.notify(False, self._batch, self._poll)
            self._note(False, self.host.rank, self._batch)

    def _note(self, is_fetch: bool, rank: int, number: int) -> None:
        with self._changed:
            if is_fetch:
                self._arrived.add(number)
            else:
                self._passed[rank] = number
            self._changed.notify_all()

    def _listen(self) -> None:
        for message in self.host.messages():
            self._note(*message)

    def _dispatch(self) -> None:
        for fetch in self._own:
            with self._changed:
                while not self._stopped and any(
                    self._passed[rank] < batch for rank, batch in fetch.after.items()
                ):
                    self._changed.wait()
                if self._stopped:
                    return
            self._requests.submit(self._guarded, self._fetch, fetch)

    def _fetch(self, fetch: Fetch) -> None:
        place, nbytes, began = self._place(fetch), fetch.stop - fetch.start, time.perf_counter()
        with memoryview(self.host.memory)[place : place + nbytes] as slot:
            self._files[fetch.file].fill(fetch.start, slot, lambda: self._stopped)
        trace.record(
            f"fetch {nbytes / 1e6:.1f} MB", f"slot {fetch.slot}", began, time.perf_counter()
        )
        # The others first: this rank may leave as soon as it has the message itself.
        self.host.notify(True, fetch.number, self._require_running)
        self._note(True, self.host.rank, fetch.number)

    def _require_running(self) -> None:
        if self._stopped:
            raise InterruptedError

    def _guarded(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()
