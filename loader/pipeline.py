"""The steps of every load, in their order: open, prepare, plan, check, move, agree."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch
from torch import nn

from shardload._engine import ReadPath
from shardload.loader.adapters.prepare import Adapters, in_floats, open_adapters, prepare
from shardload.loader.core.checkpoint import Checkpoint, Source
from shardload.loader.core.devices import FittingSize
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.host import naming_limits, ranks_on_this_machine
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.core.names import as_patterns
from shardload.loader.core.report import LoadReport, Note, warn_of
from shardload.loader.core.tensors import modules_of
from shardload.loader.formats.families import in_usual_form
from shardload.loader.formats.opening import OpenOptions, open_checkpoint
from shardload.loader.plan.declarations import undo_rescaling
from shardload.loader.plan.dtensors import largest_mesh
from shardload.loader.plan.entries import StateEntries, find_entries
from shardload.loader.plan.hooks import run_post_hooks
from shardload.loader.plan.model import dequantizes_for, in_layout_of, terms_of, with_defaults
from shardload.loader.plan.planner import Plan, make_plan, with_ties_settled
from shardload.loader.ranks.agreement import (
    Agreement,
    Group,
    Ranks,
    as_ranks,
)
from shardload.loader.ranks.checks import HostTopology, require_same_checkpoint, require_same_model
from shardload.loader.ranks.groups import ranks_in
from shardload.loader.state import (
    LoadState,
    OpenCall,
    Unmerged,
    forget_adapters,
    set_state,
    state_of,
    versions_of,
)
from shardload.loader.storage.prefetch import Prefetch
from shardload.loader.storage.read_context import ReadContext, reader_threads
from shardload.loader.storage.tensors import Tensors
from shardload.loader.transfer import moving
from shardload.loader.transfer.destinations import Destination, Parameters, allocate
from shardload.loader.transfer.moving import move, prepare_ring
from shardload.loader.transfer.packed import Quantized, keeps_packed, packed_apart
from shardload.loader.transfer.value_checks import ValueCheck, differing_ties, uses_in_plan

if TYPE_CHECKING:
    from shardload.loader.adapters.source import OpenAdapter
    from shardload.loader.capture.in_memory import TensorStream
    from shardload.loader.capture.recorder import CopyRecorder
    from shardload.loader.transfer.cuda.ring import Ring

Progress = Callable[[int, int], None]
"""Gets the bytes read so far, and the bytes to read in all."""


@dataclass(frozen=True, repr=False)  # The source and the options may hold secrets.
class LoadRequest:
    source: Source | Tensors
    adapters: Adapters = ()
    options: OpenOptions = field(default_factory=OpenOptions)
    allow_missing: Collection[str] = ()
    allow_values: Collection[str] = ()
    partial: bool = False
    """Whether the source has only some of the weights."""
    settings: Mapping[str, object] = field(default_factory=dict)
    """The caller's other arguments that shape the result. Ranks must give the same."""


class Builder(Protocol):
    """Makes the model that a checkpoint describes."""

    def layout(self, checkpoint: Checkpoint) -> Checkpoint:
        """With the names and shapes that the model will have, for adapters."""

    def settings(self, checkpoint: Checkpoint) -> Mapping[str, object]:
        """What the model is built with, which all ranks must agree on."""

    def build(self, checkpoint: Checkpoint) -> nn.Module:
        """This rank's part, with its parameters on the meta device."""


def ranks_of(model: nn.Module, given: Group | None = None) -> Ranks | None:
    """The `given` group, else that of the model's sharded layers, else that of its DTensors."""
    if given is not None:
        return as_ranks(given)
    groups = (vars(module).get("parallel_group") for module in modules_of(model))
    if group := max(filter(None, groups), key=lambda group: group.size, default=None):
        return group  # type: ignore[no-any-return]
    return None if (mesh := largest_mesh(model)) is None else ranks_in(mesh)


class LoadPipeline:
    """A `with` block for one load. Whatever fails inside it, on any rank, fails on every rank.

    `from_pretrained` and `load_model` call `open` and `load`. A dry run stops after `plan`, a
    reload calls `commit` later, and an engine that has its own loaders needs only `capture`.
    """

    state: LoadState
    """What `open` has made of the request."""

    def __init__(
        self,
        request: LoadRequest,
        model: nn.Module | None = None,
        ranks: Ranks | None = None,
        progress: Progress | None = None,
        *,
        local_world_size: int = 1,
        announce: Callable[[Iterable[Note]], None] = warn_of,
    ) -> None:
        """`local_world_size` counts the ranks on this machine, where they do not meet here."""
        self.request, self.agreement = request, Agreement(ranks)
        self.report = LoadReport(rank=self.agreement.rank, ranks=self.agreement.size)
        self.warnings: list[Note] = []
        """Those about the job rather than the checkpoint."""
        self.borrows_config = False
        """Whether the source has come without a config, and so has that of the last load."""
        if model is not None:
            self.model = model
        self._progress, self._announce = progress, announce
        self._done = self._total = 0
        self._ring: Ring | None = None
        self._prefetch = Prefetch()
        self._stream: TensorStream | None = None
        self._hosts = HostTopology(local_world_size)
        self._block, self._resources = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as block:
            block.enter_context(self.agreement)
            block.enter_context(naming_limits())
            block.enter_context(self._resources).enter_context(self._prefetch)
            # Before anything else can fail: a trainer's other ranks would wait for this one.
            source = self.request.source
            if hasattr(self, "model") and not isinstance(source, str | os.PathLike | Checkpoint):
                from shardload.loader.capture.in_memory import TensorStream

                self._stream = TensorStream(
                    source, self.request.options, self.agreement, self._resources
                )
            self._block = block.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self.request, self._stream = replace(self.request, source=""), None  # It may be large.
        if self._ring and error[0] is None:
            with self._block, self.report.timing("allocate"):
                self._resources.close()
        self._block.__exit__(*error)
        if error[0] is None:
            self.report.notes += dict.fromkeys(self.warnings)
            self._announce(self.report.notes)

    @functools.cached_property
    def entries(self) -> StateEntries:
        return find_entries(self.model)

    @property
    def has_source_in_memory(self) -> bool:
        return self._stream is not None

    @property
    def _prefetches(self) -> bool:
        """One rank does, for all, if this machine needs the whole checkpoint."""
        rank, size = self.agreement.rank, self.agreement.size
        here = ranks_on_this_machine(size) if self.agreement.connected else 1
        return rank == 0 and here >= size

    def open(
        self,
        builder: Builder | None = None,
        device: torch.device | None = None,
        merging: Callable[..., Checkpoint] | None = None,
    ) -> None:
        """Read the headers, and lazily dequantize and merge the adapters, by `merging` if given.

        A `builder` then makes the model. If a `device` is to be filled, it and the disk start now.
        """
        request = self.request
        if builder is None:
            self._require_same_settings({})
        layout = builder.layout if builder else functools.partial(in_layout_of, self.model)
        merging = merging or functools.partial(prepare, dequantize=False)
        with self.report.timing("open"):
            last = None if builder else state_of(self.model)
            adapters = open_adapters(request.adapters, request.options)
            base, opening = self._open_source(adapters, last)
            allowed = as_patterns(request.allow_missing), as_patterns(request.allow_values)
            if last and base is last.base:
                is_empty = any(entry.tensor.is_meta for entry in self.entries.by_name.values())
                unmerged = Unmerged(last.unmerged.checkpoint) if is_empty else last.unmerged
            else:
                is_dequantized = builder or dequantizes_for(self.entries)
                unmerged = Unmerged(in_floats(base) if is_dequantized else base)
            layout = functools.partial(unmerged.in_layout, layout)
            prepared = merging(unmerged.checkpoint, adapters, layout=layout)
            self.state = LoadState(base, unmerged, adapters, prepared, opening, *allowed)
            if device and self._prefetches:
                self._prefetch.add_checkpoint(prepared)
            if device and device.type == moving.RING_DEVICE:
                share = sum(file.size for file in self.state.prepared.files) // self.agreement.size
                self._ring = self._resources.enter_context(prepare_ring(device, share))
        if builder:
            self.build(builder)
        if self.agreement.connected:
            with self.report.timing("check"):
                terms = terms_of(self.model, prepared)
                self._hosts, warnings = require_same_model(terms, prepared, self.agreement)
                self.warnings += warnings

    def build(self, builder: Builder) -> None:
        with self.report.timing("build"):
            self._require_same_settings(builder.settings(self.state.prepared))
            self.model = builder.build(self.state.prepared)
            self.entries = find_entries(self.model)

    def adapted(self, state: LoadState | None = None) -> Checkpoint:
        """The prepared checkpoint, of this load or another, with the model's names and shapes."""
        state, convert = state or self.state, functools.partial(in_layout_of, self.model)
        with self.report.timing("plan"):
            layout = functools.partial(state.unmerged.in_layout, convert)
            return with_defaults(self.model, layout).adapt_checkpoint(state.prepared)

    def plan(self, checkpoint: Checkpoint | None = None) -> Plan:
        """From the headers alone. The `checkpoint` is by default all of `adapted`."""
        checkpoint = self.adapted() if checkpoint is None else checkpoint
        allow_missing = ["*"] if self.request.partial else self.state.allow_missing
        with self.report.timing("plan"):
            return make_plan(self.model, self.entries, checkpoint, allow_missing)

    def check(self, plan: Plan) -> Plan:
        """A plan that every rank has found sound. No parameter has changed."""
        agreement = self.agreement
        with self.report.timing("check"):
            plan.check()
            share = (agreement.rank, agreement.size) if agreement.connected else (0, 1)
            differing = differing_ties(plan, *share, agreement.poll)
            found = require_same_checkpoint(plan.checkpoint, agreement, differing)
            plan = with_ties_settled(plan, {(a, b) for pairs in found for a, b in pairs})
        self.report.bytes_by_split = plan.bytes_by_split()
        return plan

    def load(
        self,
        device: torch.device,
        quantized: Quantized | None = None,
        fitting: FittingSize | None = None,
        *,
        keeps_ties: bool = False,
    ) -> None:
        """All steps after `open`. Parameters on the meta device get memory on `device`.

        Only a model that we have built has a choice of how it holds `quantized` weights.
        """
        loaders = None
        with gc_paused():
            plan = self.check(self.plan())
            if keeps_ties:
                refuse_if(
                    [quote(target.name) for target in plan.targets if target.untied],
                    f"these tensors share memory with others, whose values in "
                    f"{plan.checkpoint.source} differ; give each its own",
                )
            if self.entries.has_foreign:
                from shardload.loader.capture.loaders import ForeignLoaders

                loaders, quantized = ForeignLoaders(plan, self.state.allow_missing), None
                self._total += loaders.nbytes
            with self.report.timing("plan"):
                plan, packs = keeps_packed(plan, quantized, device, self.agreement, self.report)
                floats, packed = packed_apart(plan.targets, packs, device)
            destinations = [Parameters(floats, device), *packed]
            self.run(plan, destinations, None if packs else fitting)  # It counts floats.
            self.commit(destinations)
        if loaders:
            problems = functools.partial(loaders.problems, self.agreement.size)
            check, targets = self._value_check(plan), loaders.tensors.items()
            with self.capture(check, problems, loaders.heading, targets=targets) as recorder:
                loaders.run(recorder, self._advance)
            self.report.notes += self.entries.unplanned()
            self.finish(plan, self.state)
        else:
            self.finish(plan, replace(self.state, versions=versions_of(self.entries)))

    def run(
        self, plan: Plan, destinations: Sequence[Destination], fitting: FittingSize | None = None
    ) -> None:
        """Reserve memory, move the bytes, check the values, and wait for all ranks to succeed."""
        report, check = self.report, self._value_check(plan)
        report.source, report.notes = plan.checkpoint.source, list(plan.notes)
        is_staged = not any(each.overwrites for each in destinations)
        with report.timing("allocate"):
            needs = [need for each in destinations for need in each.needs]
            memory = iter(allocate(needs, self.agreement, fitting, is_staged))
            copies = [copy for each in destinations for copy in each.reserve(memory)]
            if self._ring:
                self._ring.slots()
        if not is_staged:
            self._forget()
        reading = self.reading(check, plan)
        with report.timing("move"):
            nbytes = sum(copy.source.stored_bytes() for copy in copies)
            nbytes += sum(each.bytes_borrowed for each in destinations)
            self._total, end = self._total + nbytes, self._done + nbytes

            def advance(count: int) -> None:
                self._advance(min(count, end - self._done))

            peers = self.agreement if self._hosts.fetch_together else None
            report.backends |= move(copies, advance, reading, self._ring, peers)
            reading.check_values()
        with report.timing("check"):
            for each in destinations:
                each.check(reading, advance)
        advance(nbytes)  # Packed values may end before the word that holds them.
        report.backends["read path"] = reading.summary()
        report.bytes_read += nbytes
        report.bytes_held += sum(each.bytes_held for each in destinations)
        devices = {str(device) for each in destinations for device in each.devices}
        report.device = ", ".join(sorted(devices)) or "cpu"
        self._agree(check)

    @contextmanager
    def capture(
        self,
        check: ValueCheck,
        problems: Callable[[CopyRecorder], list[str]],
        heading: str,
        *,
        quantized: bool = False,
        targets: Iterable[tuple[str, torch.Tensor]] | None = None,
    ) -> Iterator[CopyRecorder]:
        """`run` for loaders that cannot be planned. Their coverage is checked afterwards."""
        from shardload.loader.capture.recorder import CopyRecorder

        report, reading, poll = self.report, self.reading(check), self.agreement.poll
        recorder = CopyRecorder(
            self.model, reading, report, poll, ring=self._ring, quantized=quantized, targets=targets
        )
        with report.timing("move"), recorder:
            yield recorder
        with report.timing("check"):
            reading.check_values()
            refuse_if(problems(recorder), heading)
        self._agree(check)

    def commit(self, destinations: Sequence[Destination]) -> None:
        """Give the model what `run` has filled."""
        if not any(each.overwrites for each in destinations):  # Else `run` has done it.
            self._forget()
        for each in destinations:
            each.commit()

    def finish(self, plan: Plan, state: LoadState | None) -> None:
        """Record what the weights now are, for the next reload, and run the model's hooks."""
        if not (self.request.partial or self.state.allow_missing):
            forget_adapters(self.model)
        set_state(self.model, state)
        run_post_hooks(self.model, self.entries, plan.checkpoint, self.state.allow_missing)

    def reading(self, check: ValueCheck | None = None, plan: Plan | None = None) -> ReadContext:
        ranks = ranks_on_this_machine(self._hosts.local_world_size)
        alone = ranks == 1
        # A direct read lands in a ring, but a parameter's alignment would cost it a copy anyway.
        is_direct = alone and self._ring is not None
        paths = {} if is_direct else dict.fromkeys(self._prefetch.files, ReadPath.MAP)
        self._prefetch.stop_unless_needed(plan.sources() if plan and not is_direct else ())
        return ReadContext(
            reader_threads(ranks), alone, check, cold_paths=paths, local_world_size=ranks
        )

    def _open_source(
        self, adapters: Sequence[OpenAdapter], last: LoadState | None
    ) -> tuple[Checkpoint, OpenCall | None]:
        source: Any = self.request.source
        options = self.request.options
        if self._stream:
            self.borrows_config = not options.get("config")
            known = (last.base, last.prepared.config, last.allow_missing) if last else None
            source = self._stream.receive(
                self.model, self.entries, adapters, known, self.request.partial
            )
        if last and last.opening and last.opening.repeats(source, options, last.base):
            return last.base, last.opening
        base = open_checkpoint(source, **options)
        if not hasattr(self, "model"):
            base = in_usual_form(base)
        elif not self.entries.has_foreign:  # Such loaders may know the files' own form.
            base = in_usual_form(base, self.entries.by_name)
        if self.request.partial and not base.config:
            self.borrows_config = True
            if last:  # It says how the tensors are quantized.
                return replace(base, config=last.base.config), None
        return base, OpenCall.of(source, options, base)

    def _require_same_settings(self, resolved: Mapping[str, object]) -> None:
        """A model and its sources are compared later, by their content."""
        request = self.request
        own = {
            "allow_missing": set(as_patterns(request.allow_missing)),
            "partial": request.partial,
            "a source in memory": self.has_source_in_memory,
        }
        with self.report.timing("check"):
            self.agreement.require_same({**own, **request.settings, **resolved})

    def _value_check(self, plan: Plan) -> ValueCheck:
        uses = functools.partial(uses_in_plan, self.model, self.entries, plan.checkpoint)
        return ValueCheck(uses, self.state.allow_values)

    def _forget(self) -> None:
        """From here on, a failure leaves neither set of weights, so the next reload reads all."""
        set_state(self.model, None)
        undo_rescaling(self.model)

    def _advance(self, count: int) -> None:
        self._done += count
        self.agreement.poll()
        if self._progress:
            self._progress(self._done, self._total)

    def _agree(self, check: ValueCheck) -> None:
        """Wait until all ranks have their weights. Each gets the warnings of all slices."""
        with self.report.timing("agree"):
            by_rank = self.agreement.exchange(check.warnings)
        merged = {name: reason for found in by_rank[::-1] for name, reason in found.items()}
        self.report.notes += [Note("warning", *warning) for warning in sorted(merged.items())]
