"""One move: its copies sorted by device, and each device's in one job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, cast

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.errors import UsageError
from shardload.loader.core.host import naming_limits
from shardload.loader.core.values import LazyTensor, Stored, is_transposed
from shardload.loader.core.views import Stack, files_of
from shardload.loader.storage.fetch_budget import FetchBudget
from shardload.loader.storage.job import Advance
from shardload.loader.storage.ranges import Peers, fetching, remote_needs
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.storage.remote_file import Need, is_remote
from shardload.loader.transfer.backend import Plain, Transfer
from shardload.loader.transfer.compute import run_in_blocks
from shardload.loader.transfer.cpu import CpuTransfer

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

_LOCAL = ("", 0)  # The first: it runs while the first requests are on their way.
_NO_OVERLAP, _TOO_MUCH_OVERLAP = 1.1, 1.5

_Part = tuple[Copy[LazyTensor], list[Need]]


@dataclass
class Work:
    copies: list[Copy[LazyTensor]] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)


def in_fetch_batches(parts: Iterable[_Part], budget: FetchBudget) -> list[Work]:
    """A batch is a stretch of a file, so all ranks need it at the same time."""
    batches: dict[tuple[str, int], Work] = defaultdict(Work)
    for whole in parts:
        for copy, needs in _cut(whole, budget.span_bytes):
            batch = _LOCAL
            if needs:
                file, start, _ = max(needs, key=lambda need: need[2] - need[1])
                batch = str(file), start // budget.batch_bytes
            batches[batch].copies.append(copy)
            batches[batch].needs += needs
    return [batches[batch] for batch in sorted(batches)]


def _cut(part: _Part, limit: int) -> Iterator[_Part]:
    """Along a dimension that divides the bytes in the file, which a transposed one does not."""
    (copy, _), nbytes = part, _nbytes([part])
    best = [part]
    for dim, size in enumerate(copy.source.shape if nbytes > limit else ()):
        if size == 1:
            continue
        halves = _halves(copy, dim)
        if _nbytes(halves) <= (_nbytes(best) if best[1:] else nbytes * _TOO_MUCH_OVERLAP):
            best = halves
        if _nbytes(halves) <= nbytes * _NO_OVERLAP:
            break
    if len(best) == 1:
        yield part
    else:
        for half in best:
            yield from _cut(half, limit)


def _halves(copy: Copy[LazyTensor], dim: int) -> list[_Part]:
    """Cut at a power of two, which splits no block of quantized values."""
    size = copy.source.shape[dim]
    middle = 1 << ((size - 1).bit_length() - 1)
    halves = copy.narrow(dim, 0, middle), copy.narrow(dim, middle, size - middle)
    return [(half, remote_needs(half.source)) for half in halves]


def _nbytes(parts: Iterable[_Part]) -> int:
    return sum(stop - start for _, needs in parts for _, start, stop in needs)


_Copies = list[Copy[LazyTensor]]
RING_DEVICE = "cuda"


def prepare_ring(
    device: torch.device, nbytes: int | None = None
) -> AbstractContextManager[Ring | None]:
    """Get a GPU ready, in the background, for a move of about `nbytes`. A CPU needs no ring."""
    if device.type == RING_DEVICE:
        from shardload.loader.transfer.cuda.ring import ring_for

        return ring_for(device, nbytes)
    if device.type != "cpu":
        raise UsageError(f"weights cannot be loaded to {device}; use cpu or cuda")
    return nullcontext()


@contextmanager
def open_transfer(
    device: torch.device,
    reading: ReadContext,
    advance: Advance,
    ring: Ring | None = None,
    nbytes: int | None = None,
) -> Iterator[Transfer]:
    """Through `ring` if that leads to `device`, and else through one for `nbytes`."""
    is_prepared = ring is not None and ring.runtime.device == device
    with nullcontext(ring) if is_prepared else prepare_ring(device, nbytes) as ring:
        if ring is None:
            with CpuTransfer(reading, advance) as direct:
                yield direct
        else:
            from shardload.loader.transfer.cuda.ring_transfer import RingTransfer

            with RingTransfer(ring, reading, advance) as through_ring:
                yield through_ring


@naming_limits()
def move(
    copies: Iterable[Copy[LazyTensor]],
    advance: Advance = lambda _: None,
    reading: ReadContext | None = None,
    ring: Ring | None = None,
    peers: Peers | None = None,
) -> dict[str, str]:
    """Run the copies, whose shapes and dtypes have been checked. Returns the back ends used.

    A cast that overflows raises, unless the caller gives a `reading`, and so checks that itself.
    All `peers` must make this call, and those on one host then share what they fetch.
    """
    caller_checks, reading, backends = reading is not None, reading or ReadContext(), {}
    by_device = sort_out(copies, keeps_stacks=True)

    def transfer_to(device: torch.device) -> AbstractContextManager[Transfer]:
        needs_ring = ring is None and device.type != "cpu"
        nbytes = sum(p.source.nbytes for p in chain(*by_device[device])) if needs_ring else None
        return open_transfer(device, reading, advance, ring, nbytes)

    every = [copy for plain, computed in by_device.values() for copy in (*plain, *computed)]
    if peers or (not reading.fetcher and any(map(has_remote_source, every))):
        backends = move_fetched(every, transfer_to, reading, lambda: advance(0), peers)
    else:
        for device, work in by_device.items():
            with transfer_to(device) as transfer:
                _start(*work, transfer)
            backends.update(transfer.backends)
    if not caller_checks:
        reading.check_values()
    return backends


def move_and_wait(
    copies: _Copies,
    transfer_to: Callable[[torch.device], AbstractContextManager[Transfer]],
    reading: ReadContext,
    poll: Callable[[], None],
) -> None:
    """`move`, for a caller that keeps its transfers open from one call to the next."""
    if any(map(has_remote_source, copies)):
        move_fetched(copies, transfer_to, reading, poll)
        return
    for device, work in sort_out(copies).items():
        with transfer_to(device) as transfer:
            _run(*work, transfer)


def _run(plain: _Copies, computed: _Copies, transfer: Transfer) -> None:
    transfer.wait(_start(plain, computed, transfer))
    transfer.job.wait()  # For the formulas that the engine runs.


def _start(plain: _Copies, computed: _Copies, transfer: Transfer) -> int:
    with torch.no_grad():
        ticket = transfer.start(cast(list[Plain], plain))
        if any(isinstance(copy.source, Stack) for copy in computed):
            if isinstance(transfer, CpuTransfer):
                from shardload.loader.transfer.stacks import start_stacks

                computed = start_stacks(computed, transfer)
            computed = [part for copy in computed for part in copy.unjoined()]
        run_in_blocks(computed, transfer)
    return ticket


def has_remote_source(copy: Copy[LazyTensor]) -> bool:
    if isinstance(copy.source, Stored):
        return is_remote(copy.source.file)
    return any(map(is_remote, files_of([copy.source])))


def move_fetched(
    copies: _Copies,
    transfer_to: Callable[[torch.device], AbstractContextManager[Transfer]],
    reading: ReadContext,
    poll: Callable[[], None],
    peers: Peers | None = None,
) -> dict[str, str]:
    """Still one job for each device. It takes a batch at a time, while later ones are fetched."""
    parts = [(copy, remote_needs(copy.source)) for whole in copies for copy in whole.unjoined()]
    needs = [need for _, own in parts for need in own]
    with fetching(reading, needs, poll, peers) as fetched, ExitStack() as stack:
        fetcher = fetched.fetcher
        batches = [Work(copies)] if fetcher.was_cached else in_fetch_batches(parts, fetcher.budget)
        devices = dict.fromkeys(copy.tensor.device for copy in copies)
        transfers = {device: stack.enter_context(transfer_to(device)) for device in devices}
        # A job may outlast the fetcher, whose memory it reads.
        try:
            for number in fetched.arrivals([work.needs for work in batches]):
                for device, work in sort_out(batches[number].copies).items():
                    _run(*work, transfers[device])
        except BaseException:
            for transfer in transfers.values():
                transfer.job.stop()
            raise
        for transfer in transfers.values():
            transfer.job.close_files()
        summary = fetcher.summary()
    used = {name: text for each in transfers.values() for name, text in each.backends.items()}
    return used | {"fetched": summary}


@contextmanager
def moving_on_the_cpu(copies: _Copies, reading: ReadContext) -> Iterator[None]:
    """The engine goes on during the block. The caller fetches ahead, and checks the values."""
    with naming_limits(), CpuTransfer(reading, lambda _: None) as transfer:
        _start(*sort_out(copies)[transfer.device], transfer)
        yield


def mark_written(tensors: Iterable[torch.Tensor]) -> None:
    """The engine writes behind torch's back; autograd must still learn of the change."""
    torch.autograd.graph.increment_version([t for t in tensors if not t.is_inference()])


def read_tensor(
    value: LazyTensor, name: str = "a tensor", reading: ReadContext | None = None
) -> torch.Tensor:
    tensor = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    move([Copy.whole(name, value, tensor)], reading=reading)
    return tensor


def sort_out(
    copies: Iterable[Copy[LazyTensor]], keeps_stacks: bool = False
) -> dict[torch.device, tuple[_Copies, _Copies]]:
    """For each device, the plain copies and the computed ones. Plain stacks always stay whole."""
    by_device: dict[torch.device, tuple[_Copies, _Copies]]
    by_device, tensor = defaultdict(lambda: ([], [])), None
    for whole in copies:
        if whole.tensor is not tensor:  # The copies into a tensor follow each other.
            tensor = whole.tensor
            (plain, computed), is_contiguous = by_device[tensor.device], tensor.is_contiguous()
        for copy in whole.by_kind():
            is_stack = isinstance(source := copy.source, Stack)
            source = source.block(0) if isinstance(source, Stack) else source
            if is_contiguous and isinstance(source, Stored) and not is_transposed(source):
                plain.append(copy)
            else:
                computed.extend(copy.unjoined() if is_stack and not keeps_stacks else [copy])
    return by_device
