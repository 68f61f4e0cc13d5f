"""What a packed parameter holds, and the arithmetic on it."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from shardload.loader.core.keys import Key
from shardload.loader.core.values import Shape
from shardload.loader.packed.blocks import RUN_ELEMENTS, Block, Codes, row_runs
from shardload.loader.packed.layout import Part, Place
from shardload.loader.packed.products import arranged, product_for


@dataclass(eq=False, slots=True)
class HeldPart:
    part: Part
    blocks: list[tuple[Place, Block]]
    is_arranged: bool = False

    def arrange(self, dtype: torch.dtype, for_products: bool) -> None:
        """Change from the file's layout to the one that computes fastest.

        That waits for the first use, so a load is a plain copy, and an idle expert costs nothing.
        """
        place, block = self.blocks[0]
        if not self.is_arranged and isinstance(block, Codes):
            if for_products and (product := product_for(block, dtype)):
                self.blocks = [
                    (place.moved(-2, first), arranged(block, first, count, *product))
                    for first, count in row_runs(block.size, block.stored[0].device)
                ]
            else:
                stored = [tensor.contiguous() for tensor in block.stored]
                self.blocks = [(place, dataclasses.replace(block, stored=stored))]
        self.is_arranged = True


class Matrices:
    """One matrix, or a stack. All views of a parameter share it, so they follow a reload."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, is_table: bool):
        self.shape, self.dtype, self.device = shape, dtype, device
        self.is_table = is_table
        """Whether single rows are looked up, which the layouts of torch's products prevent."""
        self._parts: dict[int, list[HeldPart]] = {}

    def hold(self, parts: Iterable[HeldPart]) -> None:
        by_matrix: dict[int, list[HeldPart]] = {}
        for held in parts:
            by_matrix.setdefault(held.part.place.matrix, []).append(held)
        self._parts = by_matrix

    def parts(self) -> list[HeldPart]:
        return [held for parts in self._parts.values() for held in parts]

    def by_key(self) -> dict[Key, HeldPart]:
        return {held.part.key(): held for held in self.parts()}

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for held in self.parts() for _, block in held.blocks)

    def linear(self, inputs: torch.Tensor, matrix: int, transposed: bool) -> torch.Tensor:
        """`inputs @ W.T`, where W is one matrix or its transpose."""
        flat = inputs.reshape(inputs.shape[:-1].numel(), inputs.shape[-1])
        outputs = flat.new_zeros(len(flat), self.shape[-1 if transposed else -2])
        for held in self._parts.get(matrix, ()) if len(flat) else ():
            as_stored = held.part.place.transposed == transposed
            held.arrange(self.dtype, for_products=as_stored and not self.is_table)
            for place, block in held.blocks:
                corner = place.row, place.column
                output, column = corner[::-1] if transposed else corner
                if as_stored:
                    result = block.linear(flat.narrow(1, column, block.size[1]))
                else:
                    result = self._times(flat.narrow(1, column, block.size[0]), block)
                outputs.narrow(1, output, result.shape[1]).add_(result)
        return outputs.view(*inputs.shape[:-1], outputs.shape[1])

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows `ids` of the only matrix."""
        wanted, order = ids.unique(return_inverse=True)
        listed = wanted.tolist()
        if listed and not 0 <= listed[0] <= listed[-1] < self.shape[0]:
            raise IndexError("a token id is outside the vocabulary")
        rows = torch.empty(len(listed), self.shape[1], dtype=self.dtype, device=self.device)
        reach, begin = max(1, RUN_ELEMENTS[self.device.type] // self.shape[1]), 0
        for end in range(1, len(listed) + 1):  # Rows that lie close are expanded together.
            first, last = listed[begin], listed[end - 1]
            if end == len(listed) or listed[end] - first >= reach:
                rows[begin:end] = self.rows(0, range(first, last + 1))[wanted[begin:end] - first]
                begin = end
        return rows[order]

    def rows(self, matrix: int, rows: range) -> torch.Tensor:
        values = torch.zeros(len(rows), self.shape[-1], dtype=self.dtype, device=self.device)
        for held in self._parts.get(matrix, ()):
            for place, block in held.blocks:
                height = block.size[1] if place.transposed else block.size[0]
                first, stop = max(rows.start, place.row), min(rows.stop, place.row + height)
                if first >= stop:
                    continue
                if place.transposed:
                    whole = block.rows(0, block.size[0], self.dtype).T
                    found = whole.narrow(0, first - place.row, stop - first)
                else:
                    found = block.rows(first - place.row, stop - first, self.dtype)
                here = values.narrow(0, first - rows.start, stop - first)
                here.narrow(1, place.column, found.shape[1]).add_(found)
        return values

    def _times(self, inputs: torch.Tensor, block: Block) -> torch.Tensor:
        """`inputs @ block`"""
        total = inputs.new_zeros(len(inputs), block.size[1], dtype=torch.float32)
        for first, count in row_runs(block.size, self.device):
            total += inputs.narrow(1, first, count) @ block.rows(first, count, inputs.dtype)
        return total
