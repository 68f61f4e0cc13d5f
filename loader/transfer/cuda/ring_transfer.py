"""Reading, copying and unpacking, each at work on other slots of the ring.

The engine's threads fill slots, and the calling thread queues all work for the device. Every wait
is in this file, and the tests fail if any one is taken out.
"""

import ctypes
import functools
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import torch

from shardload import _engine
from shardload.loader.core import trace
from shardload.loader.core.copies import Copy
from shardload.loader.core.formulas import Formula
from shardload.loader.core.values import BLOCK_ELEMENTS, LazyTensor
from shardload.loader.storage.job import ELEMENTS, Advance, Job
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.backend import BlockSizes, Plain, tables_of
from shardload.loader.transfer.cuda import dequantizing
from shardload.loader.transfer.cuda.launcher import CAST, COPY, Kernel
from shardload.loader.transfer.cuda.ring import SLOTS, Ring
from shardload.loader.transfer.cuda.runtime import CudaStream


def unpack_with_torch(
    packed: _engine.PackedSlot, staged: torch.Tensor, bytes_of: Callable[[int], torch.Tensor]
) -> None:
    """`bytes_of` gives a buffer as flat bytes."""
    for scatter in packed.scatters.tolist():
        _, first, width, buffer, offset, stride, rows, run, stored, held, *_ = scatter
        flat = bytes_of(buffer)
        written = width if stored == held else run * ELEMENTS[held].size
        source = staged.as_strided((rows, width), (width, 1), staged.storage_offset() + first)
        steps = (stride if rows > 1 else written, 1)
        target = flat.as_strided((rows, written), steps, flat.storage_offset() + offset)
        if stored != held:
            source, target = source.view(ELEMENTS[stored].dtype), target.view(ELEMENTS[held].dtype)
        target.copy_(source)


FILLING = SLOTS - 3
"""Slots that the engine has. The others are queued on the link, which so never runs dry."""
DIRECT_SHARE = 8
"""A plain part of at least this share of a slot goes straight to its place, past the staging."""
MANY_PARTS = 48
"""With fewer staged parts in a slot, torch should queue them sooner than the link takes it."""
_BATCHES_AHEAD = 3
_FREE_BYTES_FOR_AN_ELEMENT = 128  # Of a block: its inputs, those ahead of it, and its temporaries.


@dataclass
class _Buffer:
    """A slot or a stage."""

    memory: torch.Tensor
    emptied: torch.cuda.Event | None = None


@dataclass
class _Shipment:
    """The contents of one slot, and the tensors that it is for."""

    ticket: int
    packed: _engine.PackedSlot
    bytes_of: Callable[[int], torch.Tensor]
    after: torch.cuda.Event | None
    """The caller may have work pending on the tensors, or on what their memory held before."""


class RingTransfer:
    """A `Transfer` for a `with` block, at whose end the device is done, also after an error."""

    def __init__(self, ring: Ring, reading: ReadContext, advance: Advance) -> None:
        self._ring, self._runtime, self._launcher = ring, ring.runtime, ring.launcher
        self.device, self._started = ring.runtime.device, time.perf_counter()
        self._copies, self._kernels = ring.streams()
        self._slots: Iterator[_Buffer] = itertools.cycle(map(_Buffer, ring.slots()))
        self._staging = ring.take_staging()
        self._stages = itertools.cycle([_Buffer(row) for row in self._staging])
        cpus = self._runtime.near_cpus(reading.threads)
        self.job = Job(reading, advance, cpus=cpus, fills_ring=True)
        self._tickets = 0
        self._callers: set[CudaStream] = set()
        """The streams that may have arithmetic queued."""
        self._waiting: deque[Iterator[_Shipment]] = deque()
        self._filling: deque[tuple[_Shipment, _Buffer, int]] = deque()
        self._unpacked_by: Counter[str] = Counter()
        self._has_started_triton = False
        self._timed: list[tuple[str, str, torch.cuda.Event, torch.cuda.Event]] = []
        self._sent_bytes, self._seconds = 0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with ExitStack() as cleanup:  # Runs each, last first, even after a second Ctrl-C.
            cleanup.callback(self._release)
            cleanup.callback(self._drain)
            cleanup.enter_context(self.job)
            if kind is None:
                self._send_up_to(self._tickets)
        self._seconds = time.perf_counter() - self._started
        if kind is None and self._timed:
            self._record_trace()

    @property
    def backends(self) -> dict[str, str]:
        ring = "pinned ring" if self._ring.is_pinned else "pageable ring (pinning was refused)"
        rate = self._sent_bytes / (self._seconds or time.perf_counter() - self._started)
        link = f" over {self._runtime.link}" if self._runtime.link else ""
        if self._launcher.failure:
            unpack = f"torch, because Triton cannot launch: {self._launcher.failure}"
        elif self._has_started_triton:
            share = self._unpacked_by["torch"] / self._unpacked_by.total()
            unpack = f"Triton; torch for {share:.0%}, while it started"
        elif self._unpacked_by["Triton"]:
            unpack = "Triton"
        else:
            unpack = "torch, because nothing needed Triton"
        return {
            "transfer": f"{ring}, with a copy stream and an unpack stream",
            "unpack": unpack,
            "link": f"{rate / 1e9:.1f} GB/s to {self.device}{link}",
        }

    def start(self, copies: Sequence[Plain]) -> int:
        self._tickets += 1
        self._callers.add(caller := self._runtime.current_stream())
        self._waiting.append(self._pack(copies, self._tickets, caller.record()))
        self._fill_slots()
        return self._tickets

    def wait(self, ticket: int) -> None:
        self._send_up_to(ticket)
        self._runtime.current_stream().wait(self._kernels.record())

    def finish(self) -> None:
        self._send_up_to(self._tickets)
        self._drain()

    def block_sizes(self) -> BlockSizes:
        room = self._runtime.free_bytes() // _FREE_BYTES_FOR_AN_ELEMENT
        elements = max(BLOCK_ELEMENTS, min(self._ring.slot_bytes // 2, room))
        return BlockSizes(elements, 2 * elements, _BATCHES_AHEAD)

    def operands(self, formula: Formula) -> list[LazyTensor | None] | None:
        if not dequantizing.has_kernel(formula):
            return None
        kernel = dequantizing.expanding_kernel(formula.encoded)
        is_ready = self._uses_triton(kernel, formula.codes.nbytes, is_needed=True)
        return list(formula.sources) if is_ready else None

    def apply(
        self, formula: Formula, operands: Sequence[torch.Tensor | None], block: Copy[LazyTensor]
    ) -> torch.Tensor:
        magnitudes = torch.zeros(2, dtype=torch.float32, device=self.device)
        kernels = dequantizing.TritonKernels(formula.encoded, operands)
        launch = kernels.expansion(self._launcher, block.view(), magnitudes)
        self._runtime.current_stream().submit(launch)
        return magnitudes

    def _pack(
        self, copies: Sequence[Plain], ticket: int, after: torch.cuda.Event | None
    ) -> Iterator[_Shipment]:
        size = self._ring.slot_bytes
        layout = size, size // DIRECT_SHARE, self.job.reading.may_read_directly
        for table, tensors in tables_of(copies, self.job):
            bytes_of = functools.cache(functools.partial(_flat_bytes, tensors))
            for packed in _engine.pack(table.rows(), table.buffers, *layout):
                yield _Shipment(ticket, packed, bytes_of, after)
                after = None

    def _fill_slots(self) -> None:
        while self._waiting and len(self._filling) < FILLING:
            if (shipment := next(self._waiting[0], None)) is None:
                self._waiting.popleft()
                continue
            slot = next(self._slots)
            if slot.emptied is not None:
                slot.emptied.synchronize()
            buffer = (slot.memory.data_ptr(), self._ring.slot_bytes)
            self._filling.append((shipment, slot, self.job.submit(shipment.packed.fills, [buffer])))

    def _send_up_to(self, ticket: int) -> None:
        while self._filling and self._filling[0][0].ticket <= ticket:
            shipment, slot, filled = self._filling.popleft()
            self.job.wait(filled)
            self._send(shipment, slot)
            self._fill_slots()

    def _send(self, shipment: _Shipment, slot: _Buffer) -> None:
        """A copy for each large part and one for all others, and at most one kernel."""
        sends, stage, unpack = shipment.packed.sends, None, None
        nbytes = sum(send[-1] for send in sends)
        if shipment.after is not None:
            self._copies.wait(shipment.after)
        if any(buffer == _engine.NONE for _, buffer, _, _ in sends):
            stage = next(self._stages)
            unpack = self._unpacker(shipment, slot.memory, stage.memory, sends)
            if stage.emptied is not None:
                self._copies.wait(stage.emptied)

        def copy() -> None:
            for first, buffer, offset, size in sends:
                is_staged = buffer == _engine.NONE
                target = stage.memory if stage and is_staged else shipment.bytes_of(buffer)
                source = slot.memory[first : first + size]
                target[offset : offset + size].copy_(source, non_blocking=True)

        self._submit("copies", self._copies, nbytes, copy)
        slot.emptied = self._copies.record()
        # Also without a kernel: the end of the unpack stream then stands for all the work.
        self._kernels.wait(slot.emptied)
        if stage and unpack:
            self._submit("kernels", self._kernels, nbytes, unpack)
            stage.emptied = self._kernels.record()
        self._sent_bytes += nbytes

    def _unpacker(
        self,
        shipment: _Shipment,
        slot: torch.Tensor,
        staged: torch.Tensor,
        sends: list[tuple[int, int, int, int]],
    ) -> Callable[[], None]:
        """Triton needs descriptors. They go behind the slot's data, and join `sends`."""
        packed = shipment.packed
        kernel = CAST if packed.has_casts else COPY
        staged_bytes = sum(size for _, buffer, _, size in sends if buffer == _engine.NONE)
        if not self._uses_triton(kernel, staged_bytes, len(packed.scatters) >= MANY_PARTS):
            return lambda: unpack_with_torch(packed, staged, shipment.bytes_of)
        descriptors, address = packed.descriptors, staged.data_ptr()
        ctypes.memmove(slot.data_ptr() + packed.end, descriptors, len(descriptors))
        sends.append((packed.end, _engine.NONE, packed.end, len(descriptors)))
        arguments = address, address + packed.end, len(descriptors) // _engine.DESCRIPTOR_BYTES
        return lambda: self._launcher.launch(kernel, packed.tiles, *arguments)

    def _uses_triton(self, kernel: Kernel, nbytes: int, is_needed: bool) -> bool:
        """It starts only if needed: it competes for the GIL, and holds up the process's exit."""
        is_ready = self._launcher.is_ready(kernel)
        if is_needed and not is_ready:
            self._launcher.start(kernel)
            self._has_started_triton = True
        self._unpacked_by["Triton" if is_ready else "torch"] += nbytes
        return is_ready

    def _submit(
        self, track: str, stream: CudaStream, nbytes: int, work: Callable[[], object]
    ) -> None:
        start = stream.record(timed=True) if trace.active() else None
        stream.submit(work)
        if start is not None:
            self._timed.append((f"{nbytes / 1e6:.1f} MB", track, start, stream.record(timed=True)))

    def _drain(self) -> None:
        # The copies too, since Ctrl-C can come between a copy and the wait for it.
        for stream in (self._copies, self._kernels, *self._callers):
            stream.record().synchronize()
        self._callers.clear()

    def _release(self) -> None:
        """Now: a traceback, or whoever reads `backends`, would keep the memory."""
        self._staging.untyped_storage().resize_(0)
        self._slots = iter(())
        self._waiting.clear()
        self._filling.clear()

    def _record_trace(self) -> None:
        """Events know only the time between them, so count back from one that passes now."""
        last = self._kernels.record(timed=True)
        last.synchronize()
        now = time.perf_counter()
        for name, track, *events in self._timed:
            start, end = (now - event.elapsed_time(last) / 1000 for event in events)
            trace.record(name, track, start, end)


def _flat_bytes(tensors: Sequence[torch.Tensor], buffer: int) -> torch.Tensor:
    tensor = tensors[buffer]
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
