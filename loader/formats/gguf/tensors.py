"""The tensors of a GGUF model, under the names and in the layout of transformers."""

import functools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import gguf

from shardload.loader.core.config import JsonObject
from shardload.loader.core.dtypes import BFLOAT16
from shardload.loader.core.errors import MAX_TENSORS, CheckpointError, quote, refuse_if
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, Shape, Stored
from shardload.loader.core.views import reshape, select
from shardload.loader.formats.gguf.changes import Change, Sizes, by_rows
from shardload.loader.formats.gguf.header import TensorInfo
from shardload.loader.formats.gguf.modules import FUSED, SIZES, Modules
from shardload.loader.formats.gguf.settings import HeaderSettings
from shardload.loader.quant.gguf_blocks import BLOCK_TYPES
from shardload.loader.quant.recipe import decoded

_DEQUANTIZED = BFLOAT16
"""A file does not say what its model computed in. Most were trained in this."""

_NAME = re.compile(r"(blk\.(?:0|[1-9][0-9]{0,8})\.)?(.*)", re.DOTALL)
_OUTSIDE_LAYERS = ("model.", "lm_head")


class _Rule(NamedTuple):
    name: str
    shapes: Mapping[str, list[str]]
    """By the name of each stored tensor."""
    change: Change


class _Tensor(NamedTuple):
    type: str
    value: LazyTensor


def model_tensors(
    header: HeaderSettings, modules: Modules, config: JsonObject, source: str
) -> tuple[dict[str, LazyTensor], list[Note]]:
    """A tensor that no table lists keeps its name, and so a plan refuses it as left over."""
    layers: defaultdict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, info in header.tensors.items():
        if name not in header.skipped and (match := _NAME.fullmatch(name)):
            layers[match[1] or ""][match[2]] = info
    notes = [Note("skipped", name, reason) for name, reason in header.skipped.items()]
    tensors: dict[str, LazyTensor] = {}
    problems: list[str] = []
    for prefix, stored in layers.items():
        number = int(prefix.split(".")[1]) if prefix else None
        rules = _rules(header.name, modules, number is not None)
        layer = _Layer(prefix, stored, rules, _sizes(header, config, number or 0), notes, problems)
        for name, types, value in layer.tensors(f"model.layers.{number}." if prefix else ""):
            if len(tensors) >= MAX_TENSORS:
                raise CheckpointError(
                    f"{source} has more tensors than the limit of {MAX_TENSORS:,}"
                )
            if name in tensors:
                problems.append(f"{quote(name)} is there under two names")
            tensors[name] = value
            if kinds := sorted(types & BLOCK_TYPES.keys()):
                notes.append(Note("cast", name, f"dequantized from {' and '.join(kinds)}"))
    refuse_if(problems, f"the tensors of {source} do not fit the settings in its header")
    return tensors, notes


@functools.cache
def _rules(architecture: str, modules: Modules, in_layers: bool) -> list[_Rule]:
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, rules = gguf.get_tensor_name_map(number, 1), []
    for name, stated, change, stored in modules:
        if name.startswith(_OUTSIDE_LAYERS) == in_layers:
            continue
        shapes = [shape.split() for shape in stated.split(", ")]
        if stored:
            rules.append(_Rule(name, dict(zip(stored.split(", "), shapes, strict=True)), change))
        elif found := names.get_name(f"model.layers.0.{name}" if in_layers else name):
            found = found.removeprefix("blk.0.")
            rules.append(_Rule(f"{name}.weight", {f"{found}.weight": shapes[0]}, change))
            rules.append(_Rule(f"{name}.bias", {f"{found}.bias": shapes[0][:1]}, change))
    return rules


def _sizes(header: HeaderSettings, config: JsonObject, layer: int) -> Sizes:
    own = {key: sizes[layer] for key, sizes in header.layer_sizes.items() if layer < len(sizes)}
    return {SIZES.get(key, key): value for key, value in (config | own).items()}


class _Layer:
    """The stored tensors of one layer, or those outside the layers."""

    def __init__(
        self,
        prefix: str,
        stored: dict[str, TensorInfo],
        rules: list[_Rule],
        sizes: Sizes,
        notes: list[Note],
        problems: list[str],
    ) -> None:
        self._prefix, self._rules, self._sizes, self._problems = prefix, rules, sizes, problems
        self._shapes = {name: shape for rule in rules for name, shape in rule.shapes.items()}
        self._left: dict[str, _Tensor] = {}
        scales = {}
        for name, info in stored.items():
            module = name.removesuffix(".weight")
            if info.type in BLOCK_TYPES and BLOCK_TYPES[info.type].scaled_decoder:
                if (scale := f"{module}.scale") in stored and scale not in self._shapes:
                    scales[name] = scale
            elif name.endswith(".input_scale"):
                notes.append(Note("skipped", prefix + name, "activations are not quantized"))
                continue
            value = self._dequantized(name, info, stored.get(scales.get(name, "")))
            self._left[name] = _Tensor(info.type, value)
        for scale in scales.values():
            self._left.pop(scale)

    def tensors(self, prefix: str) -> Iterator[tuple[str, set[str], LazyTensor]]:
        """Each with the types that it is made of."""
        for fused, parts in FUSED.items():
            for role in ("weight", "bias"):
                self._split(f"{fused}.{role}", [f"{part}.{role}" for part in parts])
        for rule in self._rules:
            if not rule.shapes.keys() <= self._left.keys():
                continue
            types = {self._left[name].type for name in rule.shapes}
            taken = [self._take(name, self._shape(name)) for name in rule.shapes]
            if any(value is None for value in taken):
                continue
            name, value = prefix + rule.name, rule.change(self._sizes, *taken)
            if "{}" not in name:
                yield name, types, value
                continue
            for n in range(value.shape[0]):
                yield (
                    name.format(n),
                    types,
                    by_rows(functools.partial(select, dim=0, index=n), value),
                )
        for name, (kind, value) in self._left.items():
            yield self._prefix + name, {kind}, value

    def _dequantized(self, name: str, info: TensorInfo, scale: TensorInfo | None) -> LazyTensor:
        if (kind := BLOCK_TYPES.get(info.type)) is None:
            return info.stored
        if name.endswith(".bias"):
            self._problems.append(f"{quote(self._prefix + name)} is {info.type}, and not floats")
        if scale is None or kind.scaled_decoder is None:
            return decoded(kind.decoder, [info.stored], info.shape, _DEQUANTIZED)
        stack, factor = info.shape[:-2], scale.stored
        if scale.type != "F32" or len(stack) > 1 or scale.shape != (stack or (1,)):
            self._problems.append(
                f"the scale of {quote(self._prefix + name)} is {scale.type} {list(scale.shape)}; "
                "it must be F32, with one value for each matrix"
            )
            return info.stored
        # Repeated for each row, it can be rearranged just as the blocks are.
        shape, strides = (*info.shape[:-1], 1), (*[1] * len(stack), 0, 1)[-len(info.shape) :]
        rows = Stored(factor.file, factor.offset, shape, strides, factor.element)
        return decoded(kind.scaled_decoder, [info.stored, rows], info.shape, _DEQUANTIZED)

    def _shape(self, name: str) -> Shape:
        def size(word: str) -> int:
            return int(word) if word.isdigit() else self._sizes.get(word) or 0

        return tuple(
            sum(math.prod(map(size, term.split("*"))) for term in stated.split("+"))
            for stated in self._shapes[name]
        )

    def _take(self, name: str, shape: Shape) -> LazyTensor | None:
        """Writers drop dimensions of size 1."""
        value = self._left.pop(name).value
        if [n for n in value.shape if n != 1] == [n for n in shape if n != 1]:
            return reshape(value, shape)
        wanted = f"and not {list(shape)}" if all(shape) else "but the settings have no such part"
        self._problems.append(f"{quote(self._prefix + name)} is {list(value.shape)}, {wanted}")
        return None

    def _split(self, fused: str, parts: list[str]) -> None:
        is_known = all(part in self._shapes and part not in self._left for part in parts)
        # Linear attention has an `attn_qkv` of its own.
        is_own = fused in self._shapes and "attn_output.weight" not in self._left
        if fused not in self._left or is_own or not is_known:
            return
        kind, shapes = self._left[fused].type, [self._shape(part) for part in parts]
        dim, start = max(len(shapes[0]) - 2, 0), 0
        whole = (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])
        if (value := self._take(fused, whole)) is None:
            return
        for part, shape in zip(parts, shapes, strict=True):
            rows = by_rows(operator.methodcaller("narrow", dim, start, shape[dim]), value)
            self._left[part], start = _Tensor(kind, rows), start + shape[dim]
