"""Whether an edit fits the tensor that it is for."""

from collections.abc import Mapping

from shardload.loader.adapters.edits import Delta, Edit, LowRank, NewRows, Replacement
from shardload.loader.core.dtypes import PLAIN_FLOATS, cast_problem
from shardload.loader.core.errors import NameFinder, quote
from shardload.loader.core.names import is_table
from shardload.loader.core.values import LazyTensor, Shape, Stored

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
