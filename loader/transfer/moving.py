"""One move: its pieces sorted by device, and each device's in one job."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import TYPE_CHECKING, cast

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.errors import UsageError
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.engine.ahead import fetching
from shardload.loader.engine.job import Advance
from shardload.loader.engine.reading import Reading
from shardload.loader.engine.remote.fetcher import is_remote
from shardload.loader.engine.remote.host import Peers, meet
from shardload.loader.transfer.compute import is_transposed, run_in_blocks
from shardload.loader.transfer.cpu import CpuTransfer
from shardload.loader.transfer.pieces import Transfer
from shardload.loader.transfer.waves import in_waves

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

_Pieces = list[Copy[LazyTensor]]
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
    reading: Reading,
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


def move(
    pieces: Iterable[Copy[LazyTensor]],
    advance: Advance = lambda _: None,
    reading: Reading | None = None,
    ring: Ring | None = None,
    peers: Peers | None = None,
) -> dict[str, str]:
    """Fill the pieces, whose shapes and dtypes have been checked. Returns the back ends used.

    A cast that overflows raises, unless the caller gives a `reading`, and so judges that itself.
    All `peers` must make this call, and those on one host then share what they fetch.
    """
    is_judged, reading, backends = reading is not None, reading or Reading(), {}
    by_device = sort_out(pieces)

    def transfer_to(device: torch.device) -> AbstractContextManager[Transfer]:
        needs_ring = ring is None and device.type != "cpu"
        nbytes = sum(p.source.nbytes for p in chain(*by_device[device])) if needs_ring else None
        return open_transfer(device, reading, advance, ring, nbytes)

    every = [piece for copies, computed in by_device.values() for piece in (*copies, *computed)]
    if peers or (not reading.fetcher and any(map(has_remote_source, every))):
        backends = move_in_waves(every, transfer_to, reading, lambda: advance(0), peers)
    else:
        for device, work in by_device.items():
            with transfer_to(device) as transfer:
                _start(*work, transfer)
            backends.update(transfer.backends)
    if not is_judged:
        reading.judge()
    return backends


def _start(copies: _Pieces, computed: _Pieces, transfer: Transfer) -> int:
    with torch.no_grad():
        ticket = transfer.start(cast(list[Copy[Stored]], copies))
        run_in_blocks(computed, transfer)
    return ticket


def has_remote_source(piece: Copy[LazyTensor]) -> bool:
    if isinstance(piece.source, Stored):
        return is_remote(piece.source.file)
    return any(is_remote(part.file) for part in piece.source.stored_parts())


def move_in_waves(
    pieces: _Pieces,
    transfer_to: Callable[[torch.device], AbstractContextManager[Transfer]],
    reading: Reading,
    poll: Callable[[], None],
    peers: Peers | None = None,
) -> dict[str, str]:
    """Still one job for each device. It takes a wave at a time, while later ones are fetched."""
    with ExitStack() as stack:
        host = stack.enter_context(meet(peers, reading.neighbours))
        waves = in_waves(pieces, host.budget)
        needs = {wave: work.needs for wave, work in waves.items()}
        fetcher = stack.enter_context(fetching(reading, needs, host, poll))
        devices = dict.fromkeys(piece.tensor.device for piece in pieces)
        transfers = {device: stack.enter_context(transfer_to(device)) for device in devices}
        for wave, work in waves.items():
            fetcher.reach(wave)
            for device, (copies, computed) in sort_out(work.pieces).items():
                transfer = transfers[device]
                transfer.wait(_start(copies, computed, transfer))
                transfer.job.wait()  # For the formulas that the engine runs.
    used = {name: text for each in transfers.values() for name, text in each.backends.items()}
    return used | {"fetched": fetcher.summary()}


def mark_written(tensors: Iterable[torch.Tensor]) -> None:
    """The engine writes behind torch's back; autograd must still learn of the change."""
    torch.autograd.graph.increment_version([t for t in tensors if not t.is_inference()])


def read_tensor(
    value: LazyTensor, name: str = "a tensor", reading: Reading | None = None
) -> torch.Tensor:
    tensor = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    move([Copy.whole(name, value, tensor)], reading=reading)
    return tensor


def sort_out(pieces: Iterable[Copy[LazyTensor]]) -> dict[torch.device, tuple[_Pieces, _Pieces]]:
    """For each device, the plain copies and the compute steps."""
    by_device: dict[torch.device, tuple[_Pieces, _Pieces]]
    by_device, tensor = defaultdict(lambda: ([], [])), None
    for whole in pieces:
        if whole.tensor is not tensor:  # The pieces of a tensor follow each other.
            tensor = whole.tensor
            (copies, computed), is_contiguous = by_device[tensor.device], tensor.is_contiguous()
        for piece in whole.unjoined():
            source = piece.source
            is_plain = is_contiguous and isinstance(source, Stored) and not is_transposed(source)
            (copies if is_plain else computed).append(piece)
    return by_device
