"""Dequantizing stacks of experts on a CPU, with one formula for all members of each."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import FORMULA_TARGETS, Encoded, formula_of
from shardload.loader.core.values import Computed, LazyTensor, Stored, is_transposed
from shardload.loader.core.views import Stack
from shardload.loader.transfer.backend import Plain, runs_in_file_order
from shardload.loader.transfer.compute import FORMULA_ELEMENTS
from shardload.loader.transfer.cpu import CpuTransfer

_SCRATCH_BYTES = 32 << 20  # For the scales of one table. Larger experts hide Python anyway.


class _Decodable(NamedTuple):
    codes: Copy[Stack]
    """It has the place of the results, but the shape of the codes."""
    encoded: Encoded
    others: Sequence[Stack | None]
    """The sources that are read beforehand, by their numbers."""

    @property
    def scratch_bytes(self) -> int:
        return sum(stack.nbytes for stack in self.others if stack)


def start_stacks(
    copies: Sequence[Copy[LazyTensor]], transfer: CpuTransfer
) -> list[Copy[LazyTensor]]:
    """Begin those that the engine can decode straight from their files. Returns the others."""
    found = [(copy, _decodable(copy, transfer)) for copy in copies]
    waiting = None
    for run in _tables([each for _, each in found if each], transfer):
        reads: list[Plain] = []
        work = []
        for codes, encoded, others in run:
            scratch = [
                torch.empty(s.shape, dtype=s.dtype, device="cpu") if s else None for s in others
            ]
            for stack, tensor in zip(others, scratch, strict=True):
                if stack and tensor is not None:
                    reads.append(Copy(codes.name, stack, tensor, (0,) * tensor.dim()))
            work.append((codes, encoded, scratch))
        # These scales are read before the table before them, so the engine never waits for them.
        ticket = transfer.start(reads)
        if waiting:
            transfer.apply_to_stacks(*waiting)
        waiting = work, ticket
    if waiting:
        transfer.apply_to_stacks(*waiting)
    return [copy for copy, each in found if not each]


def _tables(stacks: Sequence[_Decodable], transfer: CpuTransfer) -> Iterator[list[_Decodable]]:
    by_codes = {id(each.codes): each for each in stacks}
    for run in runs_in_file_order([each.codes for each in stacks], transfer.job):
        table: list[_Decodable] = []
        for each in (by_codes[id(codes)] for codes in run):
            if table and sum(other.scratch_bytes for other in (*table, each)) > _SCRATCH_BYTES:
                yield table
                table = []
            table.append(each)
        yield table


def _decodable(copy: Copy[LazyTensor], transfer: CpuTransfer) -> _Decodable | None:
    stack = copy.source
    if not isinstance(stack, Stack) or len(stack.shape) != 3:
        return None
    first, block = stack.members[0], stack.block(0)
    suits = copy.tensor.is_contiguous() and element_of(copy.tensor.dtype) in FORMULA_TARGETS
    if not (suits and isinstance(first, Computed) and first.mark):
        return None
    formula = formula_of(block) if block.numel() <= FORMULA_ELEMENTS else None
    operands = formula and transfer.operands(formula)
    if not (formula and operands) or formula.encoded.decoding.order:
        return None
    if operands[number := formula.encoded.decoding.source] is not None:
        return None
    if any(
        each and not (isinstance(each, Stored) and not is_transposed(each)) for each in operands
    ):
        return None
    stacks = [
        _of_each(stack, n, view) if isinstance(view, Stored) else None
        for n, view in enumerate(formula.sources)
    ]
    codes = Copy(copy.name, cast(Stack, stacks[number]), copy.tensor, copy.start)
    result = _Decodable(codes, formula.encoded, [*stacks[:number], None, *stacks[number + 1 :]])
    return result if result.scratch_bytes <= _SCRATCH_BYTES else None


def _of_each(stack: Stack, number: int, view: Stored) -> Stack:
    """For each member, what `view` is of the first one's source of that number."""
    sources = [member.recipe.sources[number] for member in cast(Any, stack.members)]
    shift, form = view.offset - sources[0].offset, view.kind
    return Stack.of(
        [Stored(each.file, each.offset + shift, *form) for each in sources], stack.names
    )
