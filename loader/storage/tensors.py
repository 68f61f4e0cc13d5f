"""Lazy tensors over the memory of real ones, and over nothing."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import ElementType, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Shape, Stored, row_major_strides

Tensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

SOURCE = "the source in memory"


def span_of(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():  # As every empty one is.
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (sum((size - 1) * step for size, step in steps) + 1) * tensor.itemsize


@dataclass(eq=False, slots=True, repr=False)
class TensorMemory(ByteSource):
    """One CPU tensor. Each one counts as changed."""

    storage: torch.UntypedStorage | None
    """None once the load has ended: its record must not keep the sender's tensors alive."""
    address: int
    size: int
    is_own: bool
    """Whether it is our copy, which nobody else can change."""

    def __str__(self) -> str:
        return SOURCE

    def lasting(self) -> TensorMemory:
        """One that outlives the load."""
        return TensorMemory(self.storage, self.address, self.size, self.is_own)

    def buffer(self) -> tuple[int, int]:
        if self.storage is None:
            raise CheckpointError(f"{SOURCE} of an earlier call is gone; give its tensors again")
        return self.address, self.size

    def read(self, offset: int, length: int) -> bytes:
        with self.opened() as memory:
            return bytes(memory[offset : offset + length])

    def opened(self) -> AbstractContextManager[memoryview]:
        # `numpy()` would forbid the sender to resize the storage ever after, as FSDP must.
        address, size = self.buffer()
        return nullcontext(memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B"))


def stored_in(tensor: torch.Tensor, is_own: bool) -> Stored:
    memory = TensorMemory(tensor.untyped_storage(), tensor.data_ptr(), span_of(tensor), is_own)
    return Stored(memory, 0, tuple(tensor.shape), tensor.stride(), element_of(tensor.dtype))


@dataclass(frozen=True, eq=False)
class Placeholder(ByteSource):
    """A tensor of which only the shape is at hand."""

    name: str
    size: int

    @classmethod
    def tensor(cls, name: str, shape: Shape, element: ElementType) -> Stored:
        size = math.prod(shape) * element.bits // 8
        return Stored(cls(name, size), 0, shape, row_major_strides(shape), element)

    def __str__(self) -> str:
        return self.name

    def read(self, offset: int, length: int) -> NoReturn:
        self.opened()

    def opened(self) -> NoReturn:
        raise CheckpointError(
            f"the model needs values of {quote(self.name)} that this rank does not have; "
            "give all tensors at once, as a mapping of CPU tensors"
        )


def placeholders_for(checkpoint: Checkpoint) -> Checkpoint:
    """The same names and shapes, for a plan that must read none of the values."""
    tensors = {name: Placeholder.tensor(name, v.shape, v.element) for name, v in checkpoint.items()}
    return replace(checkpoint, tensors=tensors, files=(), notes=(), spare_files=())


class NoFolder:
    path = None

    def __str__(self) -> str:
        return SOURCE

    def names(self) -> list[str]:
        return []

    def subfolder(self, name: str) -> NoFolder:
        return self

    def fetch(self, names: Sequence[str]) -> None:
        pass

    def file(self, name: str) -> NoReturn:
        raise CheckpointError(f"{SOURCE} has no file {quote(name)}")


def is_in_memory(checkpoint: Checkpoint) -> bool:
    """Then each rank has tensors of its own, and maybe only its slices of them."""
    return checkpoint.source == SOURCE
