"""What a reload writes: the tensors that changed or were given, for a config that stays.

Conversions and adapters work on whole checkpoints. So the given tensors take their places among
placeholders for the last one, and only what is made from them is written.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardload.loader.adapters.prepare import Adapters, prepare
from shardload.loader.adapters.vocabulary import find_tie
from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.config import JsonObject
from shardload.loader.core.copies import Copy, by_name
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.files import ByteSource
from shardload.loader.core.names import is_head, respelled
from shardload.loader.core.tensors import Packed
from shardload.loader.core.values import Joined, LazyTensor, replaced
from shardload.loader.formats.components import Pipeline
from shardload.loader.plan.entries import StateEntries, StateEntry
from shardload.loader.plan.model import ToLayout, with_defaults
from shardload.loader.plan.planner import ALLOWED_MISSING, Plan, Target
from shardload.loader.plan.regions import TensorMismatch
from shardload.loader.quant.input_scales import lacking_input_scales
from shardload.loader.quant.methods import NOTHING_QUANTIZED
from shardload.loader.storage.tensors import Placeholder, placeholders_for

# Where a model came from, how it was stored or trained, and how its text is framed.
_WITHOUT_EFFECT = re.compile(
    r"_(?!class_name).*|.*(version|_token_id|dropout|dropout_rate|_pdrop|loss_coef)"
    r"|(torch_)?dtype|architectures|auto_map|name_or_path|use_cache|initializer_(range|factor)"
    r"|quantization_config|gradient_checkpointing|task_specific_params|transformers\.js_config"
    r"|transformers_weights|notes"
    r"|tie_word_embeddings"  # The tensors decide that.
)


def attributes_to_follow(
    model: nn.Module, checkpoint: Checkpoint, built_from: JsonObject | None
) -> dict[str, object]:
    """What to set on the model along with the weights. Raises if it would have to be rebuilt.

    The config is compared with `built_from`, unless the model reads configs itself.
    """
    attributes = with_defaults(model).attributes_from(checkpoint) or {}
    built: Any = getattr(model, "config", None)
    if "config" in attributes:
        wanted: Any = attributes.pop("config")
        sides = [] if wanted == built else [dataclasses.asdict(side) for side in (built, wanted)]
    else:
        if built_from is None and hasattr(built, "to_dict"):
            built_from = built.to_dict()
        sides = [built_from or {}, checkpoint.config or {}]
        differ = all(sides) and sides[0] != sides[1]
        sides = [_with_defaults(side) for side in sides] if differ else []
    refuse_if(
        list(_differences(sides[0], sides[1])) if sides else [],
        f"the config of {checkpoint.source} describes another model, and a reload can neither "
        "resize parameters nor change what is computed; load it as a new model",
    )
    return attributes


def _differences(built: Any, wanted: Any, path: str = "") -> Iterator[str]:
    if isinstance(built, Mapping) and isinstance(wanted, Mapping):
        for key in {**built, **wanted}:
            if not _WITHOUT_EFFECT.fullmatch(str(key)):
                yield from _differences(built.get(key), wanted.get(key), f"{path}.{key}")
    elif isinstance(built, tuple) and isinstance(wanted, tuple) and len(built) == len(wanted):
        for index, pair in enumerate(zip(built, wanted, strict=True)):
            yield from _differences(*pair, path=f"{path}.{index}")
    elif built != wanted:
        yield f"{quote(path[1:])} is {quote(wanted)}, but the model has {quote(built)}"


def _with_defaults(config: JsonObject) -> JsonObject:
    """As today's transformers reads it: its releases spell the same settings differently."""
    from transformers import CONFIG_MAPPING

    try:
        return dict(CONFIG_MAPPING[config["model_type"]](**copy.deepcopy(config)).to_dict())
    except Exception:  # An unknown architecture, or whatever its own checks raise.
        return config


Values = Mapping[str, LazyTensor]


def changed_since(before: Values, now: Values) -> Values:
    """All of them, unless both have the same names."""
    if before is now:
        return {}
    if before.keys() != now.keys():
        return now
    return {n: v for n, v in now.items() if v is not before[n] and v.key() != before[n].key()}


def only_changed(plan: Plan, changed: Collection[str], written: set[StateEntry]) -> Plan:
    """The copies of `changed` tensors, and all those of entries that were `written` to."""
    targets = []
    for target in plan.targets:
        is_all = all(map(changed.__contains__, target.sources.values()))
        copies = (
            target.copies if is_all else [c for c in by_name(target.copies) if c.name in changed]
        )
        # A packed parameter is laid out anew, and finds for itself which of its parts stay.
        if not written.isdisjoint(target.entries) or (copies and isinstance(target.tensor, Packed)):
            targets.append(target)
        elif copies:
            targets.append(replace(target, copies=copies))
    return replace(plan, targets=targets)


def refuse_untying(plan: Plan) -> None:
    source = plan.checkpoint.source
    untied = [target.name for target in plan.targets if target.untied]
    refuse_if(
        [f"{quote(name)} differs from the tensor that it is tied to" for name in untied],
        f"{source} would untie parameters that share memory; load it as a new model",
    )


def plan_few(
    checkpoint: Checkpoint, changed: Values, before: Values, entries: StateEntries
) -> Plan | None:
    """The copies of the changed tensors alone, or None where only a whole plan can check them.

    A tensor with the name and shape of one that passed all checks goes to the same place.
    """
    if before.keys() != checkpoint.tensors.keys():
        return None
    routes = entries.routes()
    tied = {entry for group in entries.ties() if len(group) > 1 for entry in group}
    targets = []
    for name, value in changed.items():
        entry, shard_id = routes.get(name, (None, None))
        if entry is None or entry in tied or value.shape != before[name].shape:
            return None
        if isinstance(entry.tensor, Packed):
            return None
        try:
            new, old = (entry.plan(name, side, shard_id) for side in (value, before[name]))
        except TensorMismatch:
            return None
        pairs = zip(new, old, strict=True)
        if copies := [part for copy, was in pairs for part in _differing(copy, was.source)]:
            targets.append(Target([entry], {shard_id: name}, copies))
    return Plan(checkpoint, targets, checkpoint.notes)


def _differing(copy: Copy[LazyTensor], previous: LazyTensor) -> Iterator[Copy[LazyTensor]]:
    """The parts of a copy that differ from what is there: single experts, of a stack of them."""
    source = copy.source
    if not source.numel() or source is previous or source.key() == previous.key():
        return
    joined = source if isinstance(source, Joined) else previous
    if not isinstance(joined, Joined):
        yield copy
        return
    axis = joined.dim + len(copy.start) - len(source.shape)
    for position, part in joined.placed_parts():
        new, old = (
            part if side is joined else side.narrow(joined.dim, position, part.shape[joined.dim])
            for side in (source, previous)
        )
        start = replaced(copy.start, axis, copy.start[axis] + position)
        yield from _differing(Copy(copy.name, new, copy.tensor, start), old)


def with_only(checkpoint: Checkpoint, tensors: Mapping[str, LazyTensor]) -> Checkpoint:
    used = {part.file for value in tensors.values() for part in value.stored_parts()}
    files = tuple(file for file in checkpoint.files if file in used)
    return replace(checkpoint, tensors=tensors, files=files)


def with_adapters(
    entries: StateEntries, base: Checkpoint, adapters: Adapters, layout: ToLayout
) -> Checkpoint:
    """A head that an adapter has untied keeps its memory, so a tied table must then fill both."""
    merged = prepare(base, adapters, dequantize=False, layout=layout)
    if all(name in merged for name in _own_heads(entries)):
        return merged
    tie = find_tie(merged)
    if tie is None or tie.head not in _own_heads(entries):
        return merged
    return derived(merged, {tie.head: tie.stored, **merged.tensors})


def _own_heads(entries: StateEntries) -> list[str]:
    return [tied[0].name for tied in entries.ties() if len(tied) == 1 and is_head(tied[0].name)]


def among_the_rest(
    entries: StateEntries,
    last: Checkpoint | None,
    given: Checkpoint,
    adapters: Adapters,
    layout: ToLayout,
) -> Checkpoint:
    """`given`, with the adapters, as a part of the `last` checkpoint if it has that one's names."""
    if not given:
        raise CheckpointError(f"{given.source} has no tensors")
    if not last:
        return prepare(given, dequantize=False)
    rest = placeholders_for(last)
    given = _under_tied_names(given, last, entries)
    _require_known_layout(given, rest, layout)
    refuse_if(
        list(map(quote, lacking_input_scales(given, last))),
        f"{last.source} scales the inputs of these quantized weights; give those scales too",
    )
    if whole := _placed(given, rest) or _placed(given, layout(rest)):
        return with_adapters(entries, whole, adapters, layout)
    if adapters:
        raise CheckpointError(
            f"the adapters of the model cannot be applied to {given.source}, whose names or shapes "
            f"are not those of {rest.source}; give those, or reload all"
        )
    return prepare(given, dequantize=False)


def _require_known_layout(
    given: Checkpoint, rest: Checkpoint, layout: Callable[[Checkpoint], Checkpoint]
) -> None:
    """A square stack of experts fits the model, and also files that store it transposed."""
    squares = [n for n, v in given.items() if len(v.shape) == 3 and v.shape[1] == v.shape[2]]
    if squares and _placed(given, rest) and _placed(given, in_memory := layout(rest)):
        names = respelled({n: given[n] for n in squares}, rest.tensors, "", []).values()
        refuse_if(
            [quote(n) for n in names if n in in_memory and in_memory[n].key() != rest[n].key()],
            f"{rest.source} has these square stacks in another layout than the model, and they "
            "could be in either; give the experts' other stack too",
        )


def _under_tied_names(given: Checkpoint, last: Checkpoint, entries: StateEntries) -> Checkpoint:
    """A tied table that is given under one name replaces all that `last` has of it.

    The model's memory cannot tell what is tied, since an adapter may have untied its head.
    """
    if (tie := find_tie(last)) is None or tie.head is None:
        return given
    names = respelled(given.tensors, {*last, *tie.names}, "", [])
    if len(found := [name for name, known in names.items() if known in tie.names]) != 1:
        return given
    stored = [name for name in tie.names if name in last]
    if len(stored) > 1 and tie.head in _own_heads(entries):
        try:
            if not torch.equal(last[tie.head].read(), tie.stored.read()):
                return given
        except CheckpointError as error:
            raise CheckpointError(
                f"only {last.source} can tell whether {quote(tie.head)} is tied, and {error}; "
                f"give {quote_some(stored)} together"
            ) from None
    others = {known: given[name] for name, known in names.items() if name not in found}
    return replace(given, tensors=others | dict.fromkeys(stored, given[found[0]]))


def _placed(given: Checkpoint, rest: Checkpoint) -> Checkpoint | None:
    names = respelled(given.tensors, rest.tensors, "", [])
    tensors = {known: given[name] for name, known in names.items()}
    fit = all(name in rest and rest[name].shape == value.shape for name, value in tensors.items())
    if not fit or len(tensors) < len(given):
        return None
    own = {field: getattr(given, field) for field in ("source", "folder", "files", "notes")}
    if isinstance(given, Pipeline) or not isinstance(rest, Pipeline):
        own["config"] = given.config
    return replace(rest, tensors={**rest.tensors, **tensors}, **own)


def made_from(given: Checkpoint, whole: Checkpoint) -> Checkpoint:
    """The tensors of `whole` that have any part in `given`."""
    files = _files_in(given)
    return replace(whole, tensors={n: v for n, v in whole.items() if _is_given(v, files)})


def only_given(plan: Plan, given: Checkpoint) -> Plan:
    files, targets = _files_in(given), []
    for target in plan.targets:
        if copies := [p for copy in by_name(target.copies) for p in _given_parts(copy, files)]:
            targets.append(replace(target, copies=copies))
    notes = [note for note in plan.notes if note.reason not in (ALLOWED_MISSING, NOTHING_QUANTIZED)]
    return replace(plan, targets=targets, notes=notes)


def _files_in(checkpoint: Checkpoint) -> set[ByteSource]:
    return {file for value in checkpoint.values() for file in _files_of(value)}


def _given_parts(copy: Copy[LazyTensor], files: set[ByteSource]) -> Iterator[Copy[LazyTensor]]:
    if not _is_given(copy.source, files):
        return
    lacking = sorted(str(f) for f in _files_of(copy.source) - files if isinstance(f, Placeholder))
    if not lacking:
        yield copy
    elif parts := _halves(copy):
        for part in parts:
            yield from _given_parts(part, files)
    else:
        raise CheckpointError(
            f"{quote(copy.name)} is also made from {quote_some(lacking)}; give that too"
        )


def _halves(copy: Copy[LazyTensor]) -> list[Copy[LazyTensor]]:
    """Smaller copies, of which some are made from fewer tensors: the experts of a stack."""
    source, count = copy.source, len(_files_of(copy.source))
    if isinstance(source, Joined):
        return list(copy.unjoined())
    for dim, size in enumerate(source.shape):
        halves = [copy.narrow(dim, 0, size // 2), copy.narrow(dim, size // 2, size - size // 2)]
        if size > 1 and any(len(_files_of(half.source)) < count for half in halves):
            return halves
    return []


def _is_given(value: LazyTensor, files: set[ByteSource]) -> bool:
    """Wholly or in part. A tensor that uses no file, such as padding, is no placeholder."""
    used = _files_of(value)
    return not used or not used.isdisjoint(files)


def _files_of(value: LazyTensor) -> set[ByteSource]:
    return {part.file for part in value.stored_parts()}
