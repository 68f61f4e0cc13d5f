"""An engine's loader sees a few experts of each layer. The others are copied as those were.

Anything irregular about a kind of tensor sends all of that kind through the loader.
"""

import itertools
import operator
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from shardload.loader.capture.coverage import Layers
from shardload.loader.capture.deferred import part_of
from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.capture.records import FedTensor, Writes
from shardload.loader.core.copies import Copy
from shardload.loader.core.values import LazyTensor
from shardload.loader.core.views import Stack
from shardload.loader.transfer.extents import Extent, copy_into

Named = tuple[str, LazyTensor]

_EXPERT = re.compile(r"(.*\bexperts\.)(0|[1-9][0-9]{0,8})(\..+)")


@dataclass
class _Kind:
    """One tensor of each expert in a layer, such as `up_proj.weight`, by the expert's number."""

    members: dict[int, Named] = field(default_factory=dict)
    samples: dict[int, FedTensor] = field(default_factory=dict)
    given: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    """The samples' tensors. A loop may still hold one. If all live, the loader keeps them."""


class ExpertTable:
    """Puts a checkpoint's tensors in the order of their use, and hands them to `load_weights`."""

    def __init__(self, model: nn.Module, layers: Layers, values: Iterable[Named]) -> None:
        modules = model.named_modules() if layers.takes_samples(model) else ()
        found = {name: layers.expert_rows(m) for name, m in modules if layers.stacks_experts(m)}
        usual = Counter(tuple(rows) for rows in found.values() if rows).most_common(1)
        self._rows: tuple[int, ...] = usual[0][0] if usual else ()
        """For each expert of the checkpoint, its row in this rank's stacks, or -1."""
        self._model = model
        self._regular = {name for name, rows in found.items() if tuple(rows or ()) == self._rows}
        local = sorted(
            (e for e, row in enumerate(self._rows) if row >= 0), key=self._rows.__getitem__
        )
        # Two give the rule, and the others test it.
        own = [local[0], local[-1], local[len(local) // 2]] if len(local) > 3 else []
        self._sampled = own + [e for e, row in enumerate(self._rows) if row < 0 and own][:1]
        self._others = [expert for expert in local if expert not in own]
        self._places: dict[tuple[Extent, int], list[Extent]] = {}  # Layers are alike.
        self._steps = self._grouped(values) if own else list(values)

    def expected_reads(self) -> Iterator[LazyTensor]:
        for step in self._steps:
            if isinstance(step, tuple):
                yield step[1]
                continue
            sampled, others = (
                [kind.members[e][1] for e in experts for kind in step if e in kind.members]
                for experts in (self._sampled[:3], self._others)
            )
            yield from sampled
            yield from sorted(others, key=_place_in_files)  # One move takes them, in that order.

    def tensors(self, recorder: CopyRecorder) -> Iterator[tuple[str, torch.Tensor]]:
        """A layer's experts are all in place before the engine gets the tensor that follows."""
        for step in self._steps:
            if isinstance(step, tuple):
                yield step[0], recorder.feed(*step)
                continue
            for expert, kind in itertools.product(self._sampled, step):
                if named := kind.members.get(expert):
                    tensor, kind.samples[expert] = recorder.feed(*named), recorder.history[-1]
                    kind.given.append(weakref.ref(tensor))
                    yield named[0], tensor
                    del tensor
            with torch._C.DisableTorchFunction():
                left = self._copy_alike(step, recorder)
            for expert, kind in itertools.product(range(len(self._rows) if left else 0), left):
                if expert not in kind.samples and (named := kind.members.get(expert)):
                    yield named[0], recorder.feed(*named)

    def _grouped(self, values: Iterable[Named]) -> list[Named | list[_Kind]]:
        """A layer's experts go where the first of them was."""
        steps: list[Named | dict[str, _Kind]] = []
        layers: dict[str, dict[str, _Kind]] = {}
        count = len(self._rows)
        for named in values:
            if (match := _EXPERT.fullmatch(named[0])) and (expert := int(match[2])) < count:
                if (kinds := layers.get(match[1])) is None:
                    steps.append(kinds := layers.setdefault(match[1], defaultdict(_Kind)))
                if kinds[match[3]].members.setdefault(expert, named) is named:
                    continue
            steps.append(named)
        return [step if isinstance(step, tuple) else [*step.values()] for step in steps]

    def _copy_alike(self, kinds: Sequence[_Kind], recorder: CopyRecorder) -> list[_Kind]:
        """Returns the kinds for which the loader is needed after all."""
        copies: list[Copy[LazyTensor]] = []
        left = []
        for kind, own in [(kind, self._derived(kind, recorder.writes)) for kind in kinds]:
            if own is None:
                left.append(kind)
                continue
            copies += own
            for _, name, place in kind.samples[self._sampled[0]].copies:
                param = self._model.get_parameter(name)
                if (places := self._places.get(key := (place, param.stride(0)))) is None:
                    starts = (self._moved(place, param, expert) for expert in self._others)
                    places = self._places[key] = [Extent(start, *place[1:]) for start in starts]
                recorder.note_derived(kind.members.values(), param, places)
        recorder.run(copies)
        return left

    def _derived(self, kind: _Kind, writes: Writes) -> list[Copy[LazyTensor]] | None:
        if len(kind.members) < len(self._rows) and not all(
            expert in kind.members for expert in (*self._sampled[:3], *self._others)
        ):
            return None
        if len({(value.shape, value.element) for _, value in kind.members.values()}) > 1:
            return None
        if all(tensor() is not None for tensor in kind.given[:3]):
            return None
        first, copies = kind.samples[self._sampled[0]], []
        named = (self._stack_named(name) for _, name, _ in first.copies)
        params = [param for param in named if param is not None]
        if not params or len(params) < len(first.copies):
            return None
        for expert, fed in kind.samples.items():
            expected = [
                (part, name, place._replace(start=self._moved(place, param, expert)))
                for (part, name, place), param in zip(first.copies, params, strict=True)
                if self._rows[expert] >= 0
            ]
            is_alone = fed.is_plain and len(fed.written_meanwhile) == len(fed.copies)
            if fed.copies != expected or fed.computed_on or not is_alone:
                return None
        for (part, _, place), param in zip(first.copies, params, strict=True):
            if writes.is_written_again(param, place):  # Then the order of the writes counts.
                return None
            for experts in self._runs(kind):
                if (copy := self._stacked(kind, experts, part, param, place)) is None:
                    return None
                copies.append(copy)
        return copies

    def _stack_named(self, name: str) -> torch.Tensor | None:
        owner, _, attribute = name.rpartition(".")
        if owner not in self._regular:
            return None
        return self._model.get_submodule(owner)._parameters.get(attribute)

    def _moved(self, place: Extent, param: torch.Tensor, expert: int) -> int:
        """Where the place of the first sample begins for another expert."""
        rows = self._rows[expert] - self._rows[self._sampled[0]]
        return place.start + rows * param.stride(0) * place.element_size

    def _runs(self, kind: _Kind) -> Iterator[list[int]]:
        """Of neighbours in the stack whose tensors are made alike. An adapter may change some."""

        rows, members = self._rows, kind.members
        keyed = [(rows[e] - n, members[e][1].kind, e) for n, e in enumerate(self._others)]
        for _, run in itertools.groupby(keyed, operator.itemgetter(0, 1)):
            yield [expert for _, _, expert in run]

    def _stacked(
        self, kind: _Kind, experts: Sequence[int], part: Extent, param: torch.Tensor, place: Extent
    ) -> Copy[LazyTensor] | None:
        names, values = zip(*map(kind.members.__getitem__, experts), strict=True)
        count, size = len(experts), param.element_size()
        if part.element_size != values[0].element.size or place.element_size != size:
            return None
        parts = Extent(
            part.start, (count, *part.shape), (values[0].numel(), *part.strides), part[-1]
        )
        if (source := part_of(Stack.of(values, names), parts, param.dtype)) is None:
            return None
        layout = (
            (count, *part.shape),
            (param.stride(0), *place.strides[len(place.shape) - len(part.shape) :]),
        )
        target = param.detach().as_strided(*layout, self._moved(place, param, experts[0]) // size)
        return copy_into(names[0], source, target)


def _place_in_files(value: LazyTensor) -> tuple[str, int]:
    largest = max(value.stored_parts(), key=lambda part: part.span, default=None)
    return (str(largest.file), largest.offset) if largest else ("", 0)
