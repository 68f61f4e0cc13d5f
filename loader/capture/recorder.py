"""Runs weight loaders that we do not own, with the engine doing their copies."""

import gc
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from shardload.loader.capture.deferred import UNREAD, Deferred
from shardload.loader.capture.mapped import WINDOW_BYTES
from shardload.loader.capture.modes import CallMode
from shardload.loader.capture.operations import Operations
from shardload.loader.capture.records import FedTensor, Writes, has_memory
from shardload.loader.capture.transfers import Transfers
from shardload.loader.core.copies import Copy
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.interpreter import old_objects_frozen
from shardload.loader.core.report import LoadReport
from shardload.loader.core.tensors import modules_of
from shardload.loader.core.values import LazyTensor
from shardload.loader.core.views import files_of
from shardload.loader.storage.prefetch import Prefetch
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.storage.remote_file import is_remote
from shardload.loader.transfer.extents import Extent
from shardload.loader.transfer.moving import mark_written

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

_NEEDED_SHARE = 0.75
_NO_ADDRESS = re.compile("access data pointer|data is not allocated")  # In torch's words.
_COMPLAINTS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class CopyRecorder:
    """A `with` block, in which loaders run under `watching` on tensors from `feed`.

    After the block `report` has the account, and `reading` has the statistics for the caller to
    check. With `quantized`, packed values may go into floats, because the model will apply their
    scales itself. Writes are noted for `targets`, by default all of the model's tensors.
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
        targets: Iterable[tuple[str, torch.Tensor]] | None = None,
    ) -> None:
        self._model, self._reading, self.report = model, reading, report
        self._resources = ExitStack()
        self._transfers = Transfers(self._resources, reading, poll, ring)
        with torch._C.DisableTorchFunction():
            self._given = {name: tensor for name, tensor in targets or () if has_memory(tensor)}
            self.writes = Writes(self._targets().items())
        self._operations = Operations(self.writes, self._transfers, quantized)
        self._mode = CallMode(self._operations)
        self.history = self._operations.history
        """The tensors that were handed out so far."""
        self.derived: list[tuple[Iterable[tuple[str, LazyTensor]], str]] = []
        """Those that were copied without a loader, with the model's tensor that they went to."""
        self._offered = self._next_look = 0
        self._prefetch: Prefetch | None = None

    def __enter__(self) -> Self:
        self._resources.enter_context(old_objects_frozen())
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._operations.mapped.close()
        try:
            if error is not None:
                self._resources.__exit__(kind, error, traceback)  # The jobs stop unfinished.
                return
            with self._resources:
                self._transfers.require_sound()
                self._read_what_is_kept()
        finally:
            for backing in self._operations.backings:
                backing.owner = None
        self._account()

    def prefault(self) -> None:
        """For a load that will fill all targets, in about their order."""
        with torch._C.DisableTorchFunction():
            self._transfers.prefault(tensor for tensor in self._targets().values() if tensor.is_cpu)

    def expect(self, values: Collection[LazyTensor], in_order: Iterable[LazyTensor] = ()) -> None:
        """Fetch ahead those that lie in a store. They are used as they come, or `in_order`."""
        if any(map(is_remote, files_of(values))):
            from shardload.loader.storage.read_ahead import reading_ahead

            ranks = self._reading.local_world_size
            self._resources.enter_context(reading_ahead(in_order or values, ranks))

    def feed(self, name: str, value: LazyTensor) -> torch.Tensor:
        """A whole, contiguous CPU tensor for a loader. Nothing is read yet."""
        if self._offered >= self._next_look:
            self._read_ahead(value)
        with torch._C.DisableTorchFunction():
            tensor = self._operations.feed(name, value)
            self._offered += tensor.nbytes
        return tensor

    def tensors(
        self, values: Iterable[tuple[str, LazyTensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """What an engine's `load_weights` takes."""
        return ((name, self.feed(name, value)) for name, value in values)

    def run(self, copies: list[Copy[LazyTensor]]) -> None:
        """Copies that no loader was asked for. See `note_derived`."""
        self._operations.run_copies(copies)

    def note_derived(
        self, values: Iterable[tuple[str, LazyTensor]], param: torch.Tensor, places: list[Extent]
    ) -> None:
        if written := self.writes.of(param):
            written.extents += places
            self.derived.append((values, written.name))

    def credit_unseen(
        self, tensor: torch.Tensor, given: Sequence[FedTensor], *, may_equal: bool
    ) -> bool:
        """Count it as written, if code that we do not see has filled it from the `given` ones."""
        values = [fed.value for fed in given] if may_equal else ()
        if not (written := self.writes.of(tensor)):
            return False
        if not self.writes.shows_unseen_writes(tensor, values):
            return False
        written.extents.append(Extent.of(tensor))
        for fed in [fed for fed in given if not fed.used] or given:
            fed.computed_on = True
            fed.written_meanwhile.append(written.name)
            self._operations.inspect(fed, "a loader uses another thread or native code")
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run loaders in this block. Their complaints about a tensor become `CheckpointError`.

        Several threads may each have one. On a thread without one, torch does the copies.
        """
        try:
            with _without_compiling(), torch.no_grad(), self._mode:
                yield
        except torch.OutOfMemoryError:
            raise
        except _COMPLAINTS as error:
            if isinstance(error, CheckpointError) or not self.history:
                raise
            fed = self.history[-1]
            if not fed.is_mapped and _NO_ADDRESS.search(str(error)):
                raise CheckpointError(f"native code got {quote(fed.name)}, {UNREAD}") from error
            raise CheckpointError(
                f"the model's loader failed at {quote(fed.name)}, of shape "
                f"{list(fed.value.shape)}, with {quote(error)}; check that the config and the "
                "weights belong together"
            ) from error

    def _targets(self) -> dict[str, torch.Tensor]:
        """The model's are not held: an engine may free one, and `swap_tensors` bars weakrefs."""
        every = itertools.chain(self._model.named_parameters(), self._model.named_buffers())
        return self._given or {name: tensor for name, tensor in every if has_memory(tensor)}

    def _read_ahead(self, value: LazyTensor) -> None:
        """That takes whole tensors, so it is for a machine whose ranks need most of each."""
        self._next_look = self._offered + WINDOW_BYTES
        taken = self._operations.planned + self._operations.unplanned.total()
        ranks = self._reading.local_world_size
        if taken * ranks > _NEEDED_SHARE * self._offered:
            self._prefetch = self._prefetch or self._resources.enter_context(Prefetch())
            self._prefetch.add_following(value)

    def _read_what_is_kept(self) -> None:
        """A tensor that is still held gets its values, in memory of its own."""
        operations, kept = self._operations, defaultdict(list)
        if operations.mapped.held() or operations.backings:
            gc.collect()  # Garbage is not worth reading.
        for _, fed, value, window in operations.mapped.held():
            operations.inspect(fed, "a loader keeps its tensor")
            kept[window].append(value)
        for window, values in kept.items():
            window.detach(values)
        for backing in list(operations.backings):
            operations.load(backing, "a loader keeps its tensor")
        if kept or operations.has_deferred:
            self._make_ordinary()

    def _make_ordinary(self) -> None:
        for module in modules_of(self._model):
            holders: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
            for holder in holders:
                holder.update({k: _ordinary(v) for k, v in holder.items() if type(v) is Deferred})
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            if _has_no_address(tensor):
                raise CheckpointError(
                    f"the data of {quote(name)} was set by native code, to {UNREAD}"
                )
            if fed := self._operations.fed_of(tensor):
                fed.computed_on = True

    def _account(self) -> None:
        operations, report = self._operations, self.report
        mark_written(self._targets().values())
        report.bytes_read += operations.planned + operations.unplanned.total()
        report.bytes_unplanned = dict((+operations.unplanned).most_common())
        report.backends |= self._transfers.backends
        report.backends["read path"] = self._reading.summary()
        report.backends["loaders"] = f"the model's own; {report.describe_planned_share()}"


def _has_no_address(tensor: torch.Tensor) -> bool:
    try:
        return has_memory(tensor) and not tensor.data_ptr() and tensor.numel() > 0
    except RuntimeError:
        return True


def _ordinary(tensor: Deferred) -> torch.Tensor:
    tensor.backing.fed.computed_on = True
    attributes = dict(vars(tensor))
    plain: torch.Tensor = attributes.pop("plain")
    del attributes["backing"]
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
