"""Other weights for a live model: staged in host memory, agreed on by all ranks, then committed."""

import functools
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Unpack

from torch import nn

from shardload.loader.adapters.prepare import Adapters, open_adapters
from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Source
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.core.report import LoadReport
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.opening import OpenOptions
from shardload.loader.pipeline import LoadPipeline, LoadRequest, Progress, ranks_of
from shardload.loader.plan.entries import StateEntries
from shardload.loader.plan.model import with_defaults
from shardload.loader.plan.planner import Plan
from shardload.loader.plan.reloads import (
    among_the_rest,
    attributes_to_follow,
    changed_since,
    made_from,
    only_changed,
    only_given,
    plan_few,
    refuse_untying,
    with_adapters,
    with_only,
)
from shardload.loader.ranks.agreement import Group
from shardload.loader.ranks.checks import fingerprint
from shardload.loader.state import (
    LoadState,
    has_unknown_adapters,
    state_of,
    version_of,
    versions_of,
)
from shardload.loader.storage.sources import refusing_fallbacks
from shardload.loader.storage.tensors import Tensors, is_in_memory
from shardload.loader.transfer.destinations import Destination
from shardload.loader.transfer.packed import packed_apart
from shardload.loader.transfer.staged import Staged


def reload(
    model: Any,
    source: Source | Tensors,
    *,
    adapters: Adapters = (),
    group: Group | None = None,
    force: bool = False,
    partial: bool = False,
    allow_values: Collection[str] | None = None,
    progress: Progress | None = None,
    **options: Unpack[OpenOptions],
) -> LoadReport:
    """Give a loaded model the weights of `source` and `adapters`, at the same addresses.

    All ranks make this call. If it raises, every rank still has its old weights. If only the
    adapters change, only their tensors are read, unless `force` is set. What is read is held twice
    until it returns. `allow_values` is by default that of the last load. The other keywords are
    those of `open_checkpoint`.

    `source` may also be a mapping or an iterable of names and tensors. With `partial`, it need
    not have all weights: the others stay as they are, and so do the adapters.
    """
    return _stage_reload(**locals(), commits_at_once=True).commit()


def stage_reload(
    model: Any,
    source: Source | Tensors,
    *,
    adapters: Adapters = (),
    group: Group | None = None,
    force: bool = False,
    partial: bool = False,
    allow_values: Collection[str] | None = None,
    progress: Progress | None = None,
    **options: Unpack[OpenOptions],
) -> "StagedReload":
    """The part of `reload` that can fail. It succeeds on every rank or on none.

    It writes no parameter, and uses no collective unless the source has DTensors. So it may run on
    a thread beside the model.
    """
    return _stage_reload(**locals(), commits_at_once=False)


def _stage_reload(
    model: Any,
    source: Source | Tensors,
    adapters: Adapters,
    group: Group | None,
    force: bool,
    partial: bool,
    allow_values: Collection[str] | None,
    progress: Progress | None,
    options: OpenOptions,
    commits_at_once: bool,
) -> "StagedReload":
    module = with_defaults(model).loaded_module
    if not isinstance(module, nn.Module):
        raise UsageError(f"a {type(model).__name__} is not a model that can be reloaded")
    old = state_of(module)
    if allow_values is None:
        allow_values = old.allow_values if old else ()
    allowed = old.allow_missing if old else (), allow_values
    request = LoadRequest(source, adapters, options, *allowed, partial, {"force": force})
    pipeline = LoadPipeline(request, module, ranks_of(module, group), progress)
    with ExitStack() as on_failure:
        with pipeline:
            _require_reloadable(pipeline.entries)
            attributes = _open(pipeline, old)
            with gc_paused():
                if partial:
                    plan = _plan_partial(pipeline)
                else:
                    plan = _plan_changes(pipeline, None if force else old)
                with pipeline.report.timing("allocate"):
                    floats, packed = packed_apart(plan.targets, False, None, not force)
                    destinations = [Staged(floats, may_borrow=commits_at_once), *packed]
            for each in destinations:
                on_failure.callback(each.discard)
            pipeline.run(plan, destinations)
        on_failure.pop_all()
    return StagedReload(model, pipeline, plan, destinations, old, {} if partial else attributes)


class StagedReload:
    """Either all ranks commit it, or all discard it."""

    def __init__(
        self,
        model: Any,
        pipeline: LoadPipeline,
        plan: Plan,
        destinations: Sequence[Destination],
        replaces: LoadState | None,
        attributes: dict[str, Any],
    ) -> None:
        self.state, self.report = pipeline.state, pipeline.report
        self.attributes = attributes
        """What the commit sets on the model."""
        self._model, self._pipeline, self._plan = model, pipeline, plan
        self._destinations, self._replaces = destinations, replaces

    def discard(self) -> None:
        """Give the memory back now, whoever still refers to this."""
        destinations, self._destinations = self._destinations, ()
        for each in destinations:
            each.discard()

    def commit(self) -> LoadReport:
        """Copy from memory to memory, while the model is not running."""
        pipeline = self._pipeline
        if not self._destinations:
            raise UsageError("this reload was already committed or discarded; stage it again")
        if state_of(pipeline.model) is not self._replaces:
            raise UsageError("the model was loaded again after this reload was staged")
        try:
            with self.report.timing("commit"):
                pipeline.commit(self._destinations)
        finally:
            self.discard()
        for name, value in self.attributes.items():
            setattr(pipeline.model, name, value)
        if (model := with_defaults(self._model)).load_report is not None:
            model.load_report = self.report
        pipeline.finish(self._plan, self._new_state())
        return self.report

    def _new_state(self) -> LoadState | None:
        """After a partial reload, the last whole one stands for all that was not touched."""
        entries = self._pipeline.entries
        if not self._pipeline.request.partial:
            return replace(self.state, versions=versions_of(entries))
        if (old := self._replaces) is None:
            return None
        written = {target.entries[0].memory for target in self._plan.targets}
        touched = {name for name, entry in entries.by_name.items() if entry.memory in written}
        versions = {name: each for name, each in old.versions.items() if name not in touched}
        return replace(old, versions=versions, allow_values=self.state.allow_values)


def _require_reloadable(entries: StateEntries) -> None:
    for name, entry in entries.by_name.items():
        if entry.is_foreign:
            raise UsageError(
                f"{quote(name)} has a weight_loader of its own, which writes at once, so a failed "
                "reload could not keep the old weights; make it @plannable, or use load_model"
            )
        if entry.tensor.is_meta:
            raise UsageError(f"{quote(name)} has no memory to reload into; use load_model")


@refusing_fallbacks()
def _open(pipeline: LoadPipeline, old: LoadState | None) -> dict[str, Any]:
    """Returns the attributes that the model is to get with the weights."""
    model, entries, request = pipeline.model, pipeline.entries, pipeline.request
    if request.partial:
        if has_unknown_adapters(model):
            raise UsageError(
                "adapters were merged into these weights by the load of another module, or before "
                "they were pickled, so a partial reload would lose them; reload all, or call "
                "reload on the module that was loaded"
            )
        standing = _standing_adapters(open_adapters(request.adapters, request.options), old)
        pipeline.request = replace(request, adapters=standing)
        last = old.unmerged.checkpoint if old else None
        pipeline.open(merging=functools.partial(among_the_rest, entries, last))
    else:
        pipeline.open(merging=functools.partial(with_adapters, entries))
    new, built_from = pipeline.state, old.prepared.config if old else None
    is_bare = pipeline.borrows_config
    with pipeline.report.timing("check"):
        attributes = {} if is_bare else attributes_to_follow(model, new.prepared, built_from)
    if built_from and new.prepared.config is None:
        # Later reloads must still be compared with what the model was built from.
        pipeline.state = replace(new, prepared=replace(new.prepared, config=built_from))
    return attributes


def _standing_adapters(
    given: Sequence[OpenAdapter], old: LoadState | None
) -> Sequence[OpenAdapter]:
    """The other weights keep them, so the given ones get them too."""
    standing = old.adapters if old else ()
    if given and [each.request for each in given] != [each.request for each in standing]:
        raise UsageError(
            "a partial reload keeps the adapters of the last load; to change them, reload all"
        )
    return standing


def _plan_partial(pipeline: LoadPipeline) -> Plan:
    given = pipeline.state.base
    plan = pipeline.check(pipeline.plan(made_from(given, pipeline.adapted())))
    refuse_untying(plan)
    return only_given(plan, given)


def _plan_changes(pipeline: LoadPipeline, old: LoadState | None) -> Plan:
    """A change of adapters alone plans and writes only their tensors. Any other writes all.

    Nothing cheap shows that a parameter is as the last load left it: torch counts no writes
    through `.data`.
    """
    entries, agreement, checkpoint = pipeline.entries, pipeline.agreement, pipeline.adapted()
    # Tensors that were given in memory are gone, and a load hook might ask for them.
    if pipeline.has_source_in_memory or (old and is_in_memory(old.base)):
        old = None
    base = pipeline.state.base
    with pipeline.report.timing("plan"):
        if old and base is not old.base and changed_since(old.base.tensors, base.tensors):
            old = None
    before: Mapping[str, LazyTensor] = {}
    with suppress(CheckpointError):  # A load hook may need values, from files that are gone.
        before = pipeline.adapted(old).tensors if old else {}
    with pipeline.report.timing("plan"):
        versions = old.versions if old else {}
        written = {e for n, e in entries.by_name.items() if versions.get(n) != version_of(e.tensor)}
        swapped = changed_since(before, checkpoint.tensors)
        changed = swapped or checkpoint.tensors
        few = plan_few(checkpoint, changed, before, entries) if swapped and not written else None
    with pipeline.report.timing("check"):
        # Machines have their own copies of the files, so they may differ on what has changed.
        digest = few and (
            fingerprint(with_only(checkpoint, changed)) if agreement.connected else ""
        )
        agreed = all(other == digest for other in agreement.exchange(digest))
    if few and agreed:
        return few
    plan = pipeline.check(pipeline.plan(checkpoint))
    refuse_untying(plan)
    return only_changed(plan, changed, written)
