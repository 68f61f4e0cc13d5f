"""Lazy views that undo what llama.cpp's converter does to a model's tensors.

Each takes the sizes of a layer, and the stored tensors of one row of a table in modules.py.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardload.loader.core.values import Computed, LazyTensor, Shape, replaced
from shardload.loader.core.views import (
    Reshaped,
    concatenate,
    regroup,
    reshape,
    stack,
    transpose,
)
from shardload.loader.quant.recipe import Dequantize, decoded

if TYPE_CHECKING:
    import torch

Sizes = Mapping[str, Any]
Change = Callable[..., LazyTensor]


def by_rows(change: Change, *values: LazyTensor) -> LazyTensor:
    """Move whole rows. Blocks are moved before they are decoded, so a matrix stays one piece."""
    recipes = [recipe for value in values if (recipe := _recipe(value))]
    if len(recipes) < len(values) or any(r.decoder != recipes[0].decoder for r in recipes):
        return change(*values)
    sources = [change(*same) for same in zip(*(r.sources for r in recipes), strict=True)]
    shape = (*sources[0].shape[:-1], values[0].shape[-1])
    return decoded(recipes[0].decoder, sources, shape, values[0].element)


def _recipe(value: LazyTensor) -> Dequantize | None:
    is_matrix = isinstance(value, Computed) and len(value.shape) > 1
    recipe = getattr(value, "recipe", None)
    return recipe if is_matrix and isinstance(recipe, Dequantize) else None


def unchanged(sizes: Sizes, value: LazyTensor) -> LazyTensor:
    return value


def joined(sizes: Sizes, gate: LazyTensor, up: LazyTensor) -> LazyTensor:
    return concatenate([gate, up], 1)


def halves(sizes: Sizes, value: LazyTensor) -> LazyTensor:
    """The file has each row of Q and K beside the one that it rotates with."""
    return by_rows(lambda rows: regroup(rows, 0, (-1, sizes["head"] // 2, 2), (0, 2, 1)), value)


def pairs(sizes: Sizes, value: LazyTensor) -> LazyTensor:
    """The other way round, in the part of each head that rotates."""
    head = sizes["head"]
    rotary = int(head * sizes["partial_rotary_factor"])

    def change(rows: LazyTensor) -> LazyTensor:
        heads = reshape(rows, (-1, head, *rows.shape[1:]))
        turning = regroup(heads.narrow(1, 0, rotary), 1, (2, -1), (1, 0))
        return reshape(
            concatenate([turning, heads.narrow(1, rotary, head - rotary)], 1), rows.shape
        )

    return by_rows(change, value)


def grouped(sizes: Sizes, value: LazyTensor, dim: int = 0) -> LazyTensor:
    """The file has the first value head of every key head, then the second of each, and so on."""
    keys, values = sizes["key_heads"], sizes["value_heads"]

    def change(rows: LazyTensor) -> LazyTensor:
        return regroup(rows, dim, (values // keys, keys, -1), (1, 0, 2))

    return change(value) if dim else by_rows(change, value)


def grouped_after_keys(sizes: Sizes, value: LazyTensor) -> LazyTensor:
    first = 2 * sizes["key_heads"] * sizes["key_head"]

    def change(rows: LazyTensor) -> LazyTensor:
        values = rows.narrow(0, first, rows.shape[0] - first)
        return concatenate([rows.narrow(0, 0, first), grouped(sizes, values)])

    return by_rows(change, value)


def latent(sizes: Sizes, keys: LazyTensor, values: LazyTensor) -> LazyTensor:
    """The file has the two parts of each head apart, and that for keys transposed."""
    return reshape(concatenate([transposed(sizes, keys), values], 1), (-1, values.shape[-1]))


def transposed(sizes: Sizes, value: LazyTensor) -> LazyTensor:
    if (recipe := _recipe(value)) is None:
        return transpose(value)
    decoder = replace(recipe.decoder, transposed=True)
    return decoded(decoder, recipe.sources, decoder.turned(value.shape), value.element)


def interleaved(sizes: Sizes, gate: LazyTensor, up: LazyTensor) -> LazyTensor:
    """gpt-oss has the outputs of the two in turn, as the last dimension."""

    def change(*parts: LazyTensor) -> LazyTensor:
        # `reshape` would make a copy of each row, and a model has millions.
        both, shape = stack(parts, 2), replaced(parts[0].shape, 1, 2 * parts[0].shape[1])
        return Computed.whole(Reshaped(both, shape), shape, both.element)

    if len(gate.shape) == 2:
        return change(gate, up)
    return transposed(sizes, by_rows(change, gate, up))


@dataclass(frozen=True)
class _ValueByValue:
    source: LazyTensor
    plus: float = 0
    logarithm: bool = False
    """Of the negated value."""

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [self.source.crop(start, shape)]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        values = inputs[0].float()
        return (values.neg().log() if self.logarithm else values) + self.plus


def less_one(sizes: Sizes, value: LazyTensor) -> LazyTensor:
    """The file has the factor of a norm, to whose weight the model adds 1."""
    return Computed.whole(_ValueByValue(value, plus=-1), value.shape, value.element)


def log_of_decay(sizes: Sizes, value: LazyTensor) -> LazyTensor:
    """The file has `-exp(A_log)`."""
    recipe = _ValueByValue(grouped(sizes, value), logarithm=True)
    return Computed.whole(recipe, value.shape, value.element)
