"""Gives each operation of a loader the effect that it would have if nothing were deferred."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from shardload.loader.capture.deferred import (
    COPY,
    COPYING,
    OVERWRITING,
    SHAPE_ONLY,
    UNBOUNDED,
    Backing,
    Deferred,
    Operation,
    ViewLayout,
    changed_by,
    deferred,
    run_on_memory,
    tensors_in,
)
from shardload.loader.capture.records import FedTensor, Writes, Written, has_memory
from shardload.loader.capture.stream import CopyQueue
from shardload.loader.capture.watching import ON_A_THREAD, EscapeDetector, OperationWatcher
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import ElementType
from shardload.loader.core.tensors import store
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.core.views import permute
from shardload.loader.storage.prefetch import Prefetch
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.extents import Extent, copy_into

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

_DEVICES = ("cpu", "cuda")
_READ_COST = 64 << 10  # Starting a read takes about as long as reading so many bytes.


class Operations:
    def __init__(
        self,
        writes: Writes,
        resources: ExitStack,
        reading: ReadContext,
        poll: Callable[[], None],
        ring: "Ring | None",
        quantized: bool,
        samples: bool,
    ) -> None:
        self.history: list[FedTensor] = []
        self.escapes = EscapeDetector(self, samples)
        self._backings: list[weakref.ref[Backing]] = []
        self.planned = 0
        self.forced: Counter[str] = Counter()
        """The bytes that a loader had to wait for, by the reason."""
        self.stream = CopyQueue(resources, reading, poll, ring)
        self._urgent = CopyQueue(resources, reading, poll)  # It does not queue behind the copies.
        self._writes, self._quantized = writes, quantized
        self._unsettled: set[Written] = set()
        self._layouts: dict[tuple[Shape, ElementType], ViewLayout] = {}
        self._lock: Any = threading.RLock()
        self._prefetch = resources.enter_context(Prefetch())
        self._why_at_once: str | None = None

    def feed(self, name: str, value: LazyTensor) -> Deferred:
        self.escapes.turn_to(name)
        self.history.append(fed := FedTensor(name, value))
        if (layout := self._layouts.get(key := (value.shape, value.element))) is None:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                whole = torch.empty(value.shape, dtype=value.dtype, device="cpu")
                layout = self._layouts[key] = ViewLayout.of(whole)
        return self._defer(layout, Backing(self, fed, value, layout.dtype))

    def settle(self) -> None:
        """Wait for every deferred write."""
        with self._lock, torch._C.DisableTorchFunction():
            self.stream.wait()
            while self._unsettled:
                self._unsettled.pop().pending.clear()

    def stop_deferring(self, reason: str) -> None:
        """From now on, any parameter may be read or written unseen."""
        self._why_at_once = self._why_at_once or reason
        self.settle()

    def is_at_work(self) -> bool:
        """Whether this thread is running our code, and not a loader's."""
        return bool(self._lock._is_owned())

    def held(self, *, newest_only: bool = False) -> list[Backing]:
        """The backings that are still in use: all, or those of the last tensor handed out."""
        with self._lock:
            held = [backing for ref in self._backings if (backing := ref()) is not None]
            self._backings = list(map(weakref.ref, held))
        return [b for b in held if b.fed is self.history[-1]] if newest_only else held

    def load(self, backing: Backing, reason: str) -> None:
        with self._lock, torch._C.DisableTorchFunction():
            if not backing.is_loaded:
                self._read(Copy.whole(backing.fed.name, backing.value, backing.memory), reason)
                backing.mark_loaded()

    def expose(self, tensor: torch.Tensor) -> None:
        """From now on its memory may be read or written unseen."""
        if isinstance(tensor, Deferred):
            tensor.loaded("a loader puts its tensor in place of a parameter")
        elif written := self._writes.of(tensor):
            written.is_exposed = True
            if written.pending:
                self.settle()

    def copy(self, target: torch.Tensor, source: Deferred, is_watched: bool) -> bool:
        """Make `target.copy_(source)` a `Copy`, if it can be one."""
        view, backing = source.place, source.backing
        if backing.owner is not self or torch._C._len_torch_dispatch_stack():
            return False  # An engine's own dispatch mode must see the copy.
        written = self._writes.of(target)
        if not (written or has_memory(target)) or target.is_conj() or target.is_neg():
            return False
        part, place = view.extent, Extent.of(target)
        if not view.numel or not (part.shape == place.shape or _fills(part, place)):
            return False
        with self._lock:
            value = backing.part(view, target.dtype)
            if value is None or not (target.is_cpu or target.is_cuda):
                return False
            if (copy := copy_into(backing.fed.name, value, target)) is None:
                return False
            self._note_copy(backing, part, written, place)
            if written is None:
                self._read(copy, "a loader copies to a tensor that is not the model's")
                return True
            if written.pending and written.awaits(place):
                self.settle()
            self._note_write(written, place)
            written.defer(place)
            self._unsettled.add(written)
            self.stream.add(copy, view.numel * place.element_size)
            if not is_watched:
                self._why_at_once = self._why_at_once or ON_A_THREAD
            if not (self._why_at_once or written.is_exposed):
                self.planned += value.stored_bytes()
                self.escapes.turn_to(backing.fed.name)
                return True
            self._note_forced(value, self._why_at_once or "a loader has the parameter's address")
            self.settle()
            return True

    def run_unwatched(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        watcher = OperationWatcher(self, is_watched=False)
        return watcher.__torch_dispatch__(operation, (), args, kwargs)

    def run(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any], is_watched: bool
    ) -> Any:
        kind = operation.overloadpacket
        if kind in SHAPE_ONLY or (operation.is_view and kind not in UNBOUNDED):
            if kind in SHAPE_ONLY and isinstance(args[0], Deferred):
                args[0].backing.fed.computed_on = True
            return run_on_memory(operation, args, kwargs)
        with self._lock:
            if operation is COPY and isinstance(args[1], Deferred) and _is_ordinary(args[0]):
                if not self.copy(args[0], args[1], is_watched):
                    self._copy_now(args[0], args[1])
                return args[0]
            is_copying = kind in COPYING and isinstance(args[0], Deferred)
            if is_copying and (copy := self._deferred_copy(args[0], kwargs)) is not None:
                return copy
            self._prepare(operation, args, kwargs)
            target = args[0] if kind in OVERWRITING else kwargs.get("out")
            if target is not None and (written := self._writes.of(target)):
                self._note_write(written, Extent.of(target))
            return run_on_memory(operation, args, kwargs)

    def _prepare(
        self, operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Give the arguments the values that they would have by now."""
        is_bounded = operation.namespace == "aten" and operation.overloadpacket not in UNBOUNDED
        name = operation.overloadpacket.__name__
        for key, argument in (*enumerate(args), *kwargs.items()):
            for tensor in tensors_in(argument):
                if not isinstance(tensor, Deferred):
                    self._await(tensor, is_bounded)
                elif key in changed_by(operation):
                    tensor.loaded(f"a loader changes its tensor with {name}")
                elif is_bounded:
                    tensor.backing.fed.computed_on = True
                    self._read_view(tensor, f"a loader computes on its tensor with {name}")
                else:
                    tensor.loaded(f"a loader computes on its tensor with {name}")

    def _await(self, tensor: torch.Tensor, is_bounded: bool = True) -> None:
        written = self._writes.of(tensor)
        if written and written.pending and (not is_bounded or written.awaits(Extent.of(tensor))):
            self.settle()

    def _copy_now(self, target: torch.Tensor, source: Deferred) -> None:
        view, backing, written = source.plain, source.backing, self._writes.of(target)
        if written and not backing.is_copy and written.name.endswith(("weight", "bias")):
            backing.fed.require_exact(view, target, self._quantized)  # Scales may be broadcast.
        self._note_copy(backing, Extent.of(view), written, Extent.of(target))
        if not target.is_meta:
            self._read_view(source, "a loader's copy repeats, converts or scatters values")
        if written:
            self._await(target)
            self._note_write(written, Extent.of(target))
        if written and view.dtype != target.dtype and view.is_floating_point():
            store(backing.fed.name, target, view)
        else:
            COPY(target, view)

    def _deferred_copy(self, source: Deferred, options: Mapping[str, Any]) -> Deferred | None:
        """The result of `clone`, `contiguous` or `to`, if it can be had without the values."""
        view, backing = source.plain, source.backing
        dtype, device = options.get("dtype") or view.dtype, options.get("device") or view.device
        is_ordinary = options.get("layout", torch.strided) in (None, torch.strided)
        if not is_ordinary or options.get("pin_memory") or device.type not in _DEVICES:
            return None
        if not view.numel() or (value := backing.part(source.place, dtype)) is None:
            return None
        layout = options.get("memory_format") or torch.preserve_format
        result = torch.empty_like(view, dtype=dtype, device=device, memory_format=layout)
        order = sorted(range(result.dim()), key=lambda dim: -result.stride()[dim])
        backing.fed.computed_on = True
        copy = Backing(self, backing.fed, permute(value, order), dtype, result.permute(order), True)
        return self._defer(ViewLayout.of(result), copy)

    def _defer(self, view: ViewLayout, backing: Backing) -> Deferred:
        with self._lock:
            self._backings.append(weakref.ref(backing))
        return deferred(view, backing)

    def _read_view(self, tensor: Deferred, reason: str) -> None:
        """Only the view, until reading all would have been as cheap."""
        view, backing = tensor.plain, tensor.backing
        if backing.is_loaded or not view.numel():
            return
        backing.spent += max(view.nbytes, _READ_COST)
        if backing.spent < backing.memory.nbytes:
            value = backing.part(tensor.place, view.dtype)
            if value is not None and (copy := copy_into(backing.fed.name, value, view)):
                return self._read(copy, reason)
        backing.load(reason)

    def _read(self, copy: Copy[LazyTensor], reason: str) -> None:
        stream = self._urgent if copy.tensor.is_cpu else self.stream
        stream.add(copy, 0)
        self._note_forced(copy.source, reason)
        stream.wait()

    def _note_forced(self, value: LazyTensor, reason: str) -> None:
        """Reading ahead fetches other ranks' slices too, so it is for loads that mostly wait."""
        self.forced[reason] += value.stored_bytes()
        self._prefetch.add_following(value, self.forced.total() - self.planned)

    def _note_copy(
        self, backing: Backing, part: Extent, written: Written | None, place: Extent
    ) -> None:
        if written and not backing.is_copy:
            backing.fed.copies.append((part, written.name, place))
        else:
            backing.fed.computed_on = True

    def _note_write(self, written: Written, place: Extent) -> None:
        written.extents.append(place)
        if self.history:
            self.history[-1].written_meanwhile.add(written.name)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    return has_memory(tensor) or tensor.is_meta


def _fills(part: Extent, place: Extent) -> bool:
    """Whether a copy repeats no element. The target may have more dimensions of size 1 in front."""
    return place.shape == (1,) * (len(place.shape) - len(part.shape)) + part.shape
