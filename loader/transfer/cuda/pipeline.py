"""Reading, copying and unpacking, each at work on another slot.

The calling thread packs the slots and queues all work for the device. Filler threads run the
engine. Every wait is here or in `Slot.fill`, and the tests fail if any one is taken out.
"""

import contextvars
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import torch

from shardload.loader import trace
from shardload.loader.devices import RING_VARIABLE
from shardload.loader.errors import CheckpointError
from shardload.loader.transfer.cuda.descriptors import ALIGNED_BYTES, ROW_BYTES
from shardload.loader.transfer.cuda.packing import Cargo, pack
from shardload.loader.transfer.cuda.runtime import Event, Runtime, Stream
from shardload.loader.transfer.cuda.slot import Slot
from shardload.loader.transfer.cuda.unpacking import Unpacker
from shardload.loader.transfer.overflow import can_overflow, refuse_overflows
from shardload.loader.transfer.pieces import Advance, Piece
from shardload.loader.values import Stored

SLOTS = 4
STAGES = 2
"""Copies of a slot on the device. They take half of its scratch; compute steps have the rest."""
FILLERS = 2
"""While one run of the engine starts its threads or waits for the last, the other is reading."""
_POLL_SECONDS = 0.02


@dataclass
class _Stage:
    memory: torch.Tensor
    unpacked: Event | None = None


@dataclass
class _Fill:
    slot: Slot
    cargo: Cargo
    tiles: Future[int]


class RingTransfer:
    """A `Transfer` for a `with` block, at whose end the device is done and the ring is gone."""

    def __init__(self, runtime: Runtime, unpacker: Unpacker, ring_bytes: int) -> None:
        self.device = runtime.device
        self.backends: dict[str, str] = {}
        self._runtime, self._unpacker = runtime, unpacker
        self._slot_bytes = ring_bytes // SLOTS
        self._slots = [Slot(runtime, self._slot_bytes) for _ in range(SLOTS)]
        self._ring = itertools.cycle(self._slots)
        self._copies, self._kernels = runtime.new_stream(), runtime.new_stream()
        self._fillers = ThreadPoolExecutor(FILLERS, "shardload-filler", runtime.adopt_thread)
        self._timed: list[tuple[str, str, Event, Event]] = []
        self._sent_bytes, self._started = 0, time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with ExitStack() as cleanup:  # Runs each, last first, even after a second Ctrl-C.
            for slot in self._slots:
                cleanup.callback(slot.release)
            cleanup.callback(self._drain)
            cleanup.callback(self._fillers.shutdown)
        if kind is None and self._sent_bytes:
            self._report()
        if kind is None and self._timed:
            self._record_trace()

    def copy(self, pieces: Sequence[Piece[Stored]], advance: Advance) -> None:
        if not pieces:
            return
        # These belong to the caller's stream, which is made to wait before they are dropped.
        most = sum(piece.source.nbytes + ALIGNED_BYTES + ROW_BYTES for piece in pieces)
        size = min(self._slot_bytes, most + -most % ALIGNED_BYTES)
        try:
            memory = torch.empty(STAGES, size, dtype=torch.uint8, device=self.device)
            flags = torch.zeros(len(pieces), dtype=torch.int32, device=self.device)
        except torch.OutOfMemoryError:
            raise CheckpointError(
                f"{self.device} has no room for {STAGES * size / 1e6:,.0f} MB of staging; "
                f"free some memory, or set {RING_VARIABLE} lower"
            ) from None
        stages = itertools.cycle([_Stage(row) for row in memory])
        caller = self._runtime.current_stream()
        # It may have work pending on the targets, or on what their memory held before.
        self._copies.wait(caller.record())
        try:
            self._run(pack(pieces, size), stages, flags, advance)
            done = self._kernels.record()
            caller.wait(done)
            if any(can_overflow(piece.source.dtype, piece.tensor.dtype) for piece in pieces):
                done.synchronize()
                flagged = itertools.compress(pieces, flags.tolist())
                refuse_overflows((p.name, p.source.dtype, p.tensor.dtype) for p in flagged)
        except BaseException:
            self._drain()
            memory.untyped_storage().resize_(0)  # The traceback would keep it.
            raise
        self._report()

    def _run(
        self,
        cargoes: Iterator[Cargo],
        stages: Iterator[_Stage],
        flags: torch.Tensor,
        advance: Advance,
    ) -> None:
        filling: deque[_Fill] = deque()
        stopped = threading.Event()

        def poll(_: int) -> None:
            if stopped.is_set():
                raise CancelledError

        def send_oldest() -> None:
            while not wait([filling[0].tiles], _POLL_SECONDS).done:
                advance(0)
            fill = filling.popleft()
            self._send(fill, next(stages), flags)
            advance(fill.cargo.stored_bytes)

        try:
            for cargo in cargoes:
                # One slot is left to the copy stream, so a filler seldom has to wait for it.
                if len(filling) == SLOTS - 1:
                    send_oldest()
                slot, context = next(self._ring), contextvars.copy_context()
                tiles = self._fillers.submit(context.run, slot.fill, cargo, poll)
                filling.append(_Fill(slot, cargo, tiles))
            while filling:
                send_oldest()
        finally:
            stopped.set()
            wait([fill.tiles for fill in filling if not fill.tiles.cancel()])

    def _send(self, fill: _Fill, stage: _Stage, flags: torch.Tensor) -> None:
        """One copy to the device, and at most one kernel."""
        cargo, tiles, staged = fill.cargo, fill.tiles.result(), stage.memory
        if cargo.is_direct:
            source, target = cargo.parts[0].views(fill.slot.memory)
        else:
            source, target = fill.slot.memory[: cargo.nbytes], staged[: cargo.nbytes]
            if stage.unpacked is not None:
                self._copies.wait(stage.unpacked)
        self._submit("copies", self._copies, cargo, lambda: target.copy_(source, non_blocking=True))
        fill.slot.sent = self._copies.record()
        # Also for a direct copy: the end of the unpack stream then stands for all the work.
        self._kernels.wait(fill.slot.sent)
        if not cargo.is_direct:
            unpack = self._unpacker.unpack
            self._submit(
                "kernels", self._kernels, cargo, lambda: unpack(cargo, tiles, staged, flags)
            )
            stage.unpacked = self._kernels.record()
        self._sent_bytes += cargo.stored_bytes

    def _submit(self, track: str, stream: Stream, cargo: Cargo, work: Callable[[], object]) -> None:
        start = stream.record(timed=True) if trace.active() else None
        # Only in inference mode may torch write to tensors that were made in it.
        stream.submit(torch.inference_mode()(work))
        if start is not None:
            name = f"{cargo.stored_bytes / 1e6:.1f} MB from {cargo.parts[0].name}"
            self._timed.append((name, track, start, stream.record(timed=True)))

    def _drain(self) -> None:
        # Both, since Ctrl-C can come between a copy and the wait for it.
        for stream in (self._copies, self._kernels):
            stream.record().synchronize()

    def _report(self) -> None:
        pageable = any(slot.is_pageable for slot in self._slots)
        ring = "pageable ring (pinning was refused)" if pageable else "pinned ring"
        rate = self._sent_bytes / (time.perf_counter() - self._started)
        link = f" over {self._runtime.link}" if self._runtime.link else ""
        self.backends = {
            "transfer": f"{ring}, with a copy stream and an unpack stream",
            "unpack": self._unpacker.name,
            "link": f"{rate / 1e9:.1f} GB/s to {self.device}{link}",
        }

    def _record_trace(self) -> None:
        """Events know only the time between them, so count back from one that passes now."""
        last = self._kernels.record(timed=True)
        last.synchronize()
        now = time.perf_counter()
        for name, track, *events in self._timed:
            start, end = (now - event.elapsed_time(last) / 1000 for event in events)
            trace.record(name, track, start, end)
