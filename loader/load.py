"""The steps of one load: open, plan, check, allocate, move, agree."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Unpack

import torch
from torch import nn

from shardload.loader.context.changes import take_stamps
from shardload.loader.context.lifetime import Load, Progress, ranks_of, start_load
from shardload.loader.context.provenance import PROVENANCES, Provenance
from shardload.loader.context.room import require_room_on_host
from shardload.loader.context.value_check import value_check
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.copies import Copy
from shardload.loader.core.report import LoadReport
from shardload.loader.damage import ValueCheck
from shardload.loader.foreign.loaders import ForeignLoaders, with_stand_ins
from shardload.loader.formats import OpenOptions, Source
from shardload.loader.packed import Packing, Quantized, can_be_packed, is_packed, keeps_packed
from shardload.loader.planning.allocation import allocate, device_of, install
from shardload.loader.planning.declarations import undo_rescaling
from shardload.loader.planning.entries import StateEntries, find_entries
from shardload.loader.planning.hooks import run_post_hooks
from shardload.loader.planning.model import in_layout_of, with_defaults
from shardload.loader.planning.plan import Plan, Target, make_plan
from shardload.loader.planning.shares import bytes_by_split
from shardload.loader.planning.ties import find_differences, settle_ties
from shardload.loader.prepare import Adapters, open_adapters
from shardload.loader.quantized import holds_quantized
from shardload.loader.ranks.agreement import Ranks
from shardload.loader.received import Sender, Tensors, receive, sender_or_files, was_received
from shardload.loader.system.collector import collector_paused
from shardload.loader.system.devices import Device, FittingSize, choose_device
from shardload.loader.transfer import move


def load_model(
    model: nn.Module,
    source: Source | Tensors,
    *,
    adapters: Adapters = (),
    group: Ranks | None = None,
    device: Device | None = None,
    allow_missing: Collection[str] = (),
    allow_values: Collection[str] = (),
    progress: Progress | None = None,
    **options: Unpack[OpenOptions],
) -> LoadReport:
    """Fill the parameters and persistent buffers of any module, or raise `CheckpointError`.

    `source` may also be a mapping or an iterable of names and tensors.
    Tensors keep their dtype and their device. Those on the meta device get memory on `device`,
    by default where the model's other tensors are. `group` defaults to that of the model's
    sharded layers, and all its ranks must make this call. `allow_missing` has the names,
    prefixes or globs of tensors that may keep their values, and `allow_values` of those that may
    hold any value. The other keywords are those of `open_checkpoint`.
    """
    model = with_defaults(model).loaded_module
    with start_load(group or ranks_of(model), progress) as load:
        given = sender_or_files(load, source, options)
        entries = find_entries(model)
        with load.report.timing("open"):
            if isinstance(given, Sender):
                adapters = open_adapters(adapters, options)
                given = receive(load, given, model, entries, adapters, options)
            dequantize = not entries.has_foreign and not holds_quantized(entries.by_name)
            layout = functools.partial(in_layout_of, model)
            origin = Provenance.of(
                given, adapters, options, allow_missing, allow_values, dequantize, layout
            )
        place = choose_device(device) if device else device_of(model)
        load.prepare(place, origin)
        fill(load, model, entries, origin, place)
    return load.report


def fill(
    load: Load,
    model: nn.Module,
    entries: StateEntries,
    origin: Provenance,
    device: torch.device,
    fitting: FittingSize | None = None,
    quantized: Quantized | None = None,
) -> None:
    """Load `origin.prepared`. Parameters on the meta device get memory on `device`.

    Only a model that we have built has a choice of how it holds `quantized` weights.
    """
    with load.report.timing("check"):
        load.require_same_model(model, origin.prepared)
    if entries.has_foreign:
        # The plan checks all names, allocates, and fills what it can; then those loaders run.
        loaders = ForeignLoaders(load, model, entries, origin)
        planned = replace(load, progress=loaders.progress.planned)
        _fill_by_plan(planned, model, with_stand_ins(entries), origin, device, fitting, None)
        loaders.run()
        PROVENANCES[model] = origin
    else:
        _fill_by_plan(load, model, entries, origin, device, fitting, quantized)
        PROVENANCES[model] = replace(origin, stamps=take_stamps(entries))
    run_post_hooks(model, entries, origin.allow_missing)


@collector_paused()
def _fill_by_plan(
    load: Load,
    model: nn.Module,
    entries: StateEntries,
    origin: Provenance,
    device: torch.device,
    fitting: FittingSize | None,
    quantized: Quantized | None,
) -> None:
    plan = checked_plan(load, model, entries, origin)
    with load.report.timing("plan"):
        packs = keeps_packed(plan, origin.prepared, quantized, device, load.agreement, load.report)
        packed = (
            target
            for target in plan.targets
            if is_packed(target.entries[0].tensor) or (packs and can_be_packed(target))
        )
        packing = Packing.of(packed, keep_equal=False)
        plain = [target for target in plan.targets if target not in packing]
    with load.report.timing("allocate"):
        fresh = [target for target in plain if target.needs_memory]
        tensors = {target: target.entries[0].tensor for target in plain}
        fitting = None if packs else fitting  # It counts dequantized weights.
        require_room_on_host(fresh + packing.operands, device, fitting, load.agreement)
        tensors |= allocate(fresh + packing.operands, device, fitting)
        if load.ring:
            load.ring.slots()
    PROVENANCES.pop(model, None)  # From here on, a failure leaves the weights of neither.
    undo_rescaling(model)
    check = value_check(model, entries, origin)
    move_steps(load, tensors, check)
    with load.report.timing("check"):
        packing.take(tensors, check.allowed)
    load.agree(check)
    for target in fresh:
        install(target, tensors[target])
    packing.install(device)


def checked_plan(
    load: Load,
    model: nn.Module,
    entries: StateEntries,
    origin: Provenance,
    choose: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint,
) -> Plan:
    """A plan that every rank has found sound. No parameter has changed.

    `choose` may leave tensors out, once they have the model's names.
    """
    report, agreement = load.report, load.agreement
    with report.timing("plan"):
        checkpoint = choose(with_defaults(model).adapt_checkpoint(origin.prepared))
        plan = make_plan(model, entries, checkpoint, origin.allow_missing)
    with report.timing("check"):
        plan.check()
        share = (agreement.rank, agreement.size) if agreement.connected else (0, 1)
        own_slices = was_received(checkpoint)
        differences = find_differences(plan, checkpoint, *share, agreement.poll, own_slices)
        load.require_same_checkpoint(checkpoint)
        found = agreement.exchange(differences)
        settle_ties(plan, {(a, b) for pairs in found for a, b in pairs})
    report.source, report.notes = checkpoint.source, plan.notes
    report.bytes_by_split = bytes_by_split(plan, checkpoint)
    return plan


def move_steps(load: Load, tensors: dict[Target, torch.Tensor], check: ValueCheck) -> None:
    """Run the steps of each target, into the tensor given for it."""
    report = load.report
    with report.timing("move"):
        pieces = [
            Copy(name, source, tensor, start)
            for target, tensor in tensors.items()
            for name, source, start in target.steps
        ]
        total = sum(piece.source.stored_bytes() for piece in pieces)
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            load.agreement.poll()
            if load.progress:
                load.progress(min(done, total), total)

        reading = load.reading(check)
        peers = load.agreement if load.fetches_together else None
        report.backends |= move(pieces, advance, reading, load.ring, peers)
        reading.judge()
        report.backends["read path"] = reading.summary()
        advance(total - done)  # Packed values may end before the word that holds them.
        # The engine writes behind torch's back; autograd must still learn of the change.
        torch.autograd.graph.increment_version(
            [tensor for tensor in tensors.values() if not tensor.is_inference()]
        )
    report.bytes_read += total
    report.bytes_held += sum(tensor.nbytes for tensor in tensors.values())
    report.device = ", ".join(sorted({str(t.device) for t in tensors.values()})) or "cpu"
