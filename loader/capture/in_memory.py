"""Taking a sender's tensors: a mapping's are read where they lie, and all others are copied."""

from __future__ import annotations

import bisect
import ctypes
import functools
import hashlib
import itertools
from collections.abc import Collection, Hashable, ItemsView, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.capture.slices import SlicePredictor, kept
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import JsonObject
from shardload.loader.core.dtypes import BY_NAME, element_of
from shardload.loader.core.errors import CheckpointError, UsageError, quote, refuse_if
from shardload.loader.core.tensors import Packed, has_values
from shardload.loader.core.values import LazyTensor, Stored, row_major_strides
from shardload.loader.formats.opening import OpenOptions, open_checkpoint
from shardload.loader.plan.dtensors import is_dtensor
from shardload.loader.plan.entries import StateEntries
from shardload.loader.ranks.agreement import Agreement
from shardload.loader.ranks.checks import require_host_memory
from shardload.loader.ranks.groups import ranks_in
from shardload.loader.storage.tensors import (
    SOURCE,
    NoFolder,
    Placeholder,
    TensorMemory,
    Tensors,
    span_of,
    stored_in,
)
from shardload.loader.transfer.destinations import allocate_like

_HOST = torch.device("cpu")
_SMALL_BYTES = 4 << 20
_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64
_dense_strides = functools.lru_cache(maxsize=256)(row_major_strides)


class Slabs:
    """Of thousands of experts, none would fill a huge page alone. So they share slabs."""

    def __init__(self) -> None:
        self.close()

    def close(self) -> None:
        """The last slab now lasts only as long as the copies in it."""
        self._slab, self._used = torch.empty(0, dtype=torch.uint8, device=_HOST), 0
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    def of(self, block: torch.Tensor) -> torch.Tensor:
        """A contiguous one."""
        size = block.nbytes
        if not 0 < size <= _SMALL_BYTES:
            return allocate_like([block], _HOST)[0].copy_(block.detach())
        if self._used + size > self._slab.nbytes:
            template = torch.empty(_SLAB_BYTES, dtype=torch.uint8, device="meta")
            [self._slab], self._used = allocate_like([template], _HOST), 0
            self._typed = {}
        typed = self._typed.get(dtype := block.dtype)
        if typed is None:
            typed = self._typed[dtype] = self._slab.view(dtype)
        shape = block.shape
        copy = typed.as_strided(shape, _dense_strides(shape), self._used // dtype.itemsize)
        self._used += size + -size % _ALIGNMENT
        if not (block.is_cpu and block.is_contiguous()):
            return copy.copy_(block.detach())
        # torch would wait for all its threads each time, and a trainer may keep their cores busy.
        ctypes.memmove(copy.data_ptr(), block.data_ptr(), size)
        return copy


class Gathering(ExitStack):
    """A collective would hang without one of its ranks, or mix up two tensors of one shape.

    So the ranks first tell each other what comes next. A mesh may have ranks that hold other
    copies of the model, and those get an agreement of their own.
    """

    def __init__(self, agreement: Agreement) -> None:
        super().__init__()
        self._own = agreement
        self._of_meshes: dict[object, Agreement] = {}

    def meet(self, tensor: Any) -> Agreement | None:
        """From now on, the ranks of its mesh learn of a failure. None if they do already."""
        mesh, has_all = tensor.device_mesh, self._own.size >= dist.get_world_size()
        if has_all or mesh in self._of_meshes or not _is_gathered(tensor):
            return None
        self._of_meshes[mesh] = self.enter_context(Agreement(ranks_in(mesh)))
        return self._of_meshes[mesh]

    def whole(self, name: str, tensor: Any) -> Any:
        """On the meta device, or outside its mesh, the result has no values."""
        if not _is_gathered(tensor):
            return torch.empty(0, device="meta") if tensor.is_meta else tensor
        what = f"{name} {tensor.dtype} {list(tensor.shape)} {list(tensor.placements)}"
        self.require_next(what)
        if agreement := self.meet(tensor):
            agreement.require_same({"the next DTensor": what})
        with torch.no_grad():
            whole = tensor.full_tensor()
        return whole.wait() if hasattr(whole, "wait") else whole

    def require_next(self, what: str | None) -> None:
        """None is the end."""
        for agreement in (self._own, *self._of_meshes.values()):
            agreement.require_same({"the next DTensor": what})


def _is_gathered(tensor: Any) -> bool:
    return tensor.device_mesh.get_coordinate() is not None and not tensor.is_meta


_SAMPLES_PER_DIM = 8
_LEFT_OUT = Placeholder.tensor("a tensor that is left out", (), element_of(torch.uint8))
_DTYPES = {getattr(torch, name) for name in BY_NAME if hasattr(torch, name)}


LastLoad = tuple[Checkpoint, JsonObject | None, Collection[str]]
"""A model's last checkpoint as it was stored, its config as prepared, and its `allow_missing`."""


class TensorStream:
    """Make it before anything can fail: the trainer's other ranks would wait for this one."""

    def __init__(
        self, source: Tensors, options: OpenOptions, agreement: Agreement, resources: ExitStack
    ) -> None:
        if not isinstance(source, Iterable) or isinstance(source, bytes | torch.Tensor | nn.Module):
            raise UsageError(
                f"a {type(source).__name__} is not a source; give a path, a Hub id, a checkpoint, "
                "or names with tensors, such as a model's state_dict()"
            )
        self._source, self._options = source, options
        self.agreement, self.resources = agreement, resources
        self.gathering = resources.enter_context(Gathering(agreement))
        if isinstance(source, dict | list | tuple | ItemsView):  # Others may run the sender's code.
            for name, tensor in filter(_is_pair, _items_of(source)):
                if is_dtensor(tensor) and _selected_name(name, options) is not None:
                    self.gathering.meet(tensor)

    def receive(
        self,
        model: nn.Module,
        entries: StateEntries,
        adapters: Sequence[OpenAdapter],
        last: LastLoad | None,
        partial: bool,
    ) -> Checkpoint:
        """All ranks make this call. The checkpoint can be read until `resources` is closed."""
        source = self._source
        needed = 0 if partial or not _is_copied(source) else _plain_bytes(entries)
        require_host_memory(needed, self.agreement, "receiving the tensors", lambda *_: "free some")
        base, config, allow_missing = last or (None, None, ())
        receiver = _Receiver(
            self, entries, SlicePredictor(model, entries, base, allow_missing, adapters)
        )
        with self.gathering:
            # Nothing is refused before the end: the other ranks may be in the sender's collectives.
            for item in _items_of(source):
                receiver.take(item, self._options, stays=isinstance(source, Mapping))
                del item  # The sender may free it before it makes the next.
            self.gathering.require_next(None)
        refuse_if(receiver.problems, f"{SOURCE} cannot be read")
        self.agreement.require_same(receiver.samples)
        # Tensors come without a config, and it says how they are tied and quantized.
        config = _config_of(model) if base is None else base.config or config
        return _checkpoint(receiver.tensors, config)


def _items_of(source: Tensors) -> Iterable[Any]:
    if isinstance(source, Mapping):  # The ranks must gather in one order.
        return sorted(source.items(), key=lambda item: str(item[0]))
    return source


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def _is_copied(source: Tensors) -> bool:
    """Going by one tensor of a mapping."""
    if not isinstance(source, Mapping):
        return True
    first = next(iter(source.values()), None)
    return is_dtensor(first) or not getattr(first, "is_cpu", True)


def _plain_bytes(entries: StateEntries) -> int:
    """About as much as the rank's slices, whose dtypes are not known yet."""
    tensors = (tied[0].tensor for tied in entries.ties())
    return sum(tensor.nbytes for tensor in tensors if not isinstance(tensor, Packed))


def _checkpoint(tensors: Mapping[str, LazyTensor], config: JsonObject | None) -> Checkpoint:
    return Checkpoint(tensors, SOURCE, NoFolder(), (), config)


def _config_of(model: nn.Module) -> JsonObject | None:
    to_dict = getattr(getattr(model, "config", None), "to_dict", None)
    return to_dict() if to_dict else None


class _Receiver:
    def __init__(
        self, stream: TensorStream, entries: StateEntries, predictor: SlicePredictor
    ) -> None:
        self._stream, self._predictor, self._model_memory = stream, predictor, _Addresses(entries)
        self._lent: dict[Hashable, Stored] = {}
        self.tensors: dict[str, LazyTensor] = {}
        self.samples: dict[str, str] = {}
        self.problems: list[str] = []
        self._gathering, self._copies = stream.gathering, Slabs()
        self._held: list[TensorMemory] = []
        stream.resources.callback(_release, self._held)
        stream.resources.callback(self._copies.close)

    def take(self, item: Any, options: OpenOptions, stays: bool) -> None:
        """With `stays`, the tensor keeps its values until the load ends."""
        if not _is_pair(item):
            self.problems.append(f"a {type(item).__name__} is not a pair of a name and a tensor")
            return
        name, tensor = item
        if name in self.tensors:
            self.problems.append(f"{quote(name)} is given twice; drop one")
        self.tensors[name] = _LEFT_OUT
        if (selected := _selected_name(name, options)) is None:
            return
        if is_dtensor(tensor):
            tensor, stays = self._gathering.whole(name, tensor), False
        if problem := _problem(tensor):
            self.problems.append(f"{quote(name)} {problem}")
            return
        tensor = tensor.resolve_conj().resolve_neg()
        if self._stream.agreement.connected:
            self.samples[f"the tensor {quote(name)}"] = _sample(tensor)
        if stays and tensor.is_cpu and not self._model_memory.overlaps(tensor):
            view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if view not in self._lent:  # Tied names become one tensor, as in a torch file.
                self._lent[view] = self._holding(tensor, is_own=False)
            self.tensors[name] = self._lent[view]
        else:
            boxes = self._predictor.boxes(selected, tensor)
            self.tensors[name] = kept(name, tensor, boxes, self._copy)

    def _copy(self, block: torch.Tensor) -> Stored:
        return self._holding(self._copies.of(block), is_own=True)

    def _holding(self, tensor: torch.Tensor, is_own: bool) -> Stored:
        value = stored_in(tensor, is_own)
        self._held.append(cast(TensorMemory, value.file))
        return value


def _release(held: Iterable[TensorMemory]) -> None:
    for memory in held:
        memory.storage = None


def _selected_name(name: str, options: OpenOptions) -> str | None:
    """What `prefix` makes of it, or None if that or `ignore` leaves it out."""
    prefix, ignore = options.get("prefix"), options.get("ignore")
    if not (prefix or ignore):
        return name
    with suppress(CheckpointError):
        alone = open_checkpoint(_checkpoint({name: _LEFT_OUT}, None), prefix=prefix, ignore=ignore)
        return next(iter(alone), None)
    return None


def _problem(tensor: object) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"is a {type(tensor).__name__}, not a tensor; leave it out with ignore="
    if not has_values(tensor):
        kind = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__}"
        return f"is {kind}, with no dense values in this rank's memory; give an ordinary tensor"
    if tensor.dtype not in _DTYPES:
        return f"has the dtype {tensor.dtype}, which is not supported"
    return None


def _sample(tensor: torch.Tensor) -> str:
    """As with files, a few values tell whether all ranks were given the same."""
    few = tensor.detach()[
        tuple(slice(0, n, max(1, n // _SAMPLES_PER_DIM)) for n in tensor.shape[:3])
    ]
    values = torch.empty(few.shape, dtype=few.dtype, device=_HOST).copy_(few).reshape(-1)
    digest = hashlib.sha256(values.view(torch.uint8).numpy().tobytes()).hexdigest()[:12]
    return f"{element_of(tensor.dtype).name} {list(tensor.shape)} with values like {digest}"


class _Addresses:
    """The model's own memory, which a load overwrites while it reads."""

    def __init__(self, entries: StateEntries) -> None:
        held = (e.tensor for e in entries.by_name.values() if not isinstance(e.tensor, Packed))
        spans = sorted((t.data_ptr(), t.data_ptr() + span_of(t)) for t in held if t.is_cpu)
        self._starts = [start for start, _ in spans]
        self._reach = list(itertools.accumulate((stop for _, stop in spans), max, initial=0))

    def overlaps(self, tensor: torch.Tensor) -> bool:
        start = tensor.data_ptr()
        return self._reach[bisect.bisect_left(self._starts, start + span_of(tensor))] > start
