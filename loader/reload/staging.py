"""The steps of a reload."""

import dataclasses
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import nn

from shardload.loader.context.changes import take_stamps
from shardload.loader.context.lifetime import Load, Progress, ranks_of, start_load
from shardload.loader.context.provenance import PROVENANCES, Provenance
from shardload.loader.context.value_check import value_check
from shardload.loader.core.copies import Copy
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.patterns import as_patterns
from shardload.loader.core.report import LoadReport
from shardload.loader.damage import ValueCheck
from shardload.loader.formats import OpenOptions, Source
from shardload.loader.load import move_steps
from shardload.loader.packed import Packing, is_packed
from shardload.loader.planning.allocation import allocate
from shardload.loader.planning.declarations import undo_rescaling
from shardload.loader.planning.entries import StateEntries, StateEntry, find_entries
from shardload.loader.planning.hooks import run_post_hooks
from shardload.loader.planning.model import with_defaults
from shardload.loader.planning.plan import Target
from shardload.loader.prepare import Adapters
from shardload.loader.ranks.agreement import Ranks
from shardload.loader.ranks.memory_check import require_host_memory
from shardload.loader.received import Sender, Tensors, sender_or_files
from shardload.loader.reload.commit import Reserves, reserve_for, write_block
from shardload.loader.reload.config import attributes_to_follow
from shardload.loader.reload.in_place import InPlace
from shardload.loader.reload.origin import open_origin
from shardload.loader.reload.partial import plan_partial
from shardload.loader.reload.plan import Rewrite, plan_rewrites
from shardload.loader.transfer.memory import allocate_like

_HOST = torch.device("cpu")


def reload(
    model: Any,
    source: Source | Tensors,
    *,
    adapters: Adapters = (),
    group: Ranks | None = None,
    force: bool = False,
    partial: bool = False,
    allow_values: Collection[str] | None = None,
    progress: Progress | None = None,
    **options: Unpack[OpenOptions],
) -> LoadReport:
    """Give a loaded model the weights of `source` and `adapters`, at the same addresses.

    All ranks make this call. If it raises, every rank still has its old weights. Only tensors
    that differ from the last load are read, unless `force` is set, and they are held twice until
    it returns. `allow_values` is by default that of the last load. The other keywords are those
    of `open_checkpoint`.

    `source` may also be a mapping or an iterable of names and tensors. With `partial`, it need
    not have all weights: the others stay as they are, and so do the adapters.
    """
    return _stage_reload(**locals(), commits_at_once=True).commit()


def stage_reload(
    model: Any,
    source: Source | Tensors,
    *,
    adapters: Adapters = (),
    group: Ranks | None = None,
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
    group: Ranks | None,
    force: bool,
    partial: bool,
    allow_values: Collection[str] | None,
    progress: Progress | None,
    options: OpenOptions,
    commits_at_once: bool,
) -> "StagedReload":
    arguments = dict(locals())
    del arguments["commits_at_once"]
    module = with_defaults(model).loaded_module
    if not isinstance(module, nn.Module):
        raise UsageError(f"a {type(model).__name__} is not a model that can be reloaded")
    with start_load(group or ranks_of(module), progress) as load:
        given = sender_or_files(load, source, options)
        entries, old = _reloadable_entries(module), PROVENANCES.get(module)
        in_memory = isinstance(given, Sender)
        with load.report.timing("check"):
            load.require_same_arguments(arguments | {"a source in memory": in_memory})
        with load.report.timing("open"):
            new = open_origin(load, given, adapters, options, module, entries, old, partial)
        if allow_values is not None:
            new = dataclasses.replace(new, allow_values=as_patterns(allow_values))
        with load.report.timing("check"):
            load.require_same_model(module, new.prepared)
            built_from = old.prepared.config if old else None
            is_bare = not options.get("config") if in_memory else partial and not new.base.config
            attributes = {} if is_bare else attributes_to_follow(module, new.prepared, built_from)
        if built_from and new.prepared.config is None:
            # Bare weights: later reloads must still be compared with what the model was built from.
            prepared = dataclasses.replace(new.prepared, config=built_from)
            new = dataclasses.replace(new, prepared=prepared)
        if partial:
            rewrites = plan_partial(load, module, entries, new)
        else:
            comparable = None if force or in_memory else old
            rewrites = plan_rewrites(load, module, entries, comparable, new)
        check = value_check(module, entries, new)
        in_place = InPlace()
        others = in_place.take(rewrites, may_borrow=commits_at_once) if in_memory else rewrites
        copies, packing = _stage(load, others, check, force)
        with load.report.timing("check"):
            in_place.check(load, check)
        reserves = reserve_for(block for block, _ in copies)
        load.agree(check)
    written = {entry for entry, _ in rewrites}
    load.report.device = ", ".join(sorted({str(e.tensor.device) for e in written})) or "cpu"
    touched = {entry.memory for entry in written} if partial else None
    staged = {} if partial else attributes, copies, in_place, reserves, packing, touched
    return StagedReload(new, load.report, model, module, entries, old, *staged)


@dataclass
class StagedReload:
    """Either all ranks commit it, or all discard it."""

    origin: Provenance
    report: LoadReport
    _model: Any
    _module: nn.Module
    _entries: StateEntries
    _replaces: Provenance | None
    attributes: dict[str, Any]
    """What the commit sets on the model."""
    _copies: list[tuple[torch.Tensor, torch.Tensor]]
    """Each block of a parameter, with its new values."""
    _in_place: InPlace
    _reserves: Reserves
    _packing: Packing
    _touched: set[Hashable] | None
    """The memory that a partial reload writes to."""
    _spent: bool = False

    def discard(self) -> None:
        """Give the memory back now, whoever still refers to this."""
        self._copies, self._in_place, self._reserves = [], InPlace(), {}
        self._packing, self._spent = Packing(), True

    def commit(self) -> LoadReport:
        """Copy from memory to memory, while the model is not running."""
        if self._spent:
            raise UsageError("this reload was already committed or discarded; stage it again")
        if PROVENANCES.get(self._module) is not self._replaces:
            raise UsageError("the model was loaded again after this reload was staged")
        # If this is interrupted, the next reload reads everything.
        PROVENANCES.pop(self._module, None)
        undo_rescaling(self._module)
        copies, reserves, packing = self._copies, self._reserves, self._packing
        in_place = self._in_place
        self.discard()
        with self.report.timing("commit"), torch.inference_mode():
            in_place.commit()
            while copies:
                write_block(*copies.pop(), reserves)
            packing.install()
        for name, value in self.attributes.items():
            setattr(self._module, name, value)
        if record := self._record():
            PROVENANCES[self._module] = record
        if (model := with_defaults(self._model)).load_report is not None:
            model.load_report = self.report
        run_post_hooks(self._module, self._entries, self.origin.allow_missing)
        return self.report

    def _record(self) -> Provenance | None:
        """After a partial reload, the last whole one stands for all that was not touched."""
        if self._touched is None:
            return dataclasses.replace(self.origin, stamps=take_stamps(self._entries))
        if (old := self._replaces) is None:
            return None
        touched = {n for n, entry in self._entries.by_name.items() if entry.memory in self._touched}
        stamps = {name: stamp for name, stamp in old.stamps.items() if name not in touched}
        return dataclasses.replace(old, stamps=stamps, allow_values=self.origin.allow_values)


def _reloadable_entries(model: nn.Module) -> StateEntries:
    entries = find_entries(model)
    for name, entry in entries.by_name.items():
        if entry.is_foreign:
            raise UsageError(
                f"{quote(name)} has a weight_loader of its own, which writes at once, so a failed "
                "reload could not keep the old weights; make it @plannable, or use load_model"
            )
        if entry.tensor.is_meta:
            raise UsageError(f"{quote(name)} has no memory to reload into; use load_model")
    return entries


def _stage(
    load: Load, rewrites: list[Rewrite], check: ValueCheck, force: bool
) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], Packing]:
    """Read each step into a tensor of its own: one expert costs one expert's memory.

    The new parts of packed parameters are read to where they will stay.
    """
    with load.report.timing("allocate"):
        packed: dict[StateEntry, Target] = {}
        plain, blocks = [], []
        for entry, step in rewrites:
            if is_packed(entry.tensor):
                packed.setdefault(entry, Target([entry], {}, [])).steps.append(step)
            else:
                blocks.append(Copy(step.name, step.source, entry.tensor, step.start).view())
                plain.append(Target([entry], {}, [step._replace(start=(0,) * blocks[-1].dim())]))
        packing = Packing.of(packed.values(), keep_equal=not force)
        device = next((entry.tensor.device for entry in packed), _HOST)
        beside = [t.entries[0].tensor for t in packing.operands] if device == _HOST else []
        require_host_memory(sum(t.nbytes for t in (*blocks, *beside)), load.agreement)
        staged = allocate_like(blocks, _HOST)
        tensors = dict(zip(plain, staged, strict=True)) | allocate(packing.operands, device, None)
    move_steps(load, tensors, check)
    packing.take(tensors, check.allowed)
    return list(zip(blocks, staged, strict=True)), packing
