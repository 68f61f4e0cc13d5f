"""A loader's operations: each runs at once, and what it reads and writes is noted."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardload.loader.capture.deferred import (
    FLAGGING_VIEWS,
    Backing,
    Deferred,
    Operation,
    deferred,
    run_on_memory,
    tensors_in,
)
from shardload.loader.capture.mapped import MappedTensors
from shardload.loader.capture.records import FedTensor, Writes, Written, has_memory
from shardload.loader.capture.transfers import Transfers
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import ElementType, cast_problem, element_of
from shardload.loader.core.tensors import store
from shardload.loader.core.values import LazyTensor, Shape, Stored, row_major_strides
from shardload.loader.storage.job import KINDS, Geometry, one_row
from shardload.loader.storage.local import LocalFile
from shardload.loader.transfer.extents import Extent

_aten = torch.ops.aten
_COPY = _aten.copy_.default
_SHAPE_ONLY = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full, _aten.is_same_size),
}
# These reach past the view that they are given, or return its memory without saying so.
_UNBOUNDED = {
    *(_aten.as_strided_copy, _aten.as_strided_scatter, _aten.set_, _aten.resize_),
    *(_aten._unsafe_view, _aten.unsafe_split, _aten.unsafe_split_with_sizes, *FLAGGING_VIEWS),
}
# Other in-place operations, such as `mul_`, only change values that must be there already.
_OVERWRITING = {
    *(_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_),
    *(_aten.index_put_, _aten.index_copy_, _aten.scatter_, _aten.masked_scatter_),
}
_READ_COST = 64 << 10  # Starting a read takes about as long as reading so many bytes.
_dense_strides = functools.lru_cache(maxsize=1024)(row_major_strides)


class Operations:
    """Any thread may call its methods, with torch's function modes turned off."""

    def __init__(self, writes: Writes, transfers: Transfers, quantized: bool) -> None:
        self.history: list[FedTensor] = []
        self.planned = 0
        """The bytes that the engine has put in place."""
        self.unplanned: Counter[str] = Counter()
        """The bytes that were read for torch or for other code, by the reason."""
        self.mapped = MappedTensors()
        self.has_deferred = False
        self.backings: weakref.WeakSet[Backing] = weakref.WeakSet()
        self._writes, self._transfers, self._quantized = writes, transfers, quantized
        self._inspected: set[tuple[FedTensor, Extent | None]] = set()
        self._lock = threading.RLock()

    def feed(self, name: str, value: LazyTensor) -> torch.Tensor:
        self.history.append(fed := FedTensor(name, value))
        if (
            type(value) is Stored
            and isinstance(value.file, LocalFile)
            and self._transfers.may_map
            and all(value.shape)
            and value.strides == _dense_strides(value.shape)
            and (tensor := self.mapped.tensor(fed, value)) is not None
        ):
            fed.is_mapped = True
            return tensor
        with torch._C._DisableTorchDispatch(), self._lock:
            memory = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            self.has_deferred = True
            self.backings.add(backing := Backing(self, fed, memory))
            return deferred(memory, backing)  # type: ignore[no-any-return]

    def copy(self, target: torch.Tensor, source: Any) -> bool:
        """Have the engine do `target.copy_(source)`, if it can."""
        if torch._C._len_torch_dispatch_stack():
            return False  # An engine's own dispatch mode must see the copy.
        if not has_memory(target) or target.is_conj() or target.is_neg():
            return False
        written = self._writes.in_storage(storage := target.untyped_storage())
        if written is None and self.mapped.find(storage):
            return False
        if written and written.dtype is not target.dtype and self.history:
            self.history[-1].is_plain = False
        if type(source) is Deferred:
            return self._copy_deferred(target, source, written)
        if not has_memory(source) or not (found := self.mapped.find(source.untyped_storage())):
            return False
        _, fed, value, window = found
        form = _form_of(
            value.element,
            (source.dtype, source.storage_offset(), source.shape, source.stride()),
            (target.dtype, target.storage_offset(), target.shape, target.stride()),
        )
        if form is None or fed.is_exposed or source.is_conj() or source.is_neg():
            return False
        part, place, seen, held, nbytes, row = form
        offset, transfers = value.offset + part.start, self._transfers
        with self._lock:
            if row and target.is_cpu and transfers.takes_rows:
                transfers.copy_row(fed.name, value, held, window, offset, target.data_ptr(), row)
            elif not transfers.fill(fed.name, Stored(window, offset, *part[1:3], seen), target):
                return False
            self._note_copy(fed, part, written, place)
            self.planned += nbytes
        return True

    def run(self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            kind = operation.overloadpacket
            if operation is _COPY and self.copy(args[0], args[1]):
                return args[0]
            is_ordinary = operation is _COPY and not self.fed_of(args[0])
            if is_ordinary and (fed := self.fed_of(args[1])):
                return self._copy_by_torch(args[0], args[1], fed)
            if kind in _SHAPE_ONLY:
                if fed := self.fed_of(args[0]):
                    fed.computed_on = True
            elif not operation.is_view or kind in _UNBOUNDED:
                self._prepare(operation, args, kwargs)
                target: Any = args[0] if kind in _OVERWRITING else kwargs.get("out")
                if written := self._writes.of(target):
                    self._note_write(written, Extent.of(target))
            return run_on_memory(operation, args, kwargs)

    def run_copies(self, copies: list[Copy[LazyTensor]]) -> None:
        with self._lock:
            self._transfers.run(copies)
            self.planned += sum(copy.source.stored_bytes() for copy in copies)

    def need_all(self, tensor: torch.Tensor, reason: str) -> None:
        """From now on, any of its memory may be read or written unseen."""
        if isinstance(tensor, Deferred):
            tensor.loaded(reason)
        elif fed := self.fed_of(tensor):
            self.inspect(fed, reason)
            fed.is_exposed = fed.computed_on = True

    def inspect(self, fed: FedTensor, reason: str, view: torch.Tensor | None = None) -> None:
        """Check the stored values of a mapped tensor that other code reads."""
        value, part = fed.value, None if view is None else Extent.of(view)
        with self._lock:
            if not fed.is_mapped or {(fed, None), (fed, part)} & self._inspected:
                return
            assert isinstance(value, Stored)
            if part and part.element_size == value.element.size:
                offset = value.offset + part.start
                value = Stored(value.file, offset, part.shape, part.strides, value.element)
            self._inspected.add((fed, None if value.numel() >= fed.value.numel() else part))
            if value.numel():
                self._transfers.inspect(fed.name, value := value.in_file_order())
                self.unplanned[reason] += value.nbytes

    def load(self, backing: Backing, reason: str) -> None:
        with self._lock, torch._C.DisableTorchFunction():
            if not backing.is_loaded:
                self._transfers.run(
                    [Copy.whole(backing.fed.name, backing.fed.value, backing.memory)]
                )
                self.unplanned[reason] += backing.fed.value.stored_bytes()
                backing.mark_loaded()

    def fed_of(self, tensor: object) -> FedTensor | None:
        if isinstance(tensor, Deferred):
            return tensor.backing.fed
        found = has_memory(tensor) and self.mapped.find(tensor.untyped_storage())
        return found[1] if found else None

    def _copy_deferred(
        self, target: torch.Tensor, source: Deferred, written: Written | None
    ) -> bool:
        view, backing = source.plain, source.backing
        if backing.owner is not self or not view.numel() or not _fills(view.shape, target.shape):
            return False
        with self._lock:
            value = backing.part(view, target.dtype)
            if value is None or not self._transfers.fill(backing.fed.name, value, target):
                return False
            self._note_copy(backing.fed, Extent.of(view), written, Extent.of(target))
            self.planned += value.stored_bytes()
        return True

    def _copy_by_torch(
        self, target: torch.Tensor, source: torch.Tensor, fed: FedTensor
    ) -> torch.Tensor:
        view, written = (
            source.plain if isinstance(source, Deferred) else source,
            self._writes.of(target),
        )
        if written and written.name.endswith(("weight", "bias")):  # Scales may be broadcast.
            fed.require_exact(view, target, self._quantized)
        was_computed_on = fed.computed_on
        if not target.is_meta:
            self._need_view(source, "a loader's copy repeats, converts or scatters values")
        fed.computed_on, fed.is_plain = was_computed_on, False
        self._note_copy(fed, Extent.of(view), written, Extent.of(target))
        if written and view.dtype != target.dtype and view.is_floating_point():
            store(fed.name, target, view)
        else:
            _COPY(target, view)
        return target

    def _prepare(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Read, or check, the values that it needs of the loaders' tensors."""
        is_bounded = operation.namespace == "aten" and operation.overloadpacket not in _UNBOUNDED
        name = operation.overloadpacket.__name__
        for key, argument in (*enumerate(args), *kwargs.items()):
            for tensor in tensors_in(argument):
                if key in _changed_by(operation):
                    if self.history and tensor.numel() and self._writes.of(tensor):
                        self.history[-1].is_plain = False
                    self.need_all(tensor, f"a loader changes its tensor with {name}")
                else:
                    need = self._need_view if is_bounded else self.need_all
                    need(tensor, f"a loader computes on its tensor with {name}")

    def _need_view(self, tensor: torch.Tensor, reason: str) -> None:
        if not isinstance(tensor, Deferred):
            if fed := self.fed_of(tensor):
                self.inspect(fed, reason, tensor)
                fed.computed_on = True
            return
        view, backing = tensor.plain, tensor.backing
        backing.fed.computed_on = True
        if backing.is_loaded or not view.numel():
            return
        with self._lock:
            backing.spent += max(view.nbytes, _READ_COST)  # Until all would have been as cheap.
            is_cheaper = backing.spent < backing.memory.nbytes
            value = backing.part(view, view.dtype) if is_cheaper else None
            if value is not None and self._transfers.fill(backing.fed.name, value, view):
                self.unplanned[reason] += value.stored_bytes()
            else:
                backing.load(reason)

    def _note_copy(
        self, fed: FedTensor, part: Extent, written: Written | None, place: Extent
    ) -> None:
        if written is None:
            fed.computed_on = True
        else:
            fed.copies.append((part, written.name, place))
            self._note_write(written, place)

    def _note_write(self, written: Written, place: Extent) -> None:
        written.extents.append(place)
        if self.history:
            self.history[-1].written_meanwhile.append(written.name)


class _Form(NamedTuple):
    """What all copies between two layouts have in common."""

    part: Extent
    place: Extent
    seen: ElementType
    held: ElementType
    nbytes: int
    row: Geometry | None
    """If the engine's table needs just one row."""


_Layout = tuple[torch.dtype, int, torch.Size, Shape]
"""With the offset in the storage, and the strides."""


@functools.lru_cache(maxsize=4096)
def _form_of(stored: ElementType, source: _Layout, target: _Layout) -> _Form | None:
    """None for a copy that is left to torch."""
    (dtype, first, shape, strides), (into, start, target_shape, target_strides) = source, target
    seen, held = element_of(dtype), element_of(into)
    # Floats that are viewed as something else would pass the value checks unseen.
    if (seen is not stored and stored in KINDS) or cast_problem(seen, held):
        return None
    if not (shape.numel() and _fills(shape, target_shape) and all(strides + target_strides)):
        return None
    own = target_strides[len(target_shape) - len(shape) :]
    row = one_row(tuple(shape), strides, seen, own, held)
    part = Extent(first * seen.size, tuple(shape), strides, seen.size)
    place = Extent(start * held.size, tuple(target_shape), target_strides, held.size)
    return _Form(part, place, seen, held, part.nbytes, row)


def _fills(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether a copy repeats no element. The target may have more dimensions of size 1 in front."""
    return tuple(target) == (1,) * (len(target) - len(shape)) + tuple(shape)


@functools.cache
def _changed_by(operation: Operation) -> set[int | str]:
    """The positions and names of the arguments that it writes to."""
    arguments = enumerate(operation._schema.arguments)
    changed = [(n, a.name) for n, a in arguments if a.alias_info and a.alias_info.is_write]
    return {key for keys in changed for key in keys}
