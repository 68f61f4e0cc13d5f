"""Loading packed parameters: the tensors that store them become targets of the ordinary move."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from shardload.loader.core.dtypes import PLAIN_FLOATS
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.patterns import matches
from shardload.loader.core.values import Computed, LazyTensor, Stored
from shardload.loader.damage.check import refuse_damage
from shardload.loader.damage.roles import is_essential, is_table
from shardload.loader.packed.blocks import Block, Codes, Floats, Update
from shardload.loader.packed.layout import Part, can_be_packed, parts_of
from shardload.loader.packed.matrices import HeldPart, Matrices
from shardload.loader.packed.weight import PackedWeight, is_packed
from shardload.loader.planning.plan import Step, Target
from shardload.loader.quantized.recipe import Dequantize


def packed_bytes(targets: Iterable[Target]) -> int:
    """What the targets hold, if all that can be are packed."""
    return sum(
        sum(_bytes_of(part, target.entries[0].tensor) for part in parts_of(target))
        if can_be_packed(target)
        else target.entries[0].tensor.nbytes
        for target in targets
    )


def _bytes_of(part: Part, parameter: torch.Tensor) -> int:
    return sum(v.numel() * _dtype_of(part, v, parameter).itemsize for v in part.operands())


def _dtype_of(part: Part, operand: LazyTensor, parameter: torch.Tensor) -> torch.dtype:
    return parameter.dtype if part.kind == "floats" else operand.dtype


@dataclass
class _Wanted:
    part: Part
    operands: list[tuple[Target, list[int]]]
    """Each with the order in which it holds the dimensions."""


@dataclass
class Packing:
    """First move `operands`, then `take` the tensors. Only `install` changes the model."""

    operands: list[Target] = field(default_factory=list)
    _wanted: dict[Target, list[_Wanted]] = field(default_factory=dict)
    _held: dict[Target, list[HeldPart]] = field(default_factory=dict)

    @classmethod
    def of(cls, targets: Iterable[Target], keep_equal: bool = True) -> "Packing":
        """A parameter that is packed already keeps the parts that the steps do not reach.

        With `keep_equal`, it also keeps those that stay the same.
        """
        packing = cls()
        for target in targets:
            current = target.entries[0].tensor
            old = current.matrices.by_key() if keep_equal and is_packed(current) else {}
            wanted, held = packing._wanted[target], packing._held[target] = [], []
            written = sum(step.source.numel() for step in target.steps)
            if is_packed(current) and written < current.numel():
                held += [h for h in current.matrices.parts() if _is_beside(h.part, target.steps)]
            for part in parts_of(target):
                if old and (same := old.get(part.key())):
                    held.append(same)
                else:
                    operands = [packing._add(target, part, value) for value in part.operands()]
                    wanted.append(_Wanted(part, operands))
        return packing

    def __contains__(self, target: Target) -> bool:
        return target in self._held

    def take(self, tensors: dict[Target, torch.Tensor], allowed: Collection[str]) -> None:
        """`allowed` has the patterns of `allow_values`."""
        problems = []
        for target, parts in self._wanted.items():
            for wanted in parts:
                part = wanted.part
                block = _block(part, [_turned_back(tensors[t], o) for t, o in wanted.operands])
                self._held[target].append(HeldPart(part, [(part.place, block)]))
                if (problem := _damage_in(block)) and _matters(target, part.name, allowed):
                    problems.append(f"{quote(part.name)}: {problem}")
        self.operands, self._wanted = [], {}
        refuse_damage(set(problems))

    def install(self, device: torch.device | None = None) -> None:
        """`device` is for parameters that are not packed yet."""
        for target, parts in self._held.items():
            weight = target.entries[0].tensor
            if not is_packed(weight) or target.untied:
                assert device is not None
                looked_up = any(is_table(entry.module) for entry in target.entries)
                matrices = Matrices(tuple(weight.shape), weight.dtype, device, looked_up)
                old, weight = weight, PackedWeight(matrices)
                # A subclass becomes a parameter by this mark, which is all that nn.Parameter adds.
                mark = {"_is_param": isinstance(old, nn.Parameter)}
                vars(weight).update(vars(old) | vars(weight) | mark)  # Such as a weight_loader.
                for entry in target.entries:
                    entry.install(weight)
            weight.matrices.hold(parts)
        self._held = {}

    def _add(self, target: Target, part: Part, value: LazyTensor) -> tuple[Target, list[int]]:
        order = list(range(len(value.shape)))
        if isinstance(value, Stored):  # As the file has it, so that the engine just copies it.
            order.sort(key=[-stride for stride in value.strides].__getitem__)
            value = value.permute(order)
        entry = target.entries[0]
        dtype = _dtype_of(part, value, entry.tensor)
        template = torch.empty(value.shape, dtype=dtype, device="meta")
        step = Step(part.name, value, (0,) * len(order))
        self.operands.append(Target([dataclasses.replace(entry, tensor=template)], {}, [step]))
        return self.operands[-1], order


def _is_beside(part: Part, steps: Iterable[Step]) -> bool:
    """False if the steps replace it."""
    place, (rows, columns) = part.place, part.size
    box = (
        (place.matrix, place.matrix + 1),
        (place.row, place.row + rows),
        (place.column, place.column + columns),
    )
    covered = 0
    for step in steps:
        sides = zip(box, (0, *step.start)[-3:], (1, *step.stop)[-3:], strict=True)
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
