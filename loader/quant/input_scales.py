"""Scales on a layer's inputs that a quantizer could not move into the layer before it.

They are part of the model, unlike the scales that only round activations. Scaling an input equals
scaling its column of the weight, so no layer needs to know of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.dtypes import PLAIN_FLOATS
from shardload.loader.core.report import Note
from shardload.loader.core.values import Computed, LazyTensor, Shape
from shardload.loader.quant.recipe import is_quantized
from shardload.loader.quant.stored import Tensors

if TYPE_CHECKING:
    import torch

_AFTER_ACTIVATION = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2")
_ENDINGS = {
    # AWQ divides an activation's output, before the next layer of the MLP.
    ".act.scales": (_AFTER_ACTIVATION, True),
    ".gelu_impl.scales": (_AFTER_ACTIVATION, True),
    # ModelOpt multiplies, inside the layer itself.
    ".pre_quant_scale": (("",), False),
}
"""For each, the names that the layer may have beside it, and whether the scales divide."""


@dataclass(frozen=True)
class ScaledColumns:
    weight: LazyTensor
    scales: LazyTensor
    divides: bool

    def whole(self) -> Computed:
        return Computed.whole(self, self.weight.shape, self.weight.element)

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return self.weight.crop(start, shape), self.scales.crop(start[1:], shape[1:])

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        weight, scales = (each.float() for each in inputs)
        return weight / scales if self.divides else weight * scales


def fold_input_scales(tensors: dict[str, LazyTensor], names: Iterable[str]) -> Iterator[Note]:
    """Those of `names` that fit no one layer stay in `tensors`, so that the plan refuses them."""
    for name in names:
        for ending, (layers, divides) in _ENDINGS.items():
            if not name.endswith(ending):
                continue
            paths = (
                ".".join(filter(None, (name.removesuffix(ending), n, "weight"))) for n in layers
            )
            found = [path for path in paths if path in tensors]
            if len(found) == 1 and _fit(weight := tensors[found[0]], tensors[name]):
                tensors[found[0]] = ScaledColumns(weight, tensors.pop(name), divides).whole()
                yield Note("renamed", name, f"folded into the columns of {found[0]}")


def _fit(weight: LazyTensor, scales: LazyTensor) -> bool:
    are_floats = weight.element in PLAIN_FLOATS and scales.element in PLAIN_FLOATS
    return are_floats and len(weight.shape) == 2 and scales.shape == weight.shape[1:]


def under_activation_scales(
    base: Checkpoint, edit: Callable[[Checkpoint], Checkpoint]
) -> Checkpoint:
    """An adapter gets the same divided inputs as its layer, so it is merged before dividing."""
    scaled = {
        name: recipe
        for name, value in base.tensors.items()
        if (recipe := _recipe_of(value)) and recipe.divides
    }
    if not scaled:
        return edit(base)
    edited = edit(derived(base, {**base.tensors, **{n: r.weight for n, r in scaled.items()}}))
    again = {name: replace(recipe, weight=edited[name]).whole() for name, recipe in scaled.items()}
    return derived(edited, {**edited.tensors, **again})


def lacking_input_scales(given: Tensors, last: Tensors) -> list[str]:
    """The quantized weights of a partial update that had such scales in the `last` checkpoint."""
    return [
        name
        for name, value in given.items()
        if _recipe_of(last.get(name)) and not _recipe_of(value) and is_quantized(value)
    ]


def _recipe_of(value: LazyTensor | None) -> ScaledColumns | None:
    """If it is the whole of a weight with scaled columns."""
    if isinstance(value, Computed) and isinstance(recipe := value.recipe, ScaledColumns):
        return recipe if value.shape == recipe.weight.shape else None
    return None
