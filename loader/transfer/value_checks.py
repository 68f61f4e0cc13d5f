"""The checks that need values: for NaN, huge values and runs of zeros, and for tied weights."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import torch
from torch import nn

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import quote, refuse_if
from shardload.loader.core.files import ByteSource, range_reader
from shardload.loader.core.names import is_embedding, is_mask_or_bound, matches
from shardload.loader.core.values import LazyTensor, Stored, blocks
from shardload.loader.plan.entries import StateEntries
from shardload.loader.plan.planner import Plan, Target, match_names
from shardload.loader.quant.recipe import is_quantized
from shardload.loader.storage.ranges import fetched_ahead, remote_needs
from shardload.loader.storage.read_context import OutOfRange, ReadContext, ValueStats
from shardload.loader.storage.tensors import is_in_memory
from shardload.loader.transfer.moving import read_tensor

# By name, since engines and libraries have classes of their own. The nearest ancestor decides: an
# embedding may be a kind of linear layer, and a head a kind of embedding.
_LAYER = re.compile(r"(?P<table>Embedding$)|Linear|LMHead")
_NOT_OF_TOKENS = re.compile(r"pos(?!t)|wpe|type|segment|bias|rel_")
_ONLY_IN_TRAINING = ("masked_spec_embed",)  # wav2vec 2.0 and its kin were saved with it unset.


class Role(IntEnum):
    """What a tensor is to its model. Of tied ones, the highest counts."""

    SPARE = 0
    """Tokens use only their own rows, and released models have junk in those of no token."""
    LIMIT = 1
    """A mask, a bound or a divisor, which may be huge or infinite."""
    ESSENTIAL = 2


Holders = dict[str, Role]
"""The model's names for one tensor."""


def holders_by_name(model: nn.Module) -> dict[str, Holders]:
    """For the name of each parameter and buffer, also those that are tied to it."""
    by_tensor: dict[int, Holders] = defaultdict(dict)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                name = f"{prefix}.{attribute}".removeprefix(".")
                by_tensor[id(tensor)][name] = role_of(name, module)
    return {name: holders for holders in by_tensor.values() for name in holders}


def role_of(name: str, module: nn.Module) -> Role:
    owner, attribute = f"..{name}".split(".")[-2:]
    is_of_tokens = (
        attribute == "weight" and _is_table_layer(module) and not _NOT_OF_TOKENS.search(owner)
    )
    if is_of_tokens or attribute in _ONLY_IN_TRAINING:
        return Role.SPARE
    is_limit = is_mask_or_bound(attribute) or attribute.endswith("global_scale")
    return Role.LIMIT if is_limit else Role.ESSENTIAL


def _is_table_layer(module: nn.Module) -> bool:
    layer = next(filter(None, (_LAYER.search(c.__name__) for c in type(module).__mro__)), None)
    return bool(layer and layer["table"])


# Runs of zeros that no training leaves, as an unfinished download or a failed disk does.
# Whole rows and matrices are often zero on purpose. A run that begins in the middle of a row and
# goes on into other tensors, or ends in the middle of a row too, knows nothing of the model.

_SHORTEST_RUN = 512  # A sector.
_PAGE = 4096
_WIDEST_VALUE = 8
_SHORTEST_CROSSING = 32  # Numbers may well begin with a few zero bytes.
_SAMPLE_ELEMENTS = 4096
_FEWEST_SAMPLES = 8
_LARGEST_READ = 4 << 20

Read = Callable[[int, int], bytes]
FileContents = Sequence[tuple[str, Stored]]
"""What lies in one file, by the name of the tensor that is made from it."""


def damaged_runs(
    file: ByteSource, suspects: Collection[int], layout: Callable[[], FileContents]
) -> Iterator[tuple[range, list[str]]]:
    """Among the runs at the `suspects` offsets. Each comes with the tensors in it, in order."""
    file.read_ahead(range(at - _SHORTEST_RUN, at + _SHORTEST_RUN) for at in suspects)
    with range_reader(file) as read:
        runs = [run for run in _runs_at(read, sorted(suspects)) if len(run) >= _SHORTEST_RUN]
        views = sorted(layout() if runs else (), key=lambda named: named[1].offset)
        starts = np.array([view.offset for _, view in views], dtype=np.int64)
        ends = starts + [view.span for _, view in views]
        for run in runs:
            covered = np.minimum(ends, run.stop) - np.maximum(starts, run.start)
            is_reached = covered >= np.minimum(ends - starts, _SHORTEST_CROSSING)
            first = [views[n] for n in np.flatnonzero((starts < run.start) & (covered > 0))[:1]]
            later = [views[n] for n in np.flatnonzero((starts >= run.start) & is_reached)]
            view = next((view for _, view in first if view.span == view.nbytes), None)
            others = [other for _, other in later]
            if _is_a_lost_tail(run, view, others) or (
                view and _ignores_the_rows(read, run, view, others)
            ):
                yield run, list(dict.fromkeys(name for name, _ in (*first, *later)))


def _runs_at(read: Read, offsets: Sequence[int]) -> Iterator[range]:
    stop = 0
    for offset in offsets:
        if offset >= stop:
            stop = offset + _zeros_beside(read, offset, backwards=False)
            yield range(offset - _zeros_beside(read, offset, backwards=True), stop)


def _zeros_beside(read: Read, offset: int, backwards: bool) -> int:
    count, size = 0, _SHORTEST_RUN
    while True:
        first = max(offset - count - size, 0) if backwards else offset + count
        data = read(first, offset - count - first if backwards else size)
        zeros = len(data) - len(data.rstrip(b"\0") if backwards else data.lstrip(b"\0"))
        count += zeros
        if zeros < size:
            return count
        size = min(2 * size, _LARGEST_READ)


def _is_a_lost_tail(run: range, view: Stored | None, others: Sequence[Stored]) -> bool:
    """Where rows say nothing: the run begins on a page, or in bytes whose rows are unknown."""
    matrices = {other.offset for other in others if len(other.shape) > 1}
    if len(matrices) < 2 or run.stop < others[0].file.size:
        return False
    if view is None:
        return others[0].offset - run.start >= _SHORTEST_CROSSING
    page = run.start + -run.start % _PAGE  # The value before it may end in zero bytes.
    return page - run.start < view.element.size and page < view.offset + view.nbytes


def _keeps_to_pages(run: range, file: ByteSource) -> bool:
    """The values beside it may begin or end with zero bytes."""
    return max(-run.start % _PAGE, run.stop % _PAGE if run.stop < file.size else 0) < _WIDEST_VALUE


def _ignores_the_rows(read: Read, run: range, view: Stored, others: Sequence[Stored]) -> bool:
    """For a run that begins within `view`, which is dense, and reaches the `others`."""
    size, total = view.element.size, view.numel()
    first, stop = math.ceil((run.start - view.offset) / size), (run.stop - view.offset) // size
    if min(first, total) < _FEWEST_SAMPLES:
        return False
    row = max(length for length, step in zip(view.shape, view.strides, strict=True) if step == 1)
    sample = max(_SAMPLE_ELEMENTS, 2 * row)

    def chance(begin: int, end: int) -> int:
        """Pruned and padded rows have runs of zeros too, but then their neighbours do as well."""
        data = np.frombuffer(read(view.offset + begin * size, (end - begin) * size), np.uint8)
        nonzero = np.flatnonzero(data.reshape(-1, size).any(axis=1))
        return 2 * int(np.diff(nonzero, prepend=-1, append=end - begin).max()) - 1

    before, cut = (max(first - sample, 0), first), -first % row
    if row == total:  # Padding leaves zeros at the end of a vector, and fusing in its middle.
        is_suspect = any(len(o.shape) > 1 and o.offset + o.nbytes <= run.stop for o in others)
    elif stop < total:
        ends = (max if _keeps_to_pages(run, view.file) else min)(cut, stop % row)
        cut = min(ends, stop - first)
        is_suspect = len(run) >= _PAGE and cut > 1 and cut > chance(stop, min(stop + sample, total))
    else:
        is_suspect = bool(others) or (run.stop == view.file.size and first + row < total)
    return is_suspect and cut > chance(*before)


ABSURD = 1e9
"""Trained weights stay below a few thousand. One flipped bit gives an ordinary one 1e30 or more."""

Uses = Mapping[str, tuple[LazyTensor, Holders]]
"""For each name in a checkpoint, its tensor and what the model holds that in."""


Finding = tuple[list[str], str, Role]
"""The tensors, what is wrong with them, and the lowest role in which that is refused."""


@dataclass
class ValueCheck:
    """Refuses damage. It only warns of what may be junk in a spare tensor."""

    uses: Callable[[], Uses]
    """Asked only if something was found."""
    allowed: Collection[str]
    warnings: dict[str, str] = field(default_factory=dict)

    def __call__(self, stats: ValueStats) -> None:
        uses = functools.cache(self.uses)
        problems = []
        for names, predicate, refused in (*_bad_values(stats, uses), *_bad_zeros(stats, uses)):
            for name in names:
                # An engine may put a tensor aside, to use it in a way that we do not see.
                unseen = {name: Role.SPARE if is_embedding(name) else Role.ESSENTIAL}
                held = (name in uses() and uses()[name][1]) or unseen
                if any(matches(each, self.allowed) for each in (name, *held)):
                    continue
                if (role := max(held.values())) >= refused:
                    problems.append(f"{quote(name)} {predicate}")
                    break
                if role is Role.SPARE:
                    reason = f"it {predicate}; that is harmless only in rows that no input uses"
                    self.warnings.setdefault(name, reason)
        refuse_if(
            sorted(problems),
            "the weights are damaged; download or save them again. If such values are meant, "
            "name the tensors in allow_values (--allow-values)",
        )


def _bad_values(stats: ValueStats, uses: Callable[[], Uses]) -> Iterable[Finding]:
    by_place: dict[tuple[str, ByteSource | None], list[OutOfRange]] = defaultdict(list)
    for extreme in stats.out_of_range:
        # A result that is merely too large for its dtype has a better message of its own.
        is_absurd = extreme.largest > ABSURD and (extreme.file or not extreme.overflowed)
        if extreme.has_nan or extreme.has_infinity or is_absurd:
            by_place[extreme.name, extreme.file].append(extreme)
    findings = []
    for (name, file), out_of_range in by_place.items():
        refused = Role.ESSENTIAL
        if any(extreme.has_nan for extreme in out_of_range):
            value, refused = "NaN", Role.LIMIT
        elif any(extreme.has_infinity for extreme in out_of_range):
            value = "infinity"
        elif (name, None) not in by_place and name in uses() and is_quantized(uses()[name][0]):
            continue  # The divisor of tiny weights is huge. The weights themselves are checked.
        else:
            value = f"a value of magnitude {max(extreme.largest for extreme in out_of_range):.3g}"
        findings.append((name, file, value, refused))
    stored = {name for name, file, *_ in findings if file is not None}
    for name, file, value, refused in findings:
        if file is not None:
            yield [name], f"gets {value} from {file}", refused
        elif name not in stored:  # Otherwise this only follows from that.
            yield [name], f"gets {value} from the arithmetic of its scales or adapters", refused


def _bad_zeros(stats: ValueStats, uses: Callable[[], Uses]) -> Iterable[Finding]:
    @functools.cache
    def layouts() -> Mapping[ByteSource, FileContents]:
        by_file: dict[ByteSource, list[tuple[str, Stored]]] = defaultdict(list)
        for name, (value, _) in uses().items():
            for part in value.stored_parts():
                if part.numel() and part.element.bits % 8 == 0:
                    by_file[part.file].append((name, part))
        return by_file

    def layout_of(file: ByteSource) -> FileContents:
        return layouts()[file]

    for file, suspects in stats.zeros.items():
        for run, names in damaged_runs(file, suspects, functools.partial(layout_of, file)):
            place = f"the {len(run):,} zero bytes of {file} from offset {run.start:,} on"
            # Junk has runs of zeros too, but they do not keep to the pages of the file.
            refused = Role.SPARE if _keeps_to_pages(run, file) else Role.LIMIT
            yield names, f"lies in {place}, as after a copy that did not finish", refused


def uses_in_plan(model: nn.Module, entries: StateEntries, checkpoint: Checkpoint) -> Uses:
    # From the entries, since a foreign loader may have changed the model by now.
    holders = {
        entry: {e.name: role_of(e.name, e.module) for e in tied}
        for tied in entries.ties()
        for entry in tied
    }
    return {
        name: (checkpoint[name], holders[entry])
        for entry, names in match_names(model, entries, checkpoint).received.items()
        for name in names.values()
    }


def differing_ties(
    plan: Plan, part: int, parts: int, poll: Callable[[], None]
) -> list[tuple[str, str]]:
    """The tied pairs that differ in this one of `parts` shares of their blocks."""
    checkpoint = plan.checkpoint

    def differ(a: Target, b: Target) -> bool:
        # Of tensors that were given in memory, the rank may have only what its plan reads.
        boxes = ([(copy.start, copy.stop) for copy in side.copies] for side in (a, b))
        if is_in_memory(checkpoint) and a.copies and next(boxes) == next(boxes):
            pairs = zip(a.copies, b.copies, strict=True)
            return any(_values_differ(x.source, y.source, 0, 1, poll) for x, y in pairs)
        return a.sources.keys() != b.sources.keys() or any(
            _values_differ(checkpoint[name], checkpoint[b.sources[shard]], part, parts, poll)
            for shard, name in a.sources.items()
        )

    return [
        (a.name, b.name)
        for target in plan.targets
        for a, b in itertools.combinations((target, *target.tied), 2)
        if differ(a, b)
    ]


def _values_differ(
    a: LazyTensor, b: LazyTensor, part: int, parts: int, poll: Callable[[], None]
) -> bool:
    if a is b or a == b:  # Views of the same bytes, as torch files store ties.
        return False
    if a.shape != b.shape:
        return True
    ours = itertools.islice(blocks(a.shape), part, None, parts)
    pairs, reading = [(a.crop(*block), b.crop(*block)) for block in ours], ReadContext()
    with closing(fetched_ahead(pairs, lambda pair: remote_needs(*pair), reading, poll)) as arrivals:
        for pair in arrivals:
            poll()
            left, right = (read_tensor(side, reading=reading) for side in pair)
            reading.check_values()
            common = torch.promote_types(left.dtype, right.dtype) if a.dtype != b.dtype else a.dtype
            left, right = (side.to(common).reshape(-1).view(torch.uint8) for side in (left, right))
            if left.numpy().tobytes() != right.numpy().tobytes():
                return True
    return False
