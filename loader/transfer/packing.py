"""The destination of packed parameters. The tensors that store them are filled as any others."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import PLAIN_FLOATS
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.patterns import matches
from shardload.loader.core.values import Computed, LazyTensor, Stored
from shardload.loader.damage.check import refuse_damage
from shardload.loader.damage.roles import is_essential, is_table
from shardload.loader.engine.job import Advance
from shardload.loader.engine.reading import Reading
from shardload.loader.packed.blocks import Block, Codes, Floats, Update
from shardload.loader.packed.layout import Part, parts_of
from shardload.loader.packed.matrices import HeldPart, Matrices
from shardload.loader.packed.weight import PackedWeight, is_packed
from shardload.loader.planning.plan import Target
from shardload.loader.quantized.recipe import Dequantize
from shardload.loader.transfer.destinations import Allocation, Destination


def packed_bytes(targets: Iterable[Target]) -> int:
    """What the targets hold, if all that can be are packed."""
    return sum(
        sum(_bytes_of(part, target.tensor) for part in parts_of(target.copies))
        if target.can_be_packed
        else target.tensor.nbytes
        for target in targets
    )


def _bytes_of(part: Part, parameter: torch.Tensor) -> int:
    return sum(v.numel() * _dtype_of(part, v, parameter).itemsize for v in part.operands())


def _dtype_of(part: Part, operand: LazyTensor, parameter: torch.Tensor) -> torch.dtype:
    return parameter.dtype if part.kind == "floats" else operand.dtype


@dataclass
class _Wanted:
    part: Part
    operands: list[tuple[Copy[LazyTensor], list[int]]]
    """Each with the order in which it holds the dimensions."""


class Packing(Destination):
    """A parameter that is packed already keeps the parts that the copies do not reach.

    With `keep_equal`, it also keeps those that stay the same. `device` is for parameters that are
    not packed yet.
    """

    def __init__(
        self,
        targets: Iterable[Target],
        device: torch.device | None,
        allow_values: Collection[str] = (),
        keep_equal: bool = False,
    ) -> None:
        self._allowed = allow_values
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

    def check(self, reading: Reading, advance: Advance) -> None:
        problems = []
        for target, parts in self._wanted.items():
            for wanted in parts:
                part = wanted.part
                block = _block(part, [_turned_back(c.tensor, o) for c, o in wanted.operands])
                self._held[target].append(HeldPart(part, [(part.place, block)]))
                if (problem := _damage_in(block)) and _matters(target, part.name, self._allowed):
                    problems.append(f"{quote(part.name)}: {problem}")
        refuse_damage(set(problems))

    def commit(self) -> None:
        for target, parts in self._held.items():
            weight = target.tensor
            if not is_packed(weight) or target.untied:
                looked_up = any(is_table(entry.module) for entry in target.entries)
                place = self._places[target]
                matrices = Matrices(tuple(weight.shape), weight.dtype, place, looked_up)
                old, weight = weight, PackedWeight(matrices)
                # A subclass becomes a parameter by this mark, which is all that nn.Parameter adds.
                mark = {"_is_param": isinstance(old, nn.Parameter)}
                vars(weight).update(vars(old) | vars(weight) | mark)  # Such as a weight_loader.
                for entry in target.entries:
                    entry.install(weight)
            weight.matrices.hold(parts)

    def _add(
        self, parameter: torch.Tensor, part: Part, value: LazyTensor
    ) -> tuple[Copy[LazyTensor], list[int]]:
        order = list(range(len(value.shape)))
        if isinstance(value, Stored):  # As the file has it, so that the engine just copies it.
            order.sort(key=[-stride for stride in value.strides].__getitem__)
            value = value.permute(order)
        template = torch.empty(value.shape, dtype=_dtype_of(part, value, parameter), device="meta")
        self._reads.append(Copy.whole(part.name, value, template))
        return self._reads[-1], order


def _is_beside(part: Part, copies: Iterable[Copy[LazyTensor]]) -> bool:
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


def _block(part: Part, tensors: list[torch.Tensor]) -> Block:
    if part.kind == "update":
        return Update(tensors[0], tensors[1], part.scale)
    if part.kind == "floats":
        return Floats(tensors[0].reshape((1, *tensors[0].shape)[-2:]))
    [value] = part.values
    assert isinstance(value, Computed) and isinstance(value.recipe, Dequantize)
    return Codes(value.recipe, value.start, value.shape, tensors)


def _damage_in(block: Block) -> str | None:
    """The engine has checked the scales that are tensors of floats, but not those among codes."""
    if not isinstance(block, Codes) or any(s.element in PLAIN_FLOATS for s in block.recipe.sources):
        return None
    try:
        block.recipe.check(block.start, block.shape, block.stored)
    except CheckpointError as error:
        return str(error)
    return None


def _matters(target: Target, name: str, allowed: Collection[str]) -> bool:
    if any(matches(n, allowed) for n in (name, *(entry.name for entry in target.entries))):
        return False
    return any(is_essential(e.module, e.attribute, e.tensor) for e in target.entries)
