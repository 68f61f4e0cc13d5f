"""The steps of a reload."""

import dataclasses
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import nn

from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.context.changes import Opening, take_stamps
from shardload.loader.context.lifetime import Load, Progress, ranks_of, start_load
from shardload.loader.context.provenance import PROVENANCES, Provenance
from shardload.loader.context.value_check import value_check
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.names import is_head
from shardload.loader.core.patterns import as_patterns
from shardload.loader.core.report import LoadReport
from shardload.loader.core.surgery import derived
from shardload.loader.damage import ValueCheck
from shardload.loader.formats import OpenOptions, Source, open_checkpoint
from shardload.loader.load import move_steps
from shardload.loader.packed import Packing, is_packed
from shardload.loader.planning.allocation import allocate
from shardload.loader.planning.entries import StateEntries, StateEntry, find_entries
from shardload.loader.planning.hooks import run_post_hooks
from shardload.loader.planning.model import in_layout_of, with_defaults
from shardload.loader.planning.plan import Target
from shardload.loader.prepare import Adapters, open_adapters, prepare
from shardload.loader.quantized import holds_quantized
from shardload.loader.ranks.agreement import Ranks
from shardload.loader.ranks.memory_check import require_host_memory
from shardload.loader.reload.commit import Reserves, reserve_for, write_block
from shardload.loader.reload.config import attributes_to_follow
from shardload.loader.reload.plan import Rewrite, plan_rewrites
from shardload.loader.sources.fallback import refusing_fallbacks
from shardload.loader.transfer import Piece
from shardload.loader.transfer.memory import allocate_like

_HOST = torch.device("cpu")


def reload(
    model: Any,
    source: Source,
    *,
    adapters: Adapters = (),
    group: Ranks | None = None,
    force: bool = False,
    allow_values: Collection[str] | None = None,
    progress: Progress | None = None,
    **options: Unpack[OpenOptions],
) -> LoadReport:
    """Give a loaded model the weights of `source` and `adapters`, at the same addresses.

    All ranks make this call. If it raises, every rank still has its old weights. Only tensors
    that differ from the last load are read, unless `force` is set, and they are held twice until
    it returns. `allow_values` is by default that of the last load. The other keywords are those
    of `open_checkpoint`.
    """
    return stage_reload(
        model,
        source,
        adapters=adapters,
        group=group,
        force=force,
        allow_values=allow_values,
        progress=progress,
        **options,
    ).commit()


def stage_reload(
    model: Any,
    source: Source,
    *,
    adapters: Adapters = (),
    group: Ranks | None = None,
    force: bool = False,
    allow_values: Collection[str] | None = None,
    progress: Progress | None = None,
    **options: Unpack[OpenOptions],
) -> "StagedReload":
    """The part of `reload` that can fail. It succeeds on every rank or on none.

    It writes no parameter and uses no collective, so it may run on a thread beside the model.
    """
    arguments = dict(locals())
    module = with_defaults(model).loaded_module
    if not isinstance(module, nn.Module):
        raise UsageError(f"a {type(model).__name__} is not a model that can be reloaded")
    with start_load(group or ranks_of(module), progress) as load:
        entries, old = _reloadable_entries(module), PROVENANCES.get(module)
        with load.report.timing("open"):
            new = _open(source, adapters, options, module, entries, old)
        if allow_values is not None:
            new = dataclasses.replace(new, allow_values=as_patterns(allow_values))
        with load.report.timing("check"):
            load.require_same_arguments(arguments)
            load.require_same_model(module, new.prepared)
            built_from = old.prepared.config if old else None
            attributes = attributes_to_follow(module, new.prepared, built_from)
        if built_from and new.prepared.config is None:
            # Bare weights: later reloads must still be compared with what the model was built from.
            prepared = dataclasses.replace(new.prepared, config=built_from)
            new = dataclasses.replace(new, prepared=prepared)
        rewrites = plan_rewrites(load, module, entries, None if force else old, new)
        check = value_check(module, entries, new)
        copies, packing = _stage(load, rewrites, check, force)
        reserves = reserve_for(block for block, _ in copies)
        load.agree(check)
    staged = attributes, copies, reserves, packing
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
    _reserves: Reserves
    _packing: Packing
    _spent: bool = False

    def discard(self) -> None:
        """Give the memory back now, whoever still refers to this."""
        self._copies, self._reserves, self._packing, self._spent = [], {}, Packing(), True

    def commit(self) -> LoadReport:
        """Copy from memory to memory, while the model is not running."""
        if self._spent:
            raise UsageError("this reload was already committed or discarded; stage it again")
        if PROVENANCES.get(self._module) is not self._replaces:
            raise UsageError("the model was loaded again after this reload was staged")
        # If this is interrupted, the next reload reads everything.
        PROVENANCES.pop(self._module, None)
        copies, reserves, packing = self._copies, self._reserves, self._packing
        self.discard()
        with self.report.timing("commit"), torch.inference_mode():
            while copies:
                write_block(*copies.pop(), reserves)
            packing.install()
        for name, value in self.attributes.items():
            setattr(self._module, name, value)
        PROVENANCES[self._module] = dataclasses.replace(
            self.origin, stamps=take_stamps(self._entries)
        )
        if (model := with_defaults(self._model)).load_report is not None:
            model.load_report = self.report
        run_post_hooks(self._module, self._entries, self.origin.allow_missing)
        return self.report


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


@refusing_fallbacks()
def _open(
    source: Source,
    adapters: Adapters,
    options: OpenOptions,
    model: nn.Module,
    entries: StateEntries,
    old: Provenance | None,
) -> Provenance:
    opening: Opening | None
    if old and old.opening and old.opening.repeats(source, options, old.base):
        base, opening = old.base, old.opening
    else:
        base = open_checkpoint(source, **options)
        opening = Opening.of(source, options, base)
    opened = open_adapters(adapters, options)
    dequantize, layout = (
        not holds_quantized(entries.by_name),
        functools.partial(in_layout_of, model),
    )
    prepared = prepare(base, opened, dequantize=dequantize, layout=layout)
    allowed = (old.allow_missing, old.allow_values) if old else ((), ())
    return Provenance(base, opened, _with_own_head(prepared, entries), opening, *allowed)


def _with_own_head(checkpoint: Checkpoint, entries: StateEntries) -> Checkpoint:
    """A head that an adapter has untied keeps its memory, so a tied table must fill both."""
    heads = [
        group[0].name for group in entries.ties() if len(group) == 1 and is_head(group[0].name)
    ]
    if all(name in checkpoint for name in heads):
        return checkpoint
    tie = find_tie(checkpoint)
    if tie is None or tie.head not in heads:
        return checkpoint
    return derived(checkpoint, {tie.head: tie.stored, **checkpoint.tensors})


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
                blocks.append(Piece(step.name, step.source, entry.tensor, step.start).view())
                plain.append(Target([entry], {}, [step._replace(start=(0,) * blocks[-1].dim())]))
        packing = Packing.of(packed.values(), keep_equal=not force)
        device = next((entry.tensor.device for entry in packed), _HOST)
        beside = [t.entries[0].tensor for t in packing.operands] if device == _HOST else []
        require_host_memory(sum(t.nbytes for t in (*blocks, *beside)), load.agreement)
        staged = allocate_like(blocks, _HOST)
        tensors = dict(zip(plain, staged, strict=True)) | allocate(packing.operands, device, None)
    move_steps(load, tensors, check)
    packing.take(tensors, check.allowed)
    devices = {str(entry.tensor.device) for entry, _ in rewrites}
    load.report.device = ", ".join(sorted(devices)) or "cpu"
    return list(zip(blocks, staged, strict=True)), packing
