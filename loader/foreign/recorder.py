"""Records what foreign loaders write, and runs their large copies."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from shardload.loader.core.dtypes import PLAIN_FLOATS, cast_problem, element_of
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.engine.reading import Reading
from shardload.loader.foreign.extents import Extent, union_bytes
from shardload.loader.foreign.feed import FedTensor, TensorFeed, as_stored
from shardload.loader.foreign.first_touch import FirstTouch
from shardload.loader.foreign.value_scan import ValueScanner
from shardload.loader.transfer import open_transfer
from shardload.loader.transfer.compute import is_transposed
from shardload.loader.transfer.overflow import store
from shardload.loader.transfer.pieces import Piece, Transfer

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

LARGE_BYTES = 2 << 20
"""Below this, starting the engine costs more than it saves."""

_aten = torch.ops.aten
_COPY = _aten.copy_.default
# Inference mode passes these on whole. They count as views, yet may copy.
_VIEW_OR_COPY = {_aten.to, _aten.contiguous, _aten.reshape, _aten.flatten}
# Other in-place operations, such as `mul_`, only change values that must be there already.
_OVERWRITING = {
    *(_aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_),
    *(_aten.index_put_, _aten.index_copy_, _aten.scatter_, _aten.masked_scatter_),
}


class WriteRecorder(TorchDispatchMode):
    """Sees every torch operation of this thread, and lets each take effect in program order.

    `tensors` are the model's, by name. With `quantized`, packed values may go into floats,
    because the model will apply their scales itself. Once it is closed, `reading` has the findings
    on all that the loaders used, for the caller to judge.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        reading: Reading,
        poll: Callable[[], None] = lambda: None,
        *,
        ring: "Ring | None" = None,
        quantized: bool = False,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.feed = TensorFeed(reading)
        self.backends: dict[str, str] = {}
        self._reading, self._ring, self._poll, self._quantized = reading, ring, poll, quantized
        self._transfers: dict[torch.device, Transfer] = {}
        self._stack = ExitStack()
        self._writes: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[str, list[Extent]]]
        self._writes = weakref.WeakKeyDictionary()
        for name, tensor in tensors.items():
            if _has_memory(tensor):
                self._writes.setdefault(tensor.untyped_storage(), (name, []))
        # Tensors are fed by name, so this is about the order in which they will be written.
        on_cpu = [t for _, t in sorted(tensors.items()) if _has_memory(t) and t.is_cpu]
        self._stack.callback(FirstTouch(on_cpu).close)
        self._scanner = ValueScanner(self._transfer_to(torch.device("cpu")).job)

    def finish(self, model: torch.nn.Module) -> None:
        """Call it when the loaders are done, before `close`."""
        self._release_files(model)
        self._scanner.finish(self.feed.history)

    def close(self) -> None:
        """Wait for the copies, and free what made them."""
        self._stack.close()
        self._transfers.clear()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Run loaders in this block. Their complaints about a tensor become `CheckpointError`."""
        try:
            with torch.no_grad(), self:
                yield
        except torch.OutOfMemoryError:
            raise
        except _COMPLAINTS as error:
            if isinstance(error, CheckpointError) or not self.feed.history:
                raise
            fed = self.feed.history[-1]
            raise CheckpointError(
                f"the model's loader failed at {quote(fed.name)}, of shape "
                f"{list(fed.value.shape)}, with {quote(error)}; check that the config and the "
                "weights belong together"
            ) from error

    def written_bytes(self, tensor: torch.Tensor) -> int:
        """How much of a model's tensor was written. One that a loader put there counts whole."""
        if not _has_memory(tensor):
            return 0 if tensor.is_meta else tensor.nbytes
        if (record := self._writes.get(tensor.untyped_storage())) is None:
            return tensor.nbytes
        whole = Extent.of(tensor)
        first, stop = whole.start, whole.stop
        near = [extent for extent in record[1] if extent.start < stop]
        if whole in near:
            return whole.nbytes
        near = [extent for extent in near if extent.start >= first or extent.stop > first]
        return union_bytes(near) + union_bytes([whole]) - union_bytes([*near, whole])

    def writes_to(self, tensor: torch.Tensor) -> Sequence[Extent]:
        """Every write to the storage of a model's tensor."""
        record = self._writes.get(tensor.untyped_storage()) if _has_memory(tensor) else None
        return record[1] if record else ()

    def _release_files(self, model: torch.nn.Module) -> None:
        """Give memory of their own to tensors that a loader installed as it got them."""
        copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        for tensor in (*model.parameters(), *model.buffers()):
            if _has_memory(tensor) and (fed := self.feed.origin_of(tensor)) and fed.mapped:
                storage, fed.computed_on = tensor.untyped_storage(), True
                if storage not in copies:
                    copies[storage] = storage.clone()
                place = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = tensor.new_empty(0).set_(copies[storage], *place)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports torch._dynamo, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # A loader may call compiled code.

    def __torch_dispatch__(
        self,
        func: "OpOverload[..., Any]",
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is _COPY and _has_memory(args[0]) and _has_memory(args[1]):
            self._copy(args[0], args[1])
            return args[0]
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not func.is_view or (
            func.overloadpacket in _VIEW_OR_COPY and not _shares_memory(result, args[0])
        ):
            self._note(func, args, kwargs)
        return result

    def _note(
        self, func: "OpOverload[..., Any]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        for argument in (*args, *kwargs.values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if _has_memory(item) and (fed := self.feed.origin_of(item)):
                    fed.computed_on = True
        overwrites = func is _COPY or func.overloadpacket in _OVERWRITING
        if _has_memory(target := args[0] if overwrites else kwargs.get("out")):
            self._record(target)

    def _record(self, target: torch.Tensor) -> str | None:
        """The name of the model's tensor that `target` is a view of, if any."""
        if (record := self._writes.get(target.untyped_storage())) is None:
            return None
        record[1].append(Extent.of(target))
        if self.feed.history:
            self.feed.history[-1].written_meanwhile.add(record[0])
        return record[0]

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        name, fed = self._record(target), self.feed.origin_of(source)
        if fed is None or name is None:
            if fed:
                fed.computed_on = True
            _COPY(target, source)
            return
        if name.endswith(("weight", "bias")):  # Scales are rightly broadcast.
            self._require_exact(fed, source, target)
        fed.copies.append((Extent.of(source), name, Extent.of(target)))
        if source.nbytes >= LARGE_BYTES and self._copy_from_file(fed, source, target):
            return
        self._scanner.add(fed, fed.copies[-1][0], source.dtype)
        if source.dtype != target.dtype and source.is_floating_point():
            store(fed.name, target, source)
        else:
            _COPY(target, source)

    def _require_exact(self, fed: FedTensor, source: torch.Tensor, target: torch.Tensor) -> None:
        if source.numel() < target.numel():
            raise CheckpointError(
                f"{quote(fed.name)} has the shape {list(fed.value.shape)}, and its loader would "
                f"repeat it over {list(target.shape)}; the config and the weights disagree"
            )
        if source.dtype != target.dtype and not self._quantized:
            stored, held = element_of(source.dtype), element_of(target.dtype)
            if held in PLAIN_FLOATS and (problem := cast_problem(stored, held)):
                raise CheckpointError(f"{quote(fed.name)} {problem}")

    def _copy_from_file(self, fed: FedTensor, source: torch.Tensor, target: torch.Tensor) -> bool:
        if target.shape != source.shape or not target.is_contiguous():
            return False
        stored = as_stored(fed, source) if target.is_cpu or target.is_cuda else None
        if stored is None or is_transposed(stored):
            return False
        if cast_problem(stored.element, element_of(target.dtype)):
            return False
        transfer = self._transfer_to(target.device)
        transfer.wait(transfer.start([Piece(fed.name, stored, target, (0,) * target.dim())]))
        self.backends |= transfer.backends
        return True

    def _transfer_to(self, device: torch.device) -> Transfer:
        if device not in self._transfers:
            opening = open_transfer(device, self._reading, lambda _: self._poll(), self._ring)
            self._transfers[device] = self._stack.enter_context(opening)
        return self._transfers[device]


_COMPLAINTS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def _shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return _has_memory(a) and _has_memory(b) and a.untyped_storage() is b.untyped_storage()


def _has_memory(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is an ordinary dense tensor, and no subclass that dispatches for itself."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not value.is_meta
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )
