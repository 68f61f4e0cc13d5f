"""What a transfer is asked to do, and what a back end offers."""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Formula
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.core.views import Stack, files_of
from shardload.loader.storage.job import CopyTable, Job

# The engine works on one table while Python writes the next, and waits for the first.
_PIECES_IN_THE_FIRST_TABLE, _PIECES_IN_A_TABLE = 16, 256


Plain = Copy[Stored | Stack]
"""A copy that needs no arithmetic. A stack's members are stored tensors."""


def tables_of(copies: Sequence[Plain], job: Job) -> Iterator[tuple[CopyTable, list[torch.Tensor]]]:
    """The copies in file order. Each table comes with the tensors that are its buffers."""
    for run in runs_in_file_order(copies, job):
        table, tensors, known = CopyTable(job), [], {}
        for copy in run:
            tensor, source, start = copy.tensor, copy.source, copy.start
            if id(tensor) not in known:  # Asking torch costs more than all else for one expert.
                buffer = table.add_buffer((tensor.data_ptr(), tensor.nbytes))
                known[id(tensor)] = buffer, tensor.stride(), element_of(tensor.dtype)
                tensors.append(tensor)
            buffer, strides, held = known[id(tensor)]
            offset = sum(map(operator.mul, start, strides)) * held.size
            strides = strides[len(start) - len(source.shape) :]
            if isinstance(source, Stack):
                table.add_stack(copy.name, source, buffer, offset, strides, held)
            else:
                table.add(copy.name, source, buffer, offset, strides, held)
        yield table, tensors


def runs_in_file_order(copies: Sequence[Plain], job: Job) -> Iterator[list[Plain]]:
    """Stacks whose members lie among each other stay together, so that the file is read once."""
    number_of = job.number_of
    for file in sorted(files_of(copy.source for copy in copies), key=str):
        number_of(file)

    def span_of(copy: Plain) -> tuple[tuple[int, int], tuple[int, int], Plain]:
        if isinstance(source := copy.source, Stored):
            return (place := (number_of(source.file), source.offset)), place, copy
        members = cast(Sequence[Stored], source.members)
        numbers = job.numbers_of([member.file for member in members]).tolist()
        places = [*zip(numbers, [member.offset for member in members], strict=True)]
        return min(places), max(places), copy

    run: list[Plain] = []
    room, reach = _PIECES_IN_THE_FIRST_TABLE, (0, 0)
    for first, last, copy in sorted(map(span_of, copies), key=operator.itemgetter(0)):
        if room <= 0 and first >= reach:
            yield run
            run, room = [], _PIECES_IN_A_TABLE
        run.append(copy)
        room -= copy.source.shape[0] if isinstance(copy.source, Stack) else 1
        reach = max(reach, last)
    if run:
        yield run


class BlockSizes(NamedTuple):
    """How computed copies are cut for a device."""

    elements: int
    """Of a block that torch computes, with temporaries of that size."""
    batch_bytes: int
    """Inputs are read this much at a time."""
    batches_ahead: int
    """How many batches are being read while one is computed."""


class Transfer(Protocol):
    """Brings stored bytes to one device, in one job. After its `with` block all have arrived."""

    device: torch.device
    job: Job

    @property
    def backends(self) -> dict[str, str]:
        """For the report."""

    def start(self, copies: Sequence[Plain]) -> int:
        """Begin the copies, casting floats. Returns a ticket for `wait`.

        Every tensor is contiguous, and no source is empty or transposed.
        """

    def wait(self, ticket: int) -> None:
        """Work that is queued on the device afterwards sees these copies, and all earlier ones."""

    def finish(self) -> None:
        """Block the calling thread until all copies, plain and computed, are done."""

    def block_sizes(self) -> BlockSizes: ...

    def operands(self, formula: Formula) -> list[LazyTensor | None] | None:
        """What `apply` needs on the device. None if it cannot do this formula, or not yet."""

    def apply(
        self, formula: Formula, operands: Sequence[torch.Tensor | None], block: Copy[LazyTensor]
    ) -> torch.Tensor | None:
        """Begin to fill `block`. Returns its `magnitudes`, unless the job reports on them."""
