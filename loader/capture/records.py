"""The tensors that foreign loaders were given, and what they have written to the model."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch

from shardload import _engine
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import PLAIN_FLOATS, cast_problem, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import LazyTensor, Stored
from shardload.loader.transfer.extents import Extent, union_bytes

_ORDINARY = torch.Tensor, torch.nn.Parameter
_SAMPLED_ROWS, _SAMPLED_BYTES = 16, 32


@dataclass(eq=False, slots=True)
class FedTensor:
    name: str
    value: LazyTensor
    copies: list[tuple[Extent, str, Extent]] = field(default_factory=list)
    """Each part that went straight into a tensor of the model, with its name and the place."""
    computed_on: bool = False
    """Whether it was used in any other way, so that `copies` is not the whole story."""
    written_meanwhile: list[str] = field(default_factory=list)
    """The model's tensors that were written while this was the last one handed out."""
    is_plain: bool = True
    """Whether its copies were exact ones, and nothing else in the model changed meanwhile."""
    is_mapped: bool = False
    is_exposed: bool = False
    """Whether a loader may have changed its values."""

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
    values = checkpoint.tensors

    def place(name: str) -> tuple[int, str]:
        value = values[name]
        first = value if type(value) is Stored else next(value.stored_parts(), None)
        return positions.get(first.file, 0) if first else 0, name

    return sorted(names, key=place)


@dataclass(eq=False, slots=True)
class Written:
    """The account of one storage."""

    name: str
    """Of the first tensor of the model that lies in it."""
    storage: weakref.ref[torch.UntypedStorage]
    dtype: torch.dtype
    before: dict[tuple[object, torch.Size], bytes | torch.Tensor] = field(default_factory=dict)
    """A sample of each tensor's values from before the load, by its offset and shape."""
    extents: list[Extent] = field(default_factory=list)


class Writes:
    """It keeps no storage alive, since an engine may replace parameters while it loads."""

    def __init__(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._by_storage: dict[int, Written] = {}
        for name, tensor in tensors:
            if (key := id(storage := tensor.untyped_storage())) not in self._by_storage:
                self._by_storage[key] = Written(name, weakref.ref(storage), tensor.dtype)
            self._by_storage[key].before[tensor.storage_offset(), tensor.shape] = _sample(tensor)

    def in_storage(self, storage: torch.UntypedStorage) -> Written | None:
        written = self._by_storage.get(id(storage))
        return written if written and written.storage() is storage else None

    def of(self, tensor: object) -> Written | None:
        """None unless it is a view of one of the model's tensors."""
        return self.in_storage(tensor.untyped_storage()) if has_memory(tensor) else None

    def to(self, tensor: torch.Tensor) -> Sequence[Extent]:
        """Every write to the storage of a model's tensor."""
        written = self.of(tensor)
        return written.extents if written else ()

    def is_written_again(self, tensor: torch.Tensor, place: Extent) -> bool:
        """Whether more than one write has reached this place of a model's tensor."""
        others = [*self.to(tensor)]
        if place in others:
            others.remove(place)
        return _covered(place, *others) > 0

    def bytes_in(self, tensor: torch.Tensor) -> int:
        """How much of a model's tensor was written. One that a loader put there counts whole."""
        if (written := self.of(tensor)) is None:
            return 0 if tensor.is_meta else tensor.nbytes
        return _covered(Extent.of(tensor), *written.extents)

    def shows_unseen_writes(self, tensor: torch.Tensor, given: Sequence[LazyTensor] = ()) -> bool:
        """Whether another thread or native code has filled it, by the look of some of its rows.

        Each must have changed, or hold values of a `given` tensor, as when it is loaded again.
        """
        if (written := self.of(tensor)) is None or not tensor.numel():
            return False
        if (earlier := written.before.get((tensor.storage_offset(), tensor.shape))) is None:
            return False
        _, step, width = _spacing(tensor.shape, tensor.stride(), tensor.element_size())
        before, now = (_runs(sample, width) for sample in (earlier, _sample(tensor)))
        first = Extent.of(tensor).start
        unseen = [
            (run, other)
            for number, (run, other) in enumerate(zip(now, before, strict=False))
            if not _covered(Extent(first + number * step, (width,), (1,), 1), *written.extents)
        ]
        same = {run for run, other in unseen if run == other}
        for value in given:
            if same and not cast_problem(value.element, element_of(tensor.dtype)):
                stored = value.read().to(tensor.dtype).reshape(-1).view(torch.uint8).numpy()
                size, data = tensor.element_size(), stored.tobytes()
                # A row of zeros is found in many tensors, and in memory that nothing has written.
                same = {
                    r for r in same if r not in data or _is_even(r, size) > _is_even(data, size)
                }
        return bool(unseen) and not same


@functools.lru_cache(maxsize=1024)  # Thousands of parameters are written alike.
def _covered(whole: Extent, *extents: Extent) -> int:
    first, stop = whole.start, whole.stop
    near = [extent for extent in extents if extent.start < stop and extent.stop > first]
    if whole in near:
        return whole.nbytes
    return union_bytes(near) + union_bytes([whole]) - union_bytes([*near, whole])


@functools.lru_cache(maxsize=1024)
def _spacing(shape: torch.Size, strides: tuple[int, ...], size: int) -> tuple[int, int, int]:
    """The number of runs in a sample, and their distance and length in bytes.

    Each lies within a row, further along than the last, so that missing columns show too.
    """
    span = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + 1
    row = max((n for n, stride in zip(shape, strides, strict=True) if stride == 1), default=1)
    rows = span // row if shape.numel() else 0
    count = min(rows, _SAMPLED_ROWS)
    gaps, width = max(count - 1, 1), min(row, _SAMPLED_BYTES // size)
    return count, ((rows - 1) // gaps * row + (row - width) // gaps) * size, width * size


def _sample(tensor: torch.Tensor) -> bytes | torch.Tensor:
    """On a GPU it stays there, so that nothing waits for it."""
    size = tensor.element_size()
    count, step, width = _spacing(tensor.shape, tensor.stride(), size)
    if tensor.is_cpu or not count:
        return _engine.sample(tensor.data_ptr(), count, max(step, 0), width)
    return tensor.detach().as_strided((count, width // size), (step // size, 1)).clone()


def _runs(sample: bytes | torch.Tensor, width: int) -> list[bytes]:
    data = sample if isinstance(sample, bytes) else sample.cpu().view(torch.uint8).numpy().tobytes()
    return [data[at : at + width] for at in range(0, len(data), width)]


def _is_even(data: bytes, size: int) -> bool:
    return data[size:] == data[:-size]


def has_memory(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is an ordinary dense tensor, and no subclass that dispatches for itself."""
    is_ordinary = type(value) in _ORDINARY or (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
    return is_ordinary and value.layout is torch.strided and not value.is_meta
