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
from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import Shape, Stored, row_major_strides

Tensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

SOURCE = "the source in memory"


def elements_spanned(tensor: torch.Tensor) -> int:
    """From its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * step for size, step in steps) + 1 if tensor.numel() else 0


class TensorMemory:
    """A `ByteSource` over one CPU tensor. It has no `key`, so each one counts as changed."""

    def __init__(self, tensor: torch.Tensor, is_own: bool) -> None:
        self.is_own = is_own
        """Whether it is our copy, which nobody else can change."""
        self._flat: torch.Tensor | None = tensor.as_strided((elements_spanned(tensor),), (1,))
        self.size = self._flat.nbytes

    def __str__(self) -> str:
        return SOURCE

    def release(self) -> None:
        """The record of a load outlives it, and must not keep the sender's tensors alive."""
        self._flat = None

    def view(self, part: Stored) -> torch.Tensor:
        flat = self._held()
        offset = int(flat.storage_offset()) + part.offset // flat.itemsize
        return flat.as_strided(part.shape, part.strides, offset)

    def has_view(self, part: Stored) -> bool:
        return part.dtype == self._held().dtype and not part.offset % part.element.size

    def read(self, offset: int, length: int) -> bytes:
        return bytes(self._bytes()[offset : offset + length])

    def opened(self) -> AbstractContextManager[memoryview]:
        return nullcontext(self._bytes())

    def _bytes(self) -> memoryview:
        # `numpy()` would forbid the sender to resize the storage ever after, as FSDP must.
        array = (ctypes.c_ubyte * self.size).from_address(self._held().data_ptr())
        vars(array)["owner"] = self._flat
        return memoryview(array).cast("B")

    def _held(self) -> torch.Tensor:
        if self._flat is None:
            raise CheckpointError(f"{SOURCE} of an earlier call is gone; give its tensors again")
        return self._flat


@dataclass(frozen=True, eq=False)
class Absent:
    """A `ByteSource` for a tensor of which only the shape is at hand."""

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


def outline(checkpoint: Checkpoint) -> Checkpoint:
    """The same names and shapes, for a plan that must read none of the values."""
    tensors = {name: Absent.tensor(name, v.shape, v.element) for name, v in checkpoint.items()}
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


def was_received(checkpoint: Checkpoint) -> bool:
    """Then each rank has tensors of its own, and maybe only its slices of them."""
    return isinstance(checkpoint.folder, NoFolder)
