"""Values that are in host memory already need no staging: they are checked where they lie."""

from collections.abc import Sequence

import torch

from shardload.loader.context.lifetime import Load
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.values import Stored
from shardload.loader.damage import ValueCheck
from shardload.loader.engine.job import Job
from shardload.loader.engine.reading import Reading
from shardload.loader.engine.table import KINDS, CopyTable
from shardload.loader.packed import is_packed
from shardload.loader.received import TensorMemory
from shardload.loader.reload.plan import Rewrite
from shardload.loader.transfer import move
from shardload.loader.transfer.compute import is_transposed

_PIECES_IN_A_TABLE = 64  # The engine looks at one table while Python writes the next.


class InPlace:
    """The rewrites that are plain copies from a received tensor into host memory."""

    def __init__(self) -> None:
        self._pieces: list[Copy[Stored]] = []
        self._threads = 1

    def take(self, rewrites: Sequence[Rewrite], may_borrow: bool) -> list[Rewrite]:
        """Returns the others. With `may_borrow`, the commit follows before the sender goes on."""
        others = []
        for entry, step in rewrites:
            tensor = entry.tensor
            suits = not is_packed(tensor) and tensor.is_cpu and tensor.is_contiguous()
            parts = list(step.unjoined()) if suits else []
            pieces = [
                Copy(name, source, tensor, start)
                for name, source, start in parts
                if isinstance(source, Stored) and _stays(source, may_borrow)
                if not is_transposed(source)
            ]
            if pieces and len(pieces) == len(parts):
                self._pieces += pieces
            else:
                others.append((entry, step))
        return others

    def check(self, load: Load, check: ValueCheck) -> None:
        """Raises for all that the commit would meet."""
        if not (pieces := self._pieces):
            return
        reading = load.reading(check)
        with Job(reading, lambda _: load.agreement.poll()) as job:
            for first in range(0, len(pieces), _PIECES_IN_A_TABLE):
                table = CopyTable(job)
                for piece in pieces[first : first + _PIECES_IN_A_TABLE]:
                    if piece.source.element in KINDS:
                        table.add_look(piece.name, piece.source)
                table.submit()
            job.wait()
        if found := reading.findings.extremes:
            held = {piece.name: element_of(piece.tensor.dtype) for piece in pieces}
            found[:] = [extreme._replace(held=held[extreme.name]) for extreme in found]
        reading.judge()
        self._threads = reading.threads
        for piece in pieces:
            piece.source = _lasting(piece.source)
        load.report.bytes_read += sum(piece.source.nbytes for piece in pieces)
        if load.progress:
            load.progress(load.report.bytes_read, load.report.bytes_read)
        load.report.bytes_held += sum(p.source.numel() * p.tensor.itemsize for p in pieces)

    def commit(self) -> None:
        pieces, self._pieces = self._pieces, []
        if pieces:
            move(pieces, reading=Reading(self._threads))
            written = {id(piece.tensor): piece.tensor for piece in pieces}.values()
            torch.autograd.graph.increment_version([t for t in written if not t.is_inference()])


def _stays(value: Stored, may_borrow: bool) -> bool:
    return isinstance(value.file, TensorMemory) and (value.file.is_own or may_borrow)


def _lasting(value: Stored) -> Stored:
    assert isinstance(value.file, TensorMemory)
    return Stored(value.file.lasting(), value.offset, value.shape, value.strides, value.element)
