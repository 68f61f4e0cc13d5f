"""The unit of work that a plan lists and a transfer runs."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from shardload.loader.core.values import Joined, LazyTensor, Shape, replaced
from shardload.loader.core.views import Stack

if TYPE_CHECKING:
    import torch

Value = TypeVar("Value", bound=LazyTensor, covariant=True)


@dataclass(slots=True)
class Copy(Generic[Value]):
    """`source` goes to the block of `tensor` that begins at index `start`.

    A source with fewer dimensions than the tensor fills the last ones, as one expert does. In a
    plan, the tensor is the model's, and may have no memory yet.
    """

    name: str
    """The checkpoint's name for the tensor of which the source is a slice. See also `names`."""
    source: Value
    tensor: torch.Tensor
    start: Shape

    @classmethod
    def whole(cls, name: str, source: LazyTensor, tensor: torch.Tensor) -> Copy[LazyTensor]:
        return Copy(name, source, tensor, (0,) * tensor.dim())

    @property
    def stop(self) -> Shape:
        extent = (1,) * (len(self.start) - len(self.source.shape)) + self.source.shape
        return tuple(map(operator.add, self.start, extent))

    @property
    def names(self) -> Sequence[str]:
        """Several, if the source is a stack of the checkpoint's tensors."""
        return (isinstance(self.source, Stack) and self.source.names) or (self.name,)

    def narrow(self, dim: int, first: int, length: int) -> Copy[LazyTensor]:
        """Along a dimension of the source."""
        return self._part(self.source.narrow(dim, first, length), dim, first)

    def unjoined(self) -> Iterator[Copy[LazyTensor]]:
        """The same writes, from sources that are neither concatenations nor empty."""
        for copy in self.by_kind():
            if isinstance(copy.source, Stack):
                for index in range(copy.source.shape[0]):
                    yield from copy.member(index).unjoined()
            else:
                yield copy

    def by_kind(self) -> Iterator[Copy[LazyTensor]]:
        """`unjoined`, except that a `Stack` stays one source."""
        if isinstance(source := self.source, Joined) and not isinstance(source, Stack):
            for position, part in source.placed_parts():
                yield from self._part(part, source.dim, position).by_kind()
        elif all(source.shape):
            yield self

    def member(self, index: int) -> Copy[LazyTensor]:
        """The copy of one tensor, if the source is a `Stack`."""
        stack = self.source
        assert isinstance(stack, Stack)
        axis = len(self.start) - len(stack.shape)
        start = replaced(self.start, axis, self.start[axis] + index)
        name = stack.names[index] if stack.names else self.name
        return Copy(name, stack.block(index), self.tensor, start)

    def _part(self, source: LazyTensor, dim: int, first: int) -> Copy[LazyTensor]:
        axis = dim + len(self.start) - len(self.source.shape)
        start = replaced(self.start, axis, self.start[axis] + first)
        return Copy(self.name, source, self.tensor, start)

    def offset(self) -> int:
        """Elements from the tensor's first to the block's first."""
        return sum(map(operator.mul, self.start, self.tensor.stride()))

    def strides(self) -> Shape:
        """The tensor's strides along the source's dimensions."""
        return self.tensor.stride()[len(self.start) - len(self.source.shape) :]

    def view(self) -> torch.Tensor:
        """The block."""
        offset = int(self.tensor.storage_offset()) + self.offset()
        return self.tensor.detach().as_strided(self.source.shape, self.strides(), offset)


def by_name(copies: Iterable[Copy[LazyTensor]]) -> Iterator[Copy[LazyTensor]]:
    """The same writes, each from one tensor of the checkpoint, whose name it has."""
    for copy in copies:
        if isinstance(copy.source, Stack) and copy.source.names:
            yield from map(copy.member, range(copy.source.shape[0]))
        else:
            yield copy
