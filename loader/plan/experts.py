"""Experts in any arrangement, as the stacks that the model holds.

Quantizers replace a stack with linear layers, and each names them in its own way. Engines store
stacks either way round. Names say which projection a tensor is, and shapes say which way round.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from shardload.loader.core.checkpoint import Checkpoint, derived
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.core.views import concatenate, stack, transpose
from shardload.loader.plan.entries import named_layers

_GATE, _UP, _BOTH, _DOWN = "gate_proj", "up_proj", "gate_up_proj", "down_proj"
_PROJECTIONS = {"w1": _GATE, "w3": _UP, "w2": _DOWN} | {p: p for p in (_GATE, _UP, _BOTH, _DOWN)}
_EXPERTS = "experts."
# After that: `3.up_proj.weight`, `up_projs.3.bias`, `up_proj.3.weight`, `up_proj`, `up_proj_bias`.
_PIECE = re.compile(
    rf"(?:(?P<before>\d{{1,9}})\.)?(?P<projection>{'|'.join(_PROJECTIONS)})"
    r"(?:s?\.(?P<after>\d{1,9}))?(?:\.weight|(?P<bias>[._]bias))?"
)
_ROUTERS = {"router.linear.weight": "router.weight", "router.linear.bias": "router.bias"}
"""Beside the experts. Unsloth puts a linear layer inside gpt-oss's router."""


class _Piece(NamedTuple):
    """A tensor of the checkpoint that is some or all of a stack."""

    name: str
    value: LazyTensor
    projection: str
    expert: int | None
    """None if it has all of them."""
    is_bias: bool


@dataclass(frozen=True)
class _Layer:
    """The experts of one layer of the model."""

    shapes: Mapping[str, Shape]
    """Of its parameters, before they are split."""
    is_transposed: bool
    """Whether it holds each expert as [inputs, outputs]."""
    is_interleaved: bool
    """Whether the outputs of the gate and of the up projection alternate."""
    part_names: Sequence[str]
    """Gate, up and down, if it stacks single experts itself."""

    @classmethod
    def of(cls, module: nn.Module, whole: Mapping[str, Shape]) -> _Layer | None:
        own = vars(module)
        down, both = whole.get(_DOWN, ()), whole.get(_BOTH, ())
        if len(down) != 3 or len(both or whole.get(_UP, ())) != 3:
            return None
        is_transposed = own.get("is_transposed", both[1:] == (down[2], 2 * down[1]))
        is_interleaved = not own.get("is_concatenated", True)
        return cls(whole, is_transposed, is_interleaved, own.get("part_names", ()))

    def stack_of(self, piece: _Piece) -> str:
        is_half = piece.projection in (_GATE, _UP) and _BOTH in self.shapes
        return (_BOTH if is_half else piece.projection) + "_bias" * piece.is_bias

    def matrix_of(self, projection: str) -> Shape:
        """Its outputs and inputs."""
        inputs, outputs = self.shapes[_DOWN][1:][:: 1 if self.is_transposed else -1]
        return (
            (outputs, inputs) if projection == _DOWN else (inputs << (projection == _BOTH), outputs)
        )

    def is_filled_by(self, tensors: Mapping[str, LazyTensor], prefix: str) -> bool:
        """A quick test, which spares most checkpoints a look at every name."""

        def has(name: str, shape: Shape) -> bool:
            return (value := tensors.get(prefix + name)) is not None and value.shape == shape

        firsts = zip(self.part_names, (_GATE, _UP, _DOWN), strict=False)
        return all(has(*each) for each in self.shapes.items()) or (
            bool(self.part_names)
            and all(has(f"0.{name}.weight", self.matrix_of(part)) for name, part in firsts)
        )

    def takes(self, piece: _Piece, rest: str) -> bool:
        """Whether the plan can judge it as it is. `rest` is its name within the layer."""
        is_stack = rest in self.shapes
        if not (is_stack or any(rest == f"{piece.expert}.{n}.weight" for n in self.part_names)):
            return False
        other_way = not (is_stack and self.is_transposed)
        return piece.is_bias or _shows_transposed(self, _halves(self, piece)[0]) is not other_way


def with_experts_stacked(
    model: nn.Module,
    checkpoint: Checkpoint,
    spelling: Callable[[], Mapping[str, str]],
    *,
    is_renamed: bool,
) -> Checkpoint:
    """`spelling` gives the model's names for the checkpoint's, and is called only if needed.

    If the checkpoint `is_renamed`, new tensors get the model's names, and else names like its own.
    """
    tensors = checkpoint.tensors
    layers = {p: layer for p, layer in _layers_of(model) if not layer.is_filled_by(tensors, p)}
    if not layers:
        return checkpoint
    spelled, result, notes, problems = spelling(), dict(tensors), [], []
    found: dict[str, list[_Piece]] = {}
    strays: dict[str, str] = {}
    for name, value in tensors.items():
        front, _, rest = spelled.get(name, name).rpartition(_EXPERTS)
        layer = layers.get(prefix := front + _EXPERTS)
        if layer and (piece := _piece(name, value, rest)) and layer.stack_of(piece) in layer.shapes:
            found.setdefault(prefix, []).append(piece)
            if not layer.takes(piece, rest):
                strays[prefix] = prefix if is_renamed else name.removesuffix(rest)
        elif ".router." in name:
            for old, new in _ROUTERS.items():
                whole = spelled.get(name, name)
                target = (whole if is_renamed else name).removesuffix(old) + new
                if whole.removesuffix(old) + _EXPERTS in layers and target not in result:
                    result[target] = result.pop(name)
                    notes.append(Note("renamed", name, f"the model calls it {target}"))
    for prefix, home in strays.items():
        try:
            stacks = list(_stacks(layers[prefix], found[prefix]))
        except CheckpointError as error:
            problems.append(str(error))
            continue
        for name, value, pieces in stacks:
            for piece in pieces:
                del result[piece.name]
                if value is not piece.value or piece.name != home + name:
                    notes.append(Note("renamed", piece.name, f"rearranged into {prefix}{name}"))
            result[home + name] = value
    refuse_if(problems, f"the experts in {checkpoint.source} do not fit the model")
    return derived(checkpoint, result, notes) if notes else checkpoint


def _layers_of(model: nn.Module) -> Iterator[tuple[str, _Layer]]:
    stated = getattr(model, "whole_shapes", {})
    for prefix, module in named_layers(model):
        if not prefix.endswith(_EXPERTS):
            continue
        # Of any other class, nothing says what its stacks mean.
        if any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__):
            own = {n: p for n, p in module._parameters.items() if p is not None}
            whole = {name: tuple(stated.get(prefix + name, p.shape)) for name, p in own.items()}
        else:
            whole = vars(module).get("whole_shapes", {})
        if layer := _Layer.of(module, whole):
            yield prefix, layer


def _piece(name: str, value: LazyTensor, rest: str) -> _Piece | None:
    if not (match := _PIECE.fullmatch(rest)) or (match["before"] and match["after"]):
        return None
    number, is_bias = match["before"] or match["after"], bool(match["bias"])
    expert = None if number is None else int(number)
    if len(value.shape) != 1 + (expert is None) + (not is_bias):
        return None
    return _Piece(name, value, _PROJECTIONS[match["projection"]], expert, is_bias)


def _stacks(
    layer: _Layer, pieces: Sequence[_Piece]
) -> Iterator[tuple[str, LazyTensor, list[_Piece]]]:
    """Each stack that the pieces make, with its name and with them."""
    by_stack: dict[str, list[_Piece]] = {}
    for piece in pieces:
        by_stack.setdefault(layer.stack_of(piece), []).append(piece)
    weights = [half for p in pieces if not p.is_bias for half in _halves(layer, p)]
    shown = {(p.expert is None, _shows_transposed(layer, p)) for p in weights}
    for name, own in by_stack.items():
        shape = layer.shapes[name]
        parts: dict[str, dict[int | None, _Piece]] = {}
        for piece in (half for each in own for half in _halves(layer, each)):
            given = parts.setdefault(piece.projection, {})
            if twin := given.get(piece.expert):
                raise CheckpointError(
                    f"{quote_some([piece.name, twin.name])} are the same; drop one"
                )
            is_turned = not piece.is_bias and (
                _is_transposed(layer, piece, shown) != layer.is_transposed
            )
            given[piece.expert] = (
                piece._replace(value=transpose(piece.value)) if is_turned else piece
            )
        is_halved = name.startswith(_BOTH) and _BOTH not in parts
        order = (_GATE, _UP) if is_halved else (name.removesuffix("_bias"),)
        names = quote_some([piece.name for piece in own], 2)
        if is_halved and layer.is_interleaved:
            raise CheckpointError(
                f"{names} split a projection whose gate and up outputs alternate. Some quantizers "
                "split it into even and odd rows and others into halves, under the same names; "
                "use a release that has gate_up_proj in one piece"
            )
        if parts.keys() != set(order):
            wanted = f"either {_BOTH}, or {_GATE} and {_UP}"
            raise CheckpointError(f"{names} do not make {name}, which needs {wanted}")
        outputs = -1 if layer.is_transposed or own[0].is_bias else -2
        try:
            value = _joined([parts[part] for part in order], shape[0], outputs)
        except ValueError as error:
            raise CheckpointError(f"{names} do not make {name}: {error}") from None
        yield name, value, own


def _halves(layer: _Layer, piece: _Piece) -> list[_Piece]:
    """transformers joins gate and up along their rows, even if those are the inputs."""
    width, inputs = layer.matrix_of(_GATE)
    if piece.projection != _BOTH or piece.value.shape[1:] != (2 * inputs, width) or width == inputs:
        return [piece]
    return [
        piece._replace(value=piece.value.narrow(1, index * inputs, inputs), projection=part)
        for index, part in enumerate((_GATE, _UP))
    ]


def _shows_transposed(layer: _Layer, piece: _Piece) -> bool | None:
    """Whether it is [inputs, outputs]. None if its shape does not show that."""
    matrix, stored = layer.matrix_of(piece.projection), piece.value.shape[-2:]
    return None if (stored == matrix) == (stored == matrix[::-1]) else stored != matrix


def _is_transposed(layer: _Layer, piece: _Piece, shown: set[tuple[bool, bool | None]]) -> bool:
    """A square follows the layer's other matrices: a stack the stacks, and one expert the rest."""
    if (own := _shows_transposed(layer, piece)) is not None:
        return own
    is_stack, matrix = piece.expert is None, layer.matrix_of(piece.projection)
    if piece.value.shape[-2:] != matrix:
        raise CheckpointError(
            f"{quote(piece.name)} has the shape {list(piece.value.shape)}, but each expert's "
            f"{piece.projection} is {list(matrix)}, or the transpose of that"
        )
    ways = [way for way in (False, True) if (is_stack, way) in shown]
    if len(ways) == 1:
        return ways[0]
    if not ways and not is_stack:
        return False  # As every linear layer is.
    raise CheckpointError(
        f"{quote(piece.name)} may be stored transposed, which a square shape does not show; give "
        "the experts' other stacks too, all in one layout"
    )


def _joined(parts: Sequence[Mapping[int | None, _Piece]], count: int, outputs: int) -> LazyTensor:
    """Each of `parts` has one projection, whole or by expert. They join in dimension `outputs`."""
    if all(part.keys() == {None} for part in parts):
        return concatenate([part[None].value for part in parts], outputs)
    for part in parts:
        if None in part:
            raise ValueError("a stack and single experts are both stored")
        for number in part.keys() ^ range(count):
            state = "one too many" if number in part else "missing"
            projection = next(iter(part.values())).projection
            raise ValueError(f"the {projection} of expert {number} is {state}")
    return concatenate([stack([part[n].value for n in range(count)]) for part in parts], outputs)
