"""DeepSpeed's ZeRO. The weights are the optimizer's float32 copies, which lie flat in each rank's
`*_optim_states.pt`. A `*_model_states.pt` has their names and shapes, and all that is not trained.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import CheckpointError, UsageError, quote, quote_some
from shardload.loader.core.files import Folder
from shardload.loader.core.names import without_wrappers
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.core.views import concatenate, reshape
from shardload.loader.core.waiting import in_parallel
from shardload.loader.formats.shard import Merged, require_one_step
from shardload.loader.formats.sharded.pieces import (
    Saved,
    blaming,
    count_of,
    fields_of,
    list_of,
    named,
    require_few_pieces,
    require_few_ranks,
    require_files,
    shape_of,
    step_in,
)
from shardload.loader.formats.torch_file.pickles import Call, Damaged, safe_key
from shardload.loader.formats.torch_file.tensors import Unsupported, is_count, is_tensor
from shardload.loader.storage.ranges import READS_AT_ONCE

_OPTIMIZER = re.compile(r"((?:bf16_)?zero_pp_rank_)\d+_mp_rank_00_optim_states\.pt")
_MODEL_PARALLEL = re.compile(r"(.*_)?mp_rank_(?!00_)\d+_.*\.pt|(layer|expp_rank)_.*_states\.pt")
_MODEL = "mp_rank_00_model_states.pt"
_COUNTER_DEPTH = 4  # As in base_optimizer_state.state.0.step.
_CURE = "export the model with DeepSpeed's own tools"


class _Partition(NamedTuple):
    """What one rank's optimizer has."""

    saved: Saved
    stage: int
    ranks: int
    groups: list[LazyTensor]
    paddings: Any
    """For each group, the elements after each of its parameters. Usually None."""
    steps: dict[str, int]


def read(folder: Folder, key: str | None, config: JsonObject | None) -> Merged:
    if key is not None:
        raise UsageError(f"{folder} is a ZeRO checkpoint, which has no keys; use a prefix instead")
    first, names = _optimizer_files(folder)
    partitioned = first.stage == 3
    models = [f"zero_pp_rank_{n}_{_MODEL}" for n in range(first.ranks)] if partitioned else [_MODEL]
    require_files(folder, models[:1], "the names and shapes of the tensors")
    (model,) = _read_files(folder, models[:1])
    with blaming(model.file):
        state = fields_of(model.root, "its content")
        if state.get("ds_autoep_layers") or state.get("autoep_layers"):
            raise Unsupported(f"is of a model with expert parallelism; {_CURE}")
        listed = list_of(state.get("param_shapes"), "param_shapes")
        groups = [_shapes(model, group, "param_shapes") for group in listed]
        frozen = _shapes(model, state.get("frozen_param_shapes") or {}, "frozen_param_shapes")
    trained = [name for group in groups for name in group]
    require_few_pieces((len(trained) + len(frozen)) * len(models), folder)
    require_files(folder, names, f"pieces of tensors such as {quote_some(trained[:1])}")
    parts = [first, *map(_partition, _read_files(folder, names[1:]))]
    for part in parts:
        _require_alike(first, part)
    require_one_step((part.saved.file, part.steps) for part in parts)
    holders = [model]
    if frozen:
        require_files(folder, models, f"a piece of {quote(next(iter(frozen)))}")
        holders += _read_files(folder, models[1:])

    with blaming(model.file):
        tensors, ties = dict(_frozen(holders, frozen)), _ties(state)
        tensors |= (_cut_stage_3 if partitioned else _cut_groups)(groups, parts)
        rest, notes = _untrained(model, state, {*tensors, *ties}, partitioned)
    tensors |= rest
    tensors |= {name: tensors[saved] for name, saved in ties.items() if saved in tensors}
    files = tuple(saved.file for saved in (*holders, *(part.saved for part in parts)))
    return Merged(tensors, files, notes)


def _optimizer_files(folder: Folder) -> tuple[_Partition, list[str]]:
    """The first rank's partition, and the names that all ranks' files must have."""
    present = folder.names()
    if other := next(filter(_MODEL_PARALLEL.fullmatch, present), None):
        raise CheckpointError(
            f"{folder} has {quote(other)}, so its model was also split by tensor, pipeline or "
            f"expert parallelism, which the files do not describe; {_CURE}"
        )
    found = {m[0]: m[1] for m in map(_OPTIMIZER.fullmatch, present) if m}
    stem = next(iter(found.values()), "zero_pp_rank_")

    def name_of(rank: int) -> str:
        return f"{stem}{rank}_mp_rank_00_optim_states.pt"

    require_files(folder, [name_of(0)], "the first piece of the weights")
    first = _partition(*_read_files(folder, [name_of(0)]))
    require_few_ranks(first.ranks, folder)
    names = list(map(name_of, range(first.ranks)))
    if extra := sorted(found.keys() - names):
        raise CheckpointError(
            f"{folder} holds a save of {first.ranks} ranks, but also {quote_some(extra)}; "
            "take all files from one save"
        )
    return first, names


def _read_files(folder: Folder, names: Sequence[str]) -> list[Saved]:
    folder.fetch(names)
    return in_parallel(lambda name: Saved.read(folder.file(name)), names, READS_AT_ONCE)


def _partition(saved: Saved) -> _Partition:
    with blaming(saved.file):
        optimizer = fields_of(saved.root, "its content").get("optimizer_state_dict")
        state = fields_of(optimizer, "optimizer_state_dict")
        stage, counts = state.get("zero_stage"), state.get("partition_count")
        match stage:  # A number, or a member of an enumeration.
            case Call(_, (number,)):
                stage = number
        if type(stage) is not int or stage not in (1, 2, 3):
            raise Unsupported(f"is not of ZeRO stage 1, 2 or 3; give the path of {_MODEL}")
        counts = counts if isinstance(counts, list) else [counts]
        ranks = {count_of(count, "partition_count") for count in counts}
        if len(ranks) != 1 or 0 in ranks:
            raise Unsupported(f"has groups of parameters on different numbers of ranks; {_CURE}")
        entry = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
        groups = [_flat(saved, group, entry) for group in list_of(state.get(entry), entry)]
        if len({group.element for group in groups}) > 1:
            raise Damaged(f"the dtypes of {entry} differ")
        paddings = state.get("param_alignment_paddings")
        return _Partition(saved, stage, ranks.pop(), groups, paddings, dict(_steps(saved, state)))


def _steps(saved: Saved, value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, int]]:
    """The optimizer's counters. Where they lie depends on the stage and on the optimizer.

    They need not equal the model file's `global_steps`, since a trainer may skip steps.
    """
    if path and path[-1] in ("step", "base_optimizer_state_step"):
        if is_tensor(value):
            counter = saved.tensor(value, ".".join(path))
            value = step_in(counter, counter.file.read(counter.offset, counter.element.size))
        if is_count(value):
            yield ".".join(path), value
    elif len(path) < _COUNTER_DEPTH:
        inner = value.items if isinstance(value, Call) else value
        entries = dict(enumerate(inner)) if isinstance(inner, list) else inner
        for key, entry in entries.items() if isinstance(entries, dict) else ():
            saved.budget.spend(1)
            if isinstance(key, str) or is_count(key):
                yield from _steps(saved, entry, (*path, str(key)))


def _flat(saved: Saved, value: Any, name: str) -> LazyTensor:
    tensor = saved.tensor(value, name)
    return reshape(tensor, (tensor.numel(),))


def _require_alike(first: _Partition, other: _Partition) -> None:
    def form(part: _Partition) -> tuple[object, ...]:
        # Before stage 3, the last ranks' partitions come without their padding.
        groups = [(group.element, part.stage == 3 and group.shape) for group in part.groups]
        return part.stage, part.ranks, groups

    if form(first) != form(other):
        raise CheckpointError(
            f"{other.saved.file} is partitioned in another way than {first.saved.file}; "
            "take all files from one save"
        )


def _shapes(model: Saved, table: Any, what: str) -> dict[str, Shape]:
    shapes = named(table, what)
    model.budget.spend(10 * len(shapes) + 1)
    return {name: shape_of(size, f"the shape of {quote(name)}") for name, size in shapes.items()}


def _untrained(
    model: Saved, state: dict[Any, Any], known: Collection[str], partitioned: bool
) -> tuple[dict[str, LazyTensor], list[Note]]:
    """The rest of the module's state. Stage 3 keeps only buffers there, and empty parameters."""
    listed = map(safe_key, list_of(state.get("buffer_names"), "buffer_names"))
    module = named(state.get("module") or {}, "module")
    # Activation checkpointing hides its wrapper from the state_dict, but not from the optimizer.
    bare, taken = without_wrappers(module), set(without_wrappers(known).values())
    buffers = set(without_wrappers([n for n in listed if isinstance(n, str)]).values())
    rest = [name for name, value in module.items() if is_tensor(value) and bare[name] not in taken]
    tensors: dict[str, LazyTensor] = {
        name: model.tensor(module[name], name)
        for name in rest
        if bare[name] in buffers or not partitioned
    }
    reason = "the model has it, but it was not saved, as with exclude_frozen_parameters"
    return tensors, [Note("warning", name, reason) for name in rest if name not in tensors]


def _frozen(holders: Sequence[Saved], shapes: dict[str, Shape]) -> Iterator[tuple[str, LazyTensor]]:
    """Whole in the one file of stages 1 and 2, and in equal parts in those of stage 3."""
    for name, shape in shapes.items():
        parts: list[LazyTensor] = []
        share = -(-math.prod(shape) // len(holders))
        for saved in holders:
            with blaming(saved.file, name):
                table = fields_of(saved.root, "the file's content").get("frozen_param_fragments")
                part = _flat(saved, fields_of(table, "frozen_param_fragments").get(name), name)
                if part.numel() != share or (parts and part.element is not parts[0].element):
                    raise Damaged(f"its piece does not fit the shape {list(shape)}")
            parts.append(part)
        yield name, _shaped(concatenate(parts), 0, shape)


def _cut_groups(
    groups: Sequence[dict[str, Shape]], parts: Sequence[_Partition]
) -> Iterator[tuple[str, LazyTensor]]:
    """Stages 1 and 2: a group's parameters lie end to end, and the ranks share that run."""
    if len(groups) != len(parts[0].groups):
        raise Damaged(f"it has other groups of parameters than {parts[0].saved.file}")
    for number, shapes in enumerate(groups):
        flat, position = concatenate([part.groups[number] for part in parts]), 0
        # Only the end is padded, so a partition that is too short would shift all that follow.
        lengths = [part.groups[number].numel() for part in parts]
        longest = max(lengths)
        for part, length, following in zip(parts, lengths, lengths[1:], strict=False):
            if following and length != longest:
                raise _mismatch(part, "is shorter than other ranks' files")
        paddings = _paddings(parts[0], number, len(shapes))
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            if position + math.prod(shape) > flat.numel():
                raise _mismatch(parts[-1], f"ends before {quote(name)} does")
            yield name, _shaped(flat, position, shape)
            position += math.prod(shape) + padding
        unit = 2 * len(parts)
        if -(-position // unit) != -(-flat.numel() // unit):
            raise _mismatch(parts[-1], f"goes on after {quote_some(list(shapes)[-1:])}")


def _paddings(part: _Partition, group: int, count: int) -> list[int]:
    if part.paddings is None:
        return [0] * count
    with blaming(part.saved.file):
        match list_of(part.paddings, "param_alignment_paddings")[group : group + 1]:
            case [list(own)] if len(own) == count:
                return [count_of(padding, "a padding") for padding in own]
        raise Damaged("param_alignment_paddings does not fit the parameters")


def _cut_stage_3(
    groups: Sequence[dict[str, Shape]], parts: Sequence[_Partition]
) -> Iterator[tuple[str, LazyTensor]]:
    """Each rank has an equal share of each parameter, padded, and its shares lie end to end."""
    shapes = {name: shape for group in groups for name, shape in group.items()}
    if not parts[0].groups:
        raise _mismatch(parts[0], "has no weights")
    flats, position = [concatenate(part.groups) for part in parts], 0
    for name, shape in shapes.items():
        share = -(-math.prod(shape) // len(parts))
        if position + share > flats[0].numel():
            raise _mismatch(parts[0], f"ends before {quote(name)} does")
        shares = concatenate([flat.narrow(0, position, share) for flat in flats])
        yield name, _shaped(shares, 0, shape)
        position += share
    if position != flats[0].numel():
        raise _mismatch(parts[0], f"goes on after {quote_some(list(shapes)[-1:])}")


def _shaped(flat: LazyTensor, position: int, shape: Shape) -> LazyTensor:
    return reshape(flat.narrow(0, position, math.prod(shape)), shape)


def _mismatch(part: _Partition, how: str) -> CheckpointError:
    return CheckpointError(
        f"{part.saved.file} does not fit the model's shapes: it {how}; take all files from one save"
    )


def _ties(state: dict[Any, Any]) -> dict[str, str]:
    """The other names of tied weights, each with the name under which it is saved."""
    shared = state.get("shared_params") or {}
    if isinstance(shared, list):  # Pairs, in older releases.
        shared = {safe_key(p[0]): p[1] for p in shared if isinstance(p, list) and len(p) == 2}
    ties = named(shared, "shared_params")
    return {name: saved for name, saved in ties.items() if isinstance(saved, str)}
