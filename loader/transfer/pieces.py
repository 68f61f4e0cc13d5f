"""What a transfer is asked to do, and what a back end offers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch

from shardload.loader.values import LazyTensor, Shape, Stored

Value = TypeVar("Value", bound=LazyTensor, covariant=True)

Advance = Callable[[int], None]
"""Gets the stored bytes read since its last call, many times a second. Raising stops the move."""


@dataclass(slots=True)
class Piece(Generic[Value]):
    """`source` goes to the block of `tensor` that begins at index `start`.

    A source with fewer dimensions than the tensor fills the last ones, as one expert does.
    """

    name: str
    """The checkpoint's name for the source, for messages."""
    source: Value
    tensor: torch.Tensor
    start: Shape

    @classmethod
    def whole(cls, name: str, source: LazyTensor, tensor: torch.Tensor) -> "Piece[LazyTensor]":
        return Piece(name, source, tensor, (0,) * tensor.dim())

    def offset(self) -> int:
        """Elements from the tensor's first to the block's first."""
        return sum(map(operator.mul, self.start, self.tensor.stride()))

    def strides(self) -> Shape:
        """The tensor's strides along the source's dimensions."""
        return self.tensor.stride()[len(self.start) - len(self.source.shape) :]

    def view(self) -> torch.Tensor:
        offset = int(self.tensor.storage_offset()) + self.offset()
        return self.tensor.detach().as_strided(self.source.shape, self.strides(), offset)


class Transfer(Protocol):
    """Copies stored bytes to one device."""

    device: torch.device
    backends: dict[str, str]
    """For the report."""

    def copy(self, pieces: Sequence[Piece[Stored]], advance: Advance) -> None:
        """Fill the pieces, casting floats. Work queued on the device afterwards sees them.

        Every tensor is contiguous, and no source is empty or transposed.
        """
