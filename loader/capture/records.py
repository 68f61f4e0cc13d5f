"""The tensors that foreign loaders were given, and what they have written to the model."""

import bisect
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import PLAIN_FLOATS, cast_problem, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import LazyTensor
from shardload.loader.transfer.extents import Extent, union_bytes


@dataclass(eq=False, slots=True)
class FedTensor:
    name: str
    value: LazyTensor
    copies: list[tuple[Extent, str, Extent]] = field(default_factory=list)
    """Each part that went straight into a tensor of the model, with its name and the place."""
    computed_on: bool = False
    """Whether it was used in any other way, so that `copies` is not the whole story."""
    written_meanwhile: set[str] = field(default_factory=set)
    """The model's tensors that were written while this was the last one handed out."""

    @property
    def used(self) -> bool:
        return self.computed_on or bool(self.copies)

    def require_exact(self, source: torch.Tensor, target: torch.Tensor, quantized: bool) -> None:
        """Refuse a copy of its view `source` that would change the model."""
        if source.numel() < target.numel():
            raise CheckpointError(
                f"{quote(self.name)} has the shape {list(self.value.shape)}, and its loader would "
                f"repeat it over {list(target.shape)}; the config and the weights disagree"
            )
        if source.dtype != target.dtype and not quantized:
            stored, held = element_of(source.dtype), element_of(target.dtype)
            if held in PLAIN_FLOATS and (problem := cast_problem(stored, held)):
                raise CheckpointError(f"{quote(self.name)} {problem}")


def in_file_order(checkpoint: Checkpoint, names: Iterable[str]) -> list[str]:
    """File by file, and by name within each, which keeps the tensors of a layer together."""
    positions = {file: position for position, file in enumerate(checkpoint.files)}

    def place(name: str) -> tuple[int, str]:
        first = next(checkpoint[name].stored_parts(), None)
        return positions.get(first.file, 0) if first else 0, name

    return sorted(names, key=place)


@dataclass(eq=False, slots=True)
class Written:
    """The account of one storage."""

    name: str
    """Of the first tensor of the model that lies in it."""
    extents: list[Extent] = field(default_factory=list)
    pending: list[Extent] = field(default_factory=list)
    """The deferred writes that may not have arrived, in order of their start."""
    longest: int = 0
    is_exposed: bool = False
    """Whether a loader has its address, and so may look at it at any time."""

    def defer(self, place: Extent) -> None:
        bisect.insort(self.pending, place)
        self.longest = max(self.longest, place.stop - place.start)

    def awaits(self, place: Extent) -> bool:
        """Whether a pending write shares a byte with `place`."""
        pending, start = self.pending, place.start
        first = bisect.bisect_left(pending, (start - self.longest + 1,))
        end = bisect.bisect_left(pending, (place.stop,), first)
        if not (near := [other for other in pending[first:end] if other.stop > start]):
            return False
        return union_bytes([*near, place]) < union_bytes(near) + union_bytes([place])


class Writes:
    """It keeps no storage alive, since an engine may replace parameters while it loads."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, Written]
        self._by_storage = weakref.WeakKeyDictionary()
        for name, tensor in tensors.items():
            if has_memory(tensor):
                self._by_storage.setdefault(tensor.untyped_storage(), Written(name))

    def of(self, tensor: torch.Tensor) -> Written | None:
        """None unless it is a view of one of the model's tensors."""
        return self._by_storage.get(tensor.untyped_storage()) if has_memory(tensor) else None

    def to(self, tensor: torch.Tensor) -> Sequence[Extent]:
        """Every write to the storage of a model's tensor."""
        written = self.of(tensor)
        return written.extents if written else ()

    def bytes_in(self, tensor: torch.Tensor) -> int:
        """How much of a model's tensor was written. One that a loader put there counts whole."""
        if (written := self.of(tensor)) is None:
            return 0 if tensor.is_meta else tensor.nbytes
        whole = Extent.of(tensor)
        first, stop = whole.start, whole.stop
        near = [extent for extent in written.extents if extent.start < stop and extent.stop > first]
        if whole in near:
            return whole.nbytes
        return union_bytes(near) + union_bytes([whole]) - union_bytes([*near, whole])


def has_memory(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is an ordinary dense tensor, and no subclass that dispatches for itself."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not value.is_meta
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
