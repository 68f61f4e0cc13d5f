"""Values that are in host memory already need no staging: they are checked where they lie."""

from collections.abc import Sequence

import torch

from shardload.loader.context.lifetime import Load
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.values import Stored
from shardload.loader.damage import ValueCheck
from shardload.loader.engine.job import Job
from shardload.loader.engine.table import KINDS, CopyTable
from shardload.loader.packed import is_packed
from shardload.loader.received import TensorMemory
from shardload.loader.reload.plan import Rewrite
from shardload.loader.transfer import Piece

Copy = tuple[torch.Tensor, torch.Tensor]
"""A block of a parameter, with its new values."""


def sort_out(rewrites: Sequence[Rewrite], may_borrow: bool) -> tuple[list[Rewrite], list[Rewrite]]:
    """Those that can be committed from where they are, and those that must be staged.

    With `may_borrow`, the commit follows before the sender can change its tensors.
    """
    ready, others = [], []
    for entry, step in rewrites:
        parts = list(step.unjoined()) if entry.tensor.is_cpu and not is_packed(entry.tensor) else []
        if parts and all(_stays(part.source, may_borrow) for part in parts):
            ready += [(entry, part) for part in parts]
        else:
            others.append((entry, step))
    return ready, others


def _stays(source: object, may_borrow: bool) -> bool:
    if not isinstance(source, Stored) or not isinstance(source.file, TensorMemory):
        return False
    return (source.file.is_own or may_borrow) and source.file.has_view(source)


def checked_in_place(load: Load, rewrites: Sequence[Rewrite], check: ValueCheck) -> list[Copy]:
    """Raises for all that moving them would have refused."""
    if not rewrites:
        return []
    copies, held, reading = [], {}, load.reading(check)
    with load.report.timing("check"):
        with Job(reading, lambda _: load.agreement.poll()) as job:
            table = CopyTable(job)
            for entry, (name, source, start) in rewrites:
                assert isinstance(source, Stored) and isinstance(source.file, TensorMemory)
                block = Piece(name, source, entry.tensor, start).view()
                copies.append((block, source.file.view(source)))
                held[name] = element_of(block.dtype)
                if source.element in KINDS:
                    table.add_look(name, source.in_file_order())
            job.wait(table.submit())
        found = reading.findings.extremes
        found[:] = [extreme._replace(held=held[extreme.name]) for extreme in found]
        reading.judge()
    load.report.bytes_read += sum(values.nbytes for _, values in copies)
    load.report.bytes_held += sum(block.nbytes for block, _ in copies)
    return copies
