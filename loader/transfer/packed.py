"""Packed parameters: whether a load has any, and the destination that fills what stores them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast, get_args

import torch
from torch import nn

from shardload.loader.adapters.recipes import low_rank_apart
from shardload.loader.core.copies import Copy, by_name
from shardload.loader.core.devices import free_bytes
from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.report import LoadReport, Note
from shardload.loader.core.values import Computed, Joined, LazyTensor, Stored
from shardload.loader.core.views import Permuted, Reshaped, Stack
from shardload.loader.plan.planner import Plan, Target
from shardload.loader.quant.packed_parts import (
    Block,
    Codes,
    Floats,
    LowRankUpdate,
    MatrixOffset,
    PackedPart,
    row_runs,
)
from shardload.loader.quant.packed_weight import HeldPart, Matrices, PackedWeight, is_packed
from shardload.loader.quant.recipe import Dequantize, is_quantized
from shardload.loader.ranks.agreement import Agreement
from shardload.loader.ranks.checks import host_shortage
from shardload.loader.storage.job import Advance
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.compute import Magnitudes
from shardload.loader.transfer.destinations import Allocation, Destination
from shardload.loader.transfer.value_checks import ABSURD


def parts_of(copies: Iterable[Copy[LazyTensor]]) -> list[PackedPart]:
    parts: list[PackedPart] = []
    for copy in by_name(copies):
        matrix, row, column = (0, *copy.start)[-3:]
        parts += _divide(copy.name, copy.source, MatrixOffset(matrix, row, column))
    return parts


def _divide(name: str, value: LazyTensor, place: MatrixOffset) -> Iterator[PackedPart]:
    if not value.numel():
        return
    dims = len(value.shape)
    if isinstance(value, Joined):
        for position, part in value.placed_parts():
            yield from _divide(name, part, place.moved(value.dim - dims, position))
    elif dims > 2 and value.shape[-3] > 1:
        for index in range(value.shape[-3]):
            yield from _divide(name, value.narrow(-3, index, 1), place.moved(-3, index))
    elif isinstance(value, Computed) and dims > 1 and (parts := _computed(name, value, place)):
        yield from parts
    else:
        yield PackedPart(name, place, "floats", (value,))


def _computed(name: str, value: Computed, place: MatrixOffset) -> list[PackedPart]:
    """Nothing, if the value has to be computed once and held as floats, as DoRA's does."""
    recipe, dims = value.recipe, len(value.shape)
    parts: list[PackedPart] = []
    if isinstance(recipe, Dequantize):
        parts = [PackedPart(name, place, "codes", (value,))]
    elif isinstance(recipe, Permuted) and recipe.order[-2:] == (dims - 1, dims - 2):
        turned = place._replace(transposed=not place.transposed)
        parts = list(_divide(name, recipe.block(value.start, value.shape), turned))
    elif isinstance(recipe, Reshaped):
        block = recipe.block(value.start, value.shape)
        if block and block.shape[-2:] == value.shape[-2:]:
            parts = list(_divide(name, block, place))
    elif apart := low_rank_apart(value):
        parts = list(_divide(name, apart[0], place))
        for (up, down, scale), transposed in apart[1]:
            beside = place._replace(transposed=place.transposed != transposed)
            parts.append(PackedPart(name, beside, "update", (up, down), scale))
    return parts if any(part.kind == "codes" for part in parts) else []


Quantized = Literal["auto", "packed", "dequantize"]

SHARE_FOR_WEIGHTS = 0.8
"""Of the free memory, for "auto". The rest is for activations and the KV cache."""


def quantized_mode(given: object) -> Quantized:
    mode = str(given).strip().lower()
    if mode not in get_args(Quantized):
        raise UsageError(f"quantized is {quote(given)}; use auto, packed or dequantize")
    return cast(Quantized, mode)


def bytes_to_run(nbytes: int) -> int:
    """The free memory from which "auto" dequantizes weights of this size."""
    return int(nbytes / SHARE_FOR_WEIGHTS)


def keeps_packed(
    plan: Plan,
    mode: Quantized | None,
    device: torch.device,
    agreement: Agreement,
    report: LoadReport,
) -> tuple[Plan, bool]:
    """All ranks make this call, and choose alike. The report gets the choice and its reason."""
    if mode is None or not any(map(is_quantized, plan.checkpoint.tensors.values())):
        return plan, False
    packs, reason = mode == "packed", "as asked"
    if mode == "auto":
        shortage = _shortage(bytes_to_run(plan.bytes_held), device, agreement)
        packs = shortage is not None
        reason = f"since {shortage or 'that fits in memory'}"
    report.backends["quantized weights"] = f"{'packed' if packs else 'dequantized'}, {reason}"
    return replace(plan, notes=list(map(_at_each_use, plan.notes))) if packs else plan, packs


def packed_apart(
    targets: Sequence[Target],
    packs: bool,
    device: torch.device | None,
    keep_equal: bool = False,
) -> tuple[list[Target], list[Destination]]:
    """The ordinary targets, and a destination for any that are packed or, with `packs`, can be."""
    packed = {t: None for t in targets if is_packed(t.tensor) or (packs and t.can_be_packed)}
    if not packed:
        return list(targets), []
    others = [target for target in targets if target not in packed]
    return others, [PackedParameters(packed, device, keep_equal)]


def _at_each_use(note: Note) -> Note:
    if note.kind == "cast" and note.reason.startswith("dequantized"):
        return note._replace(reason=f"{note.reason} at each use")
    return note


def _shortage(needed: int, device: torch.device, agreement: Agreement) -> str | None:
    job = "running them dequantized"
    if device.type == "cpu":
        shortage = host_shortage(needed, agreement, job)
        return shortage.text if shortage else None
    for rank, (needed_there, free) in enumerate(agreement.exchange([needed, free_bytes(device)])):
        if free is not None and needed_there > free:
            return (
                f"{job} needs {needed_there / 1e6:,.0f} MB on the GPU of rank {rank}, and "
                f"{free / 1e6:,.0f} MB are free"
            )
    return None


def packed_bytes(targets: Iterable[Target]) -> int:
    """What the targets hold, if all that can be are packed."""
    return sum(
        sum(map(_packed_size, target.copies)) if target.can_be_packed else target.tensor.nbytes
        for target in targets
    )


def _packed_size(whole: Copy[LazyTensor]) -> int:
    size = 0
    for copy in whole.by_kind():
        count = copy.source.shape[0] if isinstance(copy.source, Stack) else 1
        one = copy.member(0) if isinstance(copy.source, Stack) else copy
        size += count * sum(_bytes_of(part, copy.tensor) for part in parts_of([one]))
    return size


def _bytes_of(part: PackedPart, parameter: torch.Tensor) -> int:
    return sum(v.numel() * _dtype_of(part, v, parameter).itemsize for v in part.operands())


def _dtype_of(part: PackedPart, operand: LazyTensor, parameter: torch.Tensor) -> torch.dtype:
    return parameter.dtype if part.kind == "floats" else operand.dtype


@dataclass
class _Wanted:
    part: PackedPart
    operands: list[tuple[Copy[LazyTensor], list[int]]]
    """Each with the order in which it holds the dimensions."""


class PackedParameters(Destination):
    """A parameter that is packed already keeps the parts that the copies do not reach.

    With `keep_equal`, it also keeps those that stay the same. `device` is for parameters that are
    not packed yet.
    """

    def __init__(
        self,
        targets: Iterable[Target],
        device: torch.device | None,
        keep_equal: bool = False,
    ) -> None:
        self._reads: list[Copy[LazyTensor]] = []
        self._wanted: dict[Target, list[_Wanted]] = {}
        self._held: dict[Target, list[HeldPart]] = {}
        self._places: dict[Target, torch.device] = {}
        needs = []
        for target in targets:
            current, first = target.tensor, len(self._reads)
            old = current.matrices.by_key() if keep_equal and is_packed(current) else {}
            wanted, held = self._wanted[target], self._held[target] = [], []
            written = sum(copy.source.numel() for copy in target.copies)
            if is_packed(current) and written < current.numel():
                held += [h for h in current.matrices.parts() if _is_beside(h.part, target.copies)]
            for part in parts_of(target.copies):
                if old and (same := old.get(part.key())):
                    held.append(same)
                else:
                    operands = [self._add(current, part, value) for value in part.operands()]
                    wanted.append(_Wanted(part, operands))
            self._places[target] = place = device or current.device
            needs += [Allocation(read.tensor, place) for read in self._reads[first:]]
        self.needs, self.bytes_held = needs, sum(need.like.nbytes for need in needs)
        self.devices = set(self._places.values())

    def reserve(self, memory: Iterator[torch.Tensor]) -> list[Copy[LazyTensor]]:
        for read in self._reads:
            read.tensor = next(memory)
        self.devices = {read.tensor.device for read in self._reads} or self.devices
        return self._reads

    def check(self, reading: ReadContext, advance: Advance) -> None:
        magnitudes = Magnitudes(reading)
        for target, parts in self._wanted.items():
            for wanted in parts:
                part = wanted.part
                block = _block(part, [_turned_back(c.tensor, o) for c, o in wanted.operands])
                self._held[target].append(HeldPart(part, block))
                if not _bound(block) < min(ABSURD, torch.finfo(target.tensor.dtype).max):
                    copy = Copy.whole(part.name, part.values[0], target.tensor)
                    for run in row_runs(block.size, self._places[target]):
                        magnitudes.measure(copy, block.rows(*run, torch.float32))
        magnitudes.report()
        reading.check_values()

    def commit(self) -> None:
        for target, parts in self._held.items():
            weight = target.tensor
            if not is_packed(weight) or target.untied:
                matrices = Matrices(tuple(weight.shape), weight.dtype, self._places[target])
                old, weight = weight, PackedWeight(matrices)
                # A subclass becomes a parameter by this mark, which is all that nn.Parameter adds.
                mark = {"_is_param": isinstance(old, nn.Parameter)}
                vars(weight).update(vars(old) | vars(weight) | mark)  # Such as a weight_loader.
                for entry in target.entries:
                    entry.install(weight)
            weight.matrices.hold(parts)

    def _add(
        self, parameter: torch.Tensor, part: PackedPart, value: LazyTensor
    ) -> tuple[Copy[LazyTensor], list[int]]:
        order = list(range(len(value.shape)))
        if isinstance(value, Stored):  # As the file has it, so that the engine just copies it.
            order.sort(key=[-stride for stride in value.strides].__getitem__)
            value = value.permute(order)
        template = torch.empty(value.shape, dtype=_dtype_of(part, value, parameter), device="meta")
        self._reads.append(Copy.whole(part.name, value, template))
        return self._reads[-1], order


def _is_beside(part: PackedPart, copies: Iterable[Copy[LazyTensor]]) -> bool:
    """False if the copies replace it."""
    place, (rows, columns) = part.place, part.size
    box = (
        (place.matrix, place.matrix + 1),
        (place.row, place.row + rows),
        (place.column, place.column + columns),
    )
    covered = 0
    for copy in copies:
        sides = zip(box, (0, *copy.start)[-3:], (1, *copy.stop)[-3:], strict=True)
        covered += math.prod(
            max(0, min(end, stop) - max(at, start)) for (at, end), start, stop in sides
        )
    if 0 < covered < rows * columns:
        raise CheckpointError(
            f"{quote(part.name)} is packed in one piece, and only some of that is given; give all"
        )
    return not covered


def _turned_back(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return tensor if order == sorted(order) else tensor.movedim(sorted(order), order)


def _block(part: PackedPart, tensors: list[torch.Tensor]) -> Block:
    if part.kind == "update":
        return LowRankUpdate(tensors[0], tensors[1], part.scale)
    if part.kind == "floats":
        return Floats(tensors[0].reshape((1, *tensors[0].shape)[-2:]))
    [value] = part.values
    assert isinstance(value, Computed) and isinstance(value.recipe, Dequantize)
    return Codes(value.recipe, value.start, value.shape, tensors)


def _bound(block: Block) -> float:
    """Of its magnitudes, without expanding it. Floats were checked while they were read."""
    if isinstance(block, LowRankUpdate):
        up, down = (float(factor.abs().amax()) for factor in (block.up, block.down))
        return abs(block.scale) * len(block.down) * up * down
    if isinstance(block, Codes):
        return block.recipe.bound(block.start, block.shape, block.stored)
    return 0
