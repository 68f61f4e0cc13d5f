"""One load: open, plan, check, move."""

import socket
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Unpack

import torch
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import printable
from shardload.loader.core.names import WRAPPERS
from shardload.loader.core.patterns import as_patterns
from shardload.loader.core.report import LoadReport, Note
from shardload.loader.damage import Uses, ValueCheck
from shardload.loader.damage.roles import holders_by_name
from shardload.loader.engine.reading import Reading, reader_threads
from shardload.loader.formats import OpenOptions, Source, open_checkpoint
from shardload.loader.planning.changes import Opening, Stamp, take_stamps
from shardload.loader.planning.entries import StateEntries, find_entries
from shardload.loader.planning.names import match_names
from shardload.loader.planning.plan import Plan, Target, make_plan
from shardload.loader.planning.ties import find_differences, settle_ties
from shardload.loader.prepare import Adapters, prepare
from shardload.loader.quantized import holds_quantized
from shardload.loader.ranks.agreement import Agreement, Ranks, SharedFailure
from shardload.loader.ranks.fingerprint import fingerprint
from shardload.loader.system.collector import collector_paused
from shardload.loader.system.devices import Device, FittingSize, choose_device, require_room
from shardload.loader.system.launch import ranks_on_this_machine
from shardload.loader.transfer import Piece, move, prepare_ring
from shardload.loader.transfer.memory import allocate_like

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring

Progress = Callable[[int, int], None]
"""Gets the bytes read so far, and the bytes to read in all."""


@dataclass(frozen=True)
class Provenance:
    """What a model's weights were made from, which a reload compares with what is asked for."""

    base: Checkpoint
    adapters: Adapters
    prepared: Checkpoint
    opening: Opening | None
    allow_missing: Collection[str] = ()
    allow_values: Collection[str] = ()
    stamps: Mapping[str, Stamp] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        source: Source,
        adapters: Adapters,
        options: OpenOptions,
        allow_missing: Collection[str] = (),
        allow_values: Collection[str] = (),
        dequantize: bool = True,
    ) -> "Provenance":
        base = open_checkpoint(source, **options)
        prepared = prepare(base, adapters, dequantize=dequantize, hub=options)
        allowed = as_patterns(allow_missing), as_patterns(allow_values)
        return cls(base, adapters, prepared, Opening.of(source, options, base), *allowed)


PROVENANCES: weakref.WeakKeyDictionary[nn.Module, Provenance] = weakref.WeakKeyDictionary()


def load_model(
    model: nn.Module,
    source: Source,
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

    Tensors keep their dtype and their device. Those on the meta device get memory on `device`,
    by default where the model's other tensors are. `group` defaults to that of the model's
    sharded layers, and all its ranks must make this call. `allow_missing` has the names,
    prefixes or globs of tensors that may keep their values, and `allow_values` of those that may
    hold any value. The other keywords are those of `open_checkpoint`.
    """
    model = getattr(model, "loaded_module", model)  # A pipeline is no module itself.
    with start_load(group or ranks_of(model), progress) as load:
        entries = find_entries(model)
        foreign = any(entry.is_foreign for entry in entries.by_name.values())
        with load.report.timing("open"):
            dequantize = not foreign and not holds_quantized(entries.by_name)
            origin = Provenance.of(
                source, adapters, options, allow_missing, allow_values, dequantize
            )
        place = choose_device(device) if device else _device_of(model)
        load.prepare(place, origin)
        if foreign:
            from shardload.loader.foreign import fill_foreign

            fill_foreign(load, model, entries, origin, place)
        else:
            load.fill(model, entries, origin, place)
    return load.report


def ranks_of(model: nn.Module) -> Ranks | None:
    """The group of the model's sharded layers, if it has any."""
    groups = (vars(module).get("parallel_group") for module in model.modules())
    return max(filter(None, groups), key=lambda group: group.size, default=None)


def as_model_names_it(model: nn.Module, checkpoint: Checkpoint) -> Checkpoint:
    """A model whose files differ from its parameters says how, in a method `adapt_checkpoint`."""
    adapt: Callable[[Checkpoint], Checkpoint] | None = getattr(model, "adapt_checkpoint", None)
    return adapt(checkpoint) if adapt else checkpoint


def value_check(model: nn.Module, entries: StateEntries, origin: Provenance) -> ValueCheck:
    def uses() -> Uses:
        checkpoint = as_model_names_it(model, origin.prepared)
        holders = holders_by_name(model, WRAPPERS)
        return {
            name: (checkpoint[name], holders[entry.name])
            for entry, names in match_names(model, entries, checkpoint).received.items()
            for name in names.values()
        }

    return ValueCheck(uses, origin.allow_values)


@contextmanager
def start_load(ranks: Ranks | None, progress: Progress | None = None) -> Iterator["Load"]:
    """Whatever fails inside this block, on any rank, fails on every rank."""
    with Agreement(ranks) as agreement:
        load = Load(agreement, LoadReport(rank=agreement.rank, ranks=agreement.size), progress)
        with load.resources:
            yield load
            load.release()
    for name, reason in load.report.warnings.items():
        warnings.warn(printable(f"{name}: {reason}"), stacklevel=1)


@dataclass
class Load:
    agreement: Agreement
    report: LoadReport
    progress: Progress | None
    ring: "Ring | None" = None
    resources: ExitStack = field(default_factory=ExitStack)
    neighbours: int | None = None
    """How many of the ranks are on this machine, once they have said where they are."""

    def prepare(self, device: torch.device, origin: Provenance) -> None:
        """Have a GPU made ready while the model is built and the plan is made."""
        if device.type == "cuda":
            stored = sum(file.size for file in origin.prepared.files) // self.agreement.size
            self.ring = self.resources.enter_context(prepare_ring(device, stored))

    def release(self) -> None:
        if self.ring:
            with self.report.timing("allocate"):
                self.resources.close()

    @collector_paused()
    def fill(
        self,
        model: nn.Module,
        entries: StateEntries,
        origin: Provenance,
        device: torch.device,
        fitting: FittingSize | None = None,
    ) -> None:
        """Load `origin.prepared`. Parameters on the meta device get memory on `device`."""
        plan = self.checked_plan(model, entries, origin)
        with self.report.timing("allocate"):
            fresh = [target for target in plan.targets if target.needs_memory]
            tensors = {target: target.entries[0].tensor for target in plan.targets}
            tensors |= _allocate(fresh, device, fitting)
            if self.ring:
                self.ring.slots()
        PROVENANCES.pop(model, None)  # From here on, a failure leaves the weights of neither.
        check = value_check(model, entries, origin)
        self.move(tensors, check)
        self.agree(check)
        for target in fresh:
            _install(target, tensors[target])
        PROVENANCES[model] = replace(origin, stamps=take_stamps(entries))

    def checked_plan(self, model: nn.Module, entries: StateEntries, origin: Provenance) -> Plan:
        """A plan that every rank has found sound. No parameter has changed."""
        report, agreement = self.report, self.agreement
        with report.timing("plan"):
            checkpoint = as_model_names_it(model, origin.prepared)
            plan = make_plan(model, entries, checkpoint, origin.allow_missing)
        with report.timing("check"):
            plan.check()
            share = (agreement.rank, agreement.size) if agreement.connected else (0, 1)
            differences = find_differences(plan, checkpoint, *share, agreement.poll)
            self.require_same_checkpoint(checkpoint)
            found = agreement.exchange(differences)
            settle_ties(plan, {(a, b) for pairs in found for a, b in pairs})
        report.source, report.notes = checkpoint.source, plan.notes
        return plan

    def require_same_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self.agreement.connected:
            return
        host = socket.gethostname()
        seen, hosts = zip(*self.agreement.exchange([fingerprint(checkpoint), host]), strict=True)
        self.neighbours = hosts.count(host)
        if others := [rank for rank, digest in enumerate(seen) if digest != seen[0]]:
            raise SharedFailure(
                f"ranks {others} see a different checkpoint at {checkpoint.source} than rank 0; "
                "give every rank the same files, adapters and scales"
            )

    def reading(self, check: ValueCheck) -> Reading:
        ranks = self.neighbours or (self.agreement.size if self.agreement.connected else 1)
        return Reading(reader_threads(ranks), ranks_on_this_machine(ranks) == 1, check)

    def agree(self, check: ValueCheck) -> None:
        """Wait until all ranks have their weights. Each gets the warnings of all slices."""
        with self.report.timing("agree"):
            by_rank = self.agreement.exchange(check.warnings)
        merged = {name: reason for found in by_rank[::-1] for name, reason in found.items()}
        self.report.notes += [Note("warning", *warning) for warning in sorted(merged.items())]

    def move(self, tensors: dict[Target, torch.Tensor], check: ValueCheck) -> None:
        """Run the steps of each target, into the tensor given for it."""
        report = self.report
        with report.timing("move"):
            pieces = [
                Piece(name, source, tensor, start)
                for target, tensor in tensors.items()
                for name, source, start in target.steps
            ]
            total = sum(piece.source.stored_bytes() for piece in pieces)
            done = 0

            def advance(count: int) -> None:
                nonlocal done
                done += count
                self.agreement.poll()
                if self.progress:
                    self.progress(min(done, total), total)

            reading = self.reading(check)
            report.backends |= move(pieces, advance, reading, self.ring)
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


def _device_of(model: nn.Module) -> torch.device:
    real = (t.device for t in (*model.parameters(), *model.buffers()) if not t.is_meta)
    return next(real, None) or choose_device()


def _allocate(
    targets: Sequence[Target], device: torch.device, fitting: FittingSize | None
) -> dict[Target, torch.Tensor]:
    by_device: dict[torch.device, list[Target]] = {}
    for target in targets:
        current = target.entries[0].tensor
        by_device.setdefault(device if current.is_meta else current.device, []).append(target)
    tensors: dict[Target, torch.Tensor] = {}
    for place, local in by_device.items():
        templates = [target.entries[0].tensor for target in local]
        require_room(place, sum(template.nbytes for template in templates), fitting)
        tensors.update(zip(local, allocate_like(templates, place), strict=True))
    return tensors


def _install(target: Target, tensor: torch.Tensor) -> None:
    old = target.entries[0].tensor
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, old.requires_grad)
        vars(tensor).update(vars(old))
    for entry in target.entries:
        entry.install(tensor)
