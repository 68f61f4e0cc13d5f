"""Applying the edits of several adapters to a base."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardload.loader.adapters import vocabulary
from shardload.loader.adapters.edits import (
    Delta,
    Edit,
    ExpertSlice,
    LowRank,
    NewRows,
    Replacement,
    Translation,
)
from shardload.loader.adapters.recipes import changed
from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.config import with_setting
from shardload.loader.core.dtypes import PLAIN_FLOATS, cast_problem
from shardload.loader.core.errors import NameFinder, quote, quote_some, refuse_if
from shardload.loader.core.names import is_table
from shardload.loader.core.report import Note
from shardload.loader.core.values import Joined, LazyTensor, Shape, Stored

_PACKED_NAMES = ("qweight", "weight_packed")
_PACKED = (
    "which is quantized; changing packed values would give garbage. Load it dequantized, "
    "or run `shardload convert --dtype bfloat16` on the base first"
)


def missing_problem(edit: Edit, tensors: Mapping[str, LazyTensor], finder: NameFinder) -> str:
    stem = edit.target.removesuffix("weight")
    if packed := next((stem + name for name in _PACKED_NAMES if stem + name in tensors), None):
        return f"{quote(edit.key)} is for {quote(packed)}, {_PACKED}"
    nearest = finder.nearest(edit.target)
    hint = f"; the nearest name there is {quote(nearest)}" if nearest else ""
    return f"{quote(edit.key)} matches nothing: the base has no {quote(edit.target)}{hint}"


def fit_problem(edit: Edit, tensor: LazyTensor) -> str | None:
    change, shape, part = edit.change, tensor.shape, edit.expert_slice
    # Counters, as in a batch norm, are the only integers that are not packed weights.
    is_counter = isinstance(change, Replacement) and tensor.element.name == "int64"
    if tensor.element not in PLAIN_FLOATS and not is_counter:
        return f"{quote(edit.key)} is for {quote(edit.target)}, {_PACKED}"
    if isinstance(change, LowRank):
        values = [v for v in (change.up, change.down, change.magnitude) if v is not None]
    else:
        values = [change.value]
    for value in values:
        if problem := cast_problem(value.element, tensor.element):
            return f"{quote(edit.key)} {problem}"
    if part is not None:
        if len(shape) != 3 or part.expert >= shape[0]:
            return f"{quote(edit.key)} matches no expert of {quote(edit.target)} {list(shape)}"
        if not isinstance(change, LowRank | Replacement) or not isinstance(values[0], Stored):
            return f"{quote(edit.key)} cannot be applied to stacked experts"
        if isinstance(change, LowRank) and change.magnitude is not None:
            return f"{quote(edit.key)} is DoRA, which cannot be applied to stacked experts"
        shape = (shape[1] if part.rows is None else len(part.rows), shape[2])
    if _fits(edit, shape):
        return None
    shapes = " and ".join(str(list(value.shape)) for value in values)
    rows = " for the config's token ids" if isinstance(change, NewRows) else ""
    return (
        f"{quote(edit.key)} has {shapes}{rows}, which does not fit {quote(edit.target)} "
        f"{list(shape)}; the adapter is for another base"
    )


def _fits(edit: Edit, shape: Shape) -> bool:
    match edit.change:
        case LowRank(up=up, down=down, transposed=transposed) as change:
            if min(len(up.shape), len(down.shape)) < 2 or (transposed and len(shape) != 2):
                return False
            outputs, rank = up.shape[0], down.shape[0]
            return (
                (outputs, *down.shape[1:]) == (shape[::-1] if transposed else shape)
                and up.shape[1] == rank > 0
                and up.numel() == outputs * rank
                and _magnitude_fits(change)
            )
        case Replacement(value) if is_table(edit.target):
            return len(value.shape) == len(shape) and value.shape[1:] == shape[1:]
        case Replacement(value) | Delta(value):
            return value.shape == shape
        case NewRows(indices, value):
            inside = bool(shape) and all(0 <= index < shape[0] for index in indices)
            return inside and value.shape == (len(indices), *shape[1:])


def _magnitude_fits(change: LowRank) -> bool:
    magnitude, outputs = change.magnitude, change.up.shape[0]
    if magnitude is None:
        return True
    if change.per_input:
        is_plain_matrix = len(change.down.shape) == 2 and not change.transposed
        return is_plain_matrix and magnitude.shape == (1, change.down.shape[1])
    # PEFT's convolutions have [1, out, 1, 1].
    sizes = magnitude.shape[:2] if len(magnitude.shape) > 2 else magnitude.shape[:1]
    return magnitude.numel() == outputs and outputs in sizes


_MAX_SCALE = 1e38  # It must be a float32.


@dataclass
class _History:
    """What becomes of one tensor: `edits` are applied to `initial` in order."""

    initial: LazyTensor
    edits: list[Edit] = field(default_factory=list)
    trained: bool = False
    """Whether `initial` is an adapter's work rather than the base."""
    parts: set[ExpertSlice | None] = field(default_factory=set)
    """Those that have edits."""

    def add(self, edit: Edit) -> None:
        self.edits.append(edit)
        self.parts.add(edit.expert_slice)


def apply(base: Checkpoint, adapters: Sequence[tuple[OpenAdapter, Translation]]) -> Checkpoint:
    """Tensors that no edit touches stay the same objects."""
    tie = vocabulary.find_tie(base)
    # A file stores a tied table once, but the adapter may change it under any of its names.
    before = dict(base.tensors)
    if tie:
        before |= {name: tie.stored for name in tie.names if name not in base}
    histories: dict[str, _History] = {}
    notes: list[Note] = []
    breaks_tie = False
    for adapter, translation in adapters:
        edits, problems = translation.edits, list(translation.problems)
        if tie:
            edits = tie.spread(edits, problems)
            breaks_tie |= any(not edit.tied and edit.target in tie.names for edit in edits)
        if not edits and not problems:
            problems.append("it has no tensors")
        notes += translation.notes + _record(histories, before, adapter, edits, problems)
        refuse_if(problems, f"the adapter {adapter} does not fit {base.source}")

    tensors = before | {name: _result(h.initial, h.edits) for name, h in histories.items()}
    config = base.config
    if resized := next((n for n in histories if _is_resized(n, base, tensors[n])), None):
        refuse_if(vocabulary.size_problems(base, tensors, resized), "the vocabulary is uneven")
        config = config and with_setting(config, "vocab_size", tensors[resized].shape[0])
    if tie and tie.head and tensors[tie.head] == tensors[tie.inputs[0]]:
        tensors = {name: value for name, value in tensors.items() if name in base}
    elif tie and tie.head and breaks_tie:
        config = config and vocabulary.untied(base, config)
        if tie.head not in base:
            reason = f"no longer tied to {tie.inputs[0]}: an adapter changes them differently"
            notes.append(Note("renamed", tie.head, reason))
    files = tuple(file for adapter, _ in adapters for file in adapter.files)
    result = derived(base, tensors, notes, files)
    return dataclasses.replace(result, config=config, adapter_files=files)


def _is_resized(name: str, base: Checkpoint, value: LazyTensor) -> bool:
    return name in base and value.shape != base[name].shape


def _record(
    histories: dict[str, _History],
    before: dict[str, LazyTensor],
    adapter: OpenAdapter,
    edits: Iterable[Edit],
    problems: list[str],
) -> list[Note]:
    """Check one adapter's edits, and add them to the histories."""
    earlier = {(name, part) for name, h in histories.items() for part in h.parts}
    earlier |= {(name, None) for name, history in histories.items() if history.trained}
    finder, notes = None, []
    switched_off: dict[str, None] = {}
    for edit in sorted(edits, key=_stage):
        name, change = edit.target, edit.change
        if name not in before:
            finder = finder or NameFinder(before)
            problems.append(missing_problem(edit, before, finder))
            continue
        history = histories.setdefault(name, _History(before[name]))
        if problem := fit_problem(edit, history.initial):
            problems.append(problem)
        elif isinstance(change, LowRank | Delta):
            scaled = dataclasses.replace(change, scale=change.scale * adapter.request.scale)
            if abs(scaled.scale) > _MAX_SCALE:
                problems.append(f"{quote(edit.key)} gets the scale {scaled.scale:g}; check alpha")
            if change.scale == 0:
                switched_off[edit.key] = None
            history.add(dataclasses.replace(edit, change=scaled))
        elif not isinstance(change, Replacement):
            history.add(edit)
        elif change.frozen and edit.expert_slice is None:
            touched = (name, None) in earlier or history.initial.shape != before[name].shape
            if touched and change.value.shape != history.initial.shape:
                problems.append(f"{quote(edit.key)} resizes what an earlier adapter has changed")
            elif not history.trained:
                history.initial = change.value
        else:
            if (name, edit.expert_slice) in earlier:
                reason = f"{adapter} replaces it, so an earlier adapter's change to it is lost"
                notes.append(Note("warning", name, reason))
            if edit.expert_slice is None:
                histories[name] = _History(change.value, trained=True)
            else:
                history.add(edit)
    if switched_off:
        reason = f"alpha is 0 for {quote_some(switched_off, 2)}, so they add nothing"
        notes.append(Note("warning", str(adapter), reason))
    return list(dict.fromkeys(notes))


def _stage(edit: Edit) -> int:
    """Within one adapter, what is saved whole comes first, and its LoRA goes on top."""
    if isinstance(edit.change, Replacement):
        return 0 if edit.change.frozen else 1
    return 3 if isinstance(edit.change, LowRank | Delta) else 2


def _result(initial: LazyTensor, edits: Iterable[Edit]) -> LazyTensor:
    value = initial
    for whole, run in itertools.groupby(edits, key=lambda edit: edit.expert_slice is None):
        if not whole:
            value = _with_experts_edited(value, run)
            continue
        for edit in run:
            assert not isinstance(edit.change, Replacement)
            value = changed(value, edit.change, initial)
    return value


def _cut_alike(edits: list[Edit], height: int) -> Iterator[Edit]:
    """If an expert's halves are edited too, a LoRA for all of it becomes one for each half.

    Otherwise each such edit would wrap all the earlier ones.
    """
    parts = (edit.expert_slice for edit in edits)
    cuts = {p.expert: p.rows.start or p.rows.stop for p in parts if p and p.rows}
    for edit in edits:
        part, change = edit.expert_slice, edit.change
        if part and not part.rows and part.expert in cuts and isinstance(change, LowRank):
            for rows in range(cuts[part.expert]), range(cuts[part.expert], height):
                half, place = change.of_rows(rows.start, len(rows)), ExpertSlice(part.expert, rows)
                yield dataclasses.replace(edit, change=half, expert_slice=place)
        else:
            yield edit


def _with_experts_edited(stack: LazyTensor, edits: Iterable[Edit]) -> Joined:
    """Joined of experts, so that a replaced one is never read, nor another rank's."""
    experts = [stack.narrow(0, index, 1) for index in range(stack.shape[0])]
    for edit in _cut_alike(list(edits), stack.shape[1]):
        assert edit.expert_slice is not None
        expert = experts[edit.expert_slice.expert]
        rows = edit.expert_slice.rows or range(expert.shape[1])
        old = expert.narrow(1, rows.start, len(rows))
        if isinstance(edit.change, Replacement):
            value = edit.change.value
            assert isinstance(value, Stored)
            strides = (value.numel(), *value.strides)
            new: LazyTensor = dataclasses.replace(value, shape=old.shape, strides=strides)
        else:
            new = changed(old, edit.change, old)
        after = expert.narrow(1, rows.stop, expert.shape[1] - rows.stop)
        parts = tuple(p for p in (expert.narrow(1, 0, rows.start), new, after) if p.numel())
        if len(parts) != 1 or new.element is not expert.element:
            new = Joined(parts, 1, expert.shape, expert.element)
        experts[edit.expert_slice.expert] = new
    return Joined(tuple(experts), 0, stack.shape, stack.element)
