"""What a transfer is asked to do, and what a back end offers."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Formula
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.storage.job import CopyTable, Job

# The engine works on one table while Python writes the next, and waits for the first.
_PIECES_IN_THE_FIRST_TABLE, _PIECES_IN_A_TABLE = 16, 256


def tables_of(
    copies: Sequence[Copy[Stored]], job: Job
) -> Iterator[tuple[CopyTable, list[torch.Tensor]]]:
    """The copies in file order. Each table comes with the tensors that are its buffers."""
    number_of = job.number_of
    for file in sorted({copy.source.file for copy in copies}, key=str):
        number_of(file)
    ordered = sorted(copies, key=lambda copy: (number_of(copy.source.file), copy.source.offset))
    ends = range(_PIECES_IN_THE_FIRST_TABLE, len(ordered), _PIECES_IN_A_TABLE)
    for first, end in itertools.pairwise([0, *ends, len(ordered)] if ordered else ()):
        table, tensors, known = CopyTable(job), [], {}
        for copy in ordered[first:end]:
            tensor, source, start = copy.tensor, copy.source, copy.start
            if id(tensor) not in known:  # Asking torch costs more than all else for one expert.
                buffer = table.add_buffer((tensor.data_ptr(), tensor.nbytes))
                known[id(tensor)] = buffer, tensor.stride(), element_of(tensor.dtype)
                tensors.append(tensor)
            buffer, strides, held = known[id(tensor)]
            offset = sum(map(operator.mul, start, strides)) * held.size
            table.add(
                copy.name, source, buffer, offset, strides[len(start) - len(source.shape) :], held
            )
        yield table, tensors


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

    def start(self, copies: Sequence[Copy[Stored]]) -> int:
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
