"""Runs weight loaders that we do not own, with their copies queued in one streaming job."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from shardload import _engine
from shardload.loader.capture.deferred import Deferred
from shardload.loader.capture.operations import Operations
from shardload.loader.capture.records import Writes, has_memory
from shardload.loader.capture.watching import CallWatcher
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.interpreter import old_objects_frozen
from shardload.loader.core.report import LoadReport
from shardload.loader.core.values import LazyTensor
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.moving import mark_written

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

_COMPLAINTS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class CopyRecorder:
    """A `with` block, in which loaders run under `watching` on tensors from `feed`.

    After the block every copy has arrived, `report` has the account, and `reading` has the
    statistics for the caller to check. With `quantized`, packed values may go into floats, because
    the model will apply their scales itself. `samples` is for the `EscapeDetector`.
    """

    def __init__(
        self,
        model: nn.Module,
        reading: ReadContext,
        report: LoadReport,
        poll: Callable[[], None] = lambda: None,
        *,
        ring: "Ring | None" = None,
        quantized: bool = False,
        samples: bool = False,
    ) -> None:
        self._model, self._reading, self.report = model, reading, report
        tensors = dict(model.named_parameters()) | dict(model.named_buffers())
        self.writes = Writes(tensors)
        self._resources = ExitStack()
        self._operations = Operations(
            self.writes, self._resources, reading, poll, ring, quantized, samples
        )
        self.history = self._operations.history
        """The tensors that were handed out so far."""
        # First touch is most of a warm load, and the engine sees only one expert of a stack.
        on_cpu = (tensor for tensor in tensors.values() if has_memory(tensor) and tensor.is_cpu)
        for storage in (tensor.untyped_storage() for tensor in on_cpu):
            _engine.prefer_huge_pages(storage.data_ptr(), storage.nbytes())

    def __enter__(self) -> Self:
        self._resources.enter_context(old_objects_frozen())
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if error is not None:
                self._resources.__exit__(kind, error, traceback)  # The jobs stop unfinished.
                return
            with self._resources:
                self._operations.settle()
                self._read_what_is_kept()
        finally:
            self._let_go()
        self._account()

    def feed(self, name: str, value: LazyTensor) -> torch.Tensor:
        """A whole, contiguous CPU tensor for a loader. Nothing is read yet."""
        return self._operations.feed(name, value)

    def tensors(
        self, values: Iterable[tuple[str, LazyTensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """What an engine's `load_weights` takes."""
        return ((name, self.feed(name, value)) for name, value in values)

    def settle(self) -> None:
        """Wait for the copies so far."""
        self._operations.settle()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run loaders in this block. Their complaints about a tensor become `CheckpointError`.

        Several threads may each have one. A copy on a thread without one is waited for at once.
        """
        try:
            watcher, escapes = CallWatcher(self._operations), self._operations.escapes
            with _without_compiling(), torch.no_grad(), watcher, escapes.posted():
                yield
        except torch.OutOfMemoryError:
            raise
        except _COMPLAINTS as error:
            if isinstance(error, CheckpointError) or not self.history:
                raise
            fed = self.history[-1]
            raise CheckpointError(
                f"the model's loader failed at {quote(fed.name)}, of shape "
                f"{list(fed.value.shape)}, with {quote(error)}; check that the config and the "
                "weights belong together"
            ) from error

    def _read_what_is_kept(self) -> None:
        """A tensor that is still held gets its values, and one in the model becomes ordinary."""
        if self._operations.held():
            gc.collect()  # Garbage is not worth reading.
        for backing in self._operations.held():
            self._operations.load(backing, "a loader keeps its tensor")
        for module in self._model.modules():
            holders: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
            for holder in holders:
                holder.update({k: _ordinary(v) for k, v in holder.items() if type(v) is Deferred})
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            if has_memory(tensor) and _has_no_address(tensor.untyped_storage()):
                raise CheckpointError(
                    f"the data of {quote(name)} was set by native code, to a tensor that was "
                    "not read yet; have the loader call the tensor's data_ptr() first"
                )

    def _let_go(self) -> None:
        for backing in self._operations.held():
            backing.owner = None

    def _account(self) -> None:
        operations, report = self._operations, self.report
        tensors = (*self._model.parameters(), *self._model.buffers())
        mark_written(tensor for tensor in tensors if self.writes.to(tensor))
        report.bytes_read += operations.planned + operations.forced.total()
        report.bytes_unplanned = dict((+operations.forced).most_common())
        report.backends |= operations.stream.backends
        report.backends["read path"] = self._reading.summary()
        report.backends["loaders"] = f"the model's own; {report.describe_planned_share()}"


def _has_no_address(storage: torch.UntypedStorage) -> bool:
    try:
        return storage.nbytes() > 0 and not storage.data_ptr()
    except RuntimeError:  # Some releases of torch refuse to give the null address.
        return True


def _ordinary(tensor: Deferred) -> torch.Tensor:
    tensor.backing.fed.computed_on = True
    attributes = dict(vars(tensor))
    plain: torch.Tensor = attributes.pop("plain")
    del attributes["backing"], attributes["place"]
    if attributes.pop("_is_param", False):
        plain = nn.Parameter(plain, tensor.requires_grad)
    vars(plain).update(attributes)
    return plain


@contextmanager
def _without_compiling() -> Iterator[None]:
    """Compiled code would read and write unseen. If nothing is compiled, spare a slow import."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
