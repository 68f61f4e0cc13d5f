"""The part of `load_model` that runs foreign loaders, and checks what they did."""

import functools
from collections.abc import Callable, Collection, Iterator

import torch
import torch.distributed as dist

from shardload.loader.capture.coverage import cropped
from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.capture.records import in_file_order
from shardload.loader.core.errors import quote
from shardload.loader.core.names import matches
from shardload.loader.plan.entries import ShardId, StateEntry
from shardload.loader.plan.planner import Plan, Target, absent_names
from shardload.loader.transfer.extents import Extent

_STEP_BYTES, _STEP_TENSORS = 16 << 20, 256  # Between two reports of progress.


class ForeignLoaders:
    """They run once the plan has checked all names, allocated, and filled what it can."""

    def __init__(self, plan: Plan, allow_missing: Collection[str]) -> None:
        self._checkpoint, self._allowed = plan.checkpoint, allow_missing
        self._targets = [target for target in plan.targets if target.entries[0].is_foreign]
        self._routes: dict[str, tuple[StateEntry, ShardId]] = {
            name: (target.entries[0], shard_id)
            for target in self._targets
            for shard_id, name in target.sources.items()
        }
        self._order = in_file_order(plan.checkpoint, self._routes)
        self._sizes = {name: plan.checkpoint[name].nbytes for name in self._routes}
        self.nbytes = sum(self._sizes.values())
        """A tensor that is given to a loader counts whole."""
        self.heading = (
            f"{plan.checkpoint.source} does not fit the model; if that is intended, as with "
            "padding, name the parameters in allow_missing"
        )
        self._unfilled: list[Target] = []

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """What they are to fill. Ask only once the parameters have memory."""
        entries = (self._routes[name][0] for name in self._order)
        return {entry.name: _held(entry) for entry in entries}

    def run(self, recorder: CopyRecorder, advance: Callable[[int], None]) -> None:
        values, tensors = self._checkpoint.tensors, self.tensors
        recorder.prefault()
        recorder.expect([values[name] for name in self._order])
        for names, nbytes in self._steps():
            with recorder.watching():
                for name in names:
                    entry, shard_id = self._routes[name]
                    entry.load(tensors[entry.name], recorder.feed(name, values[name]), shard_id)
            advance(nbytes)
        short = [target for target in self._targets if _unwritten_bytes(recorder, target)]
        fed = {each.name: each for each in recorder.history} if short else {}
        for target in short:
            tensor, given = _held(target.entries[0]), [fed[n] for n in target.sources.values()]
            is_explained = recorder.writes.to(tensor) and all(each.used for each in given)
            # An operation such as `add_` on the parameter changes what nothing has filled, too.
            is_misleading = is_explained and not all(each.is_plain for each in given)
            if is_misleading or not recorder.credit_unseen(
                tensor, given, may_equal=not is_explained
            ):
                self._unfilled.append(target)

    def problems(self, ranks: int, recorder: CopyRecorder) -> list[str]:
        unused = {fed.name for fed in recorder.history if not fed.used} if self._unfilled else ()
        return [
            *(
                problem
                for target in self._unfilled
                if not matches(target.name, self._allowed)
                for problem in self._gaps(recorder, target, unused)
            ),
            *self._oversized(ranks, recorder),
        ]

    def _steps(self) -> Iterator[tuple[list[str], int]]:
        names, nbytes = [], 0
        for name in self._order:
            names.append(name)
            nbytes += self._sizes[name]
            if nbytes >= _STEP_BYTES or len(names) == _STEP_TENSORS:
                yield names, nbytes
                names, nbytes = [], 0
        yield names, nbytes

    def _gaps(self, recorder: CopyRecorder, target: Target, unused: Collection[str]) -> list[str]:
        tensor, loader = _held(target.entries[0]), f"the weight loader of {quote(target.name)}"
        if (unwritten := _unwritten_bytes(recorder, target)) == tensor.nbytes:
            return [f"{loader} wrote nothing"]
        if dropped := [name for name in target.sources.values() if name in unused]:
            return [
                f"{loader} left out {quote(n)}" for n in dropped if not matches(n, self._allowed)
            ]
        if absent_names(target.entries[0], target.sources):
            return []
        count = unwritten // tensor.element_size()
        return [f"{loader} left {count:,} of its {tensor.numel():,} elements unwritten"]

    def _oversized(self, size: int, recorder: CopyRecorder) -> list[str]:
        modules = {target.name: target.entries[0].module for target in self._targets}
        ranks = dist.get_world_size() if dist.is_initialized() else None
        if size > 1:
            ranks = size

        def shares(name: str, place: Extent) -> int | None:
            if name not in modules or matches(name, self._allowed):
                return None
            declared = getattr(modules[name], "tp_size", None)
            return declared if isinstance(declared, int) else ranks

        return cropped(recorder.history, shares)


def _held(entry: StateEntry) -> torch.Tensor:
    """The load may have given the module a new tensor, and a loader may replace that."""
    tensor = entry.module._parameters.get(entry.attribute)  # A module's own lookup is slow.
    return getattr(entry.module, entry.attribute) if tensor is None else tensor


def _unwritten_bytes(recorder: CopyRecorder, target: Target) -> int:
    tensor = _held(target.entries[0])
    return 0 if tensor is None else tensor.nbytes - recorder.writes.bytes_in(tensor)
