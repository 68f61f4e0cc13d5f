"""What engines let pass: layers that nothing filled, and tensors that they cropped or dropped."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardload.loader.capture.recorder import CopyRecorder
from shardload.loader.capture.records import FedTensor
from shardload.loader.core.config import predicting_layers
from shardload.loader.core.errors import quote, quote_some
from shardload.loader.core.names import matches
from shardload.loader.core.values import LazyTensor
from shardload.loader.transfer.extents import Extent, union_bytes
from shardload.loader.transfer.value_checks import Holders, Uses, holders_by_name

Shares = Callable[[str, Extent], int | None]
"""Into how many different shares, at most, the ranks cut what goes to this place of this tensor.

None where that is not known.
"""


def cropped(history: Iterable[FedTensor], shares: Shares) -> list[str]:
    """A problem for each tensor of which all ranks together leave a part. Needs no other rank."""
    problems = []
    for fed in history:
        if fed.computed_on or not fed.copies or fed.copies[0][0].nbytes >= fed.value.nbytes:
            continue
        counts = {part: shares(name, place) for part, name, place in fed.copies}
        if not all(counts.values()):
            continue
        taken = sum(part.nbytes * (count or 0) for part, count in counts.items())
        if taken < fed.value.nbytes and (set(counts.values()) == {1} or _is_even(fed)):
            problems.append(
                f"{quote(fed.name)} has the shape {list(fed.value.shape)}, but the model has "
                f"space for only {taken // fed.value.element.size:,} of its "
                f"{fed.value.numel():,} elements"
            )
    return problems


def _is_even(fed: FedTensor) -> bool:
    """Whether this rank's slice looks like one of equal shares, so that it tells their size.

    The short shares of an uneven split reach the end, or start at no multiple of their length.
    """
    parts = [part for part, _, _ in fed.copies]
    first = min(parts)
    if len(first.shape) != len(fed.value.shape):
        return False
    cuts = zip(first.shape, first.strides, fed.value.shape, strict=True)
    length = min((n * stride for n, stride, whole in cuts if n != whole), default=0)
    if not length or first.start % (length * first.element_size):
        return False
    return max(part.stop for part in parts) < fed.value.nbytes


# A quantized layer also has parameters that valid checkpoints leave at their defaults: scales of
# activations and of the KV cache, zero points, group indices. Only these have no such default.
_VALUES = re.compile(r"(w13_|w2_)?(q?weight|weight_packed)|bias")
_SCALES = re.compile(r"(w13_|w2_)?(weight_scale(_inv)?|scales)")


class Layers:
    """What the checks must know of an engine's layers. A plugin overrides what it can tell."""

    reported: Collection[str] | None = None
    """The parameters that the model says it has loaded, if it says."""
    config: object | None = None
    """Of the language model. None if the load may take little of its tensors, as a draft's does."""

    def is_required(self, layer: nn.Module, attribute: str) -> bool:
        """Whether the checkpoint must fill this parameter."""
        if (method := getattr(layer, "quant_method", None)) is None:
            return self.reported is not None
        if self.makes_scales(method):
            return bool(_VALUES.fullmatch(attribute))
        return bool(_VALUES.fullmatch(attribute) or _SCALES.fullmatch(attribute))

    def makes_scales(self, quant_method: object) -> bool:
        """Whether it quantizes a checkpoint's floats, while or after they are loaded."""
        return getattr(quant_method, "uses_meta_device", False)

    def absent_parts(self, layer: nn.Module) -> Mapping[str, Sequence[str]]:
        """For each fused parameter of the layer, the parts that the engine knows to be missing."""
        return {}

    def parts(self, layer: nn.Module, param: torch.Tensor) -> Mapping[str, torch.Tensor]:
        """The views of a fused parameter, for an engine that does not know which are missing."""
        return {}

    def stacks_experts(self, layer: nn.Module) -> bool:
        """Whether its parameters have the experts as their first dimension, and need them all."""
        return False

    def takes_samples(self, model: nn.Module) -> bool:
        """Whether the model is known not to count its experts. No call to torch would show that."""
        return True

    def expert_rows(self, layer: nn.Module) -> Sequence[int] | None:
        """For each expert of the checkpoint, its row in the layer's stacks, or -1 if it has none.

        None if the loader must see every expert, as when some are held twice.
        """
        return None

    def expert_elements(self, layer: nn.Module, attribute: str) -> int | None:
        """Of one expert, without padding. With None, each needs as many as the fullest has."""
        return None

    def shares(self, layer: nn.Module, place: Extent) -> int | None:
        """Into how many different shares, at most, the ranks cut what goes to this place."""
        return None

    def pads_unasked(self, layer: nn.Module) -> bool:
        """Whether its loader pads a weight that is too small, although the config needs none."""
        return False


def credit_unseen(model: nn.Module, recorder: CopyRecorder) -> None:
    """A few models load on threads of their own, where the recorder does not see the copies."""
    unused = [fed for fed in recorder.history if not fed.used]
    for param in model.parameters():
        if not recorder.writes.to(param) and recorder.credit_unseen(param, unused, may_equal=False):
            unused = []


def mismatches(
    model: nn.Module, recorder: CopyRecorder, layers: Layers, allowed: Collection[str]
) -> list[str]:
    modules = dict(model.named_modules())

    def shares(name: str, place: Extent) -> int | None:
        layer = modules.get(name.rpartition(".")[0])
        return None if layer is None or matches(name, allowed) else layers.shares(layer, place)

    return [
        *_missing(modules, recorder, layers, allowed),
        *cropped(recorder.history, shares),
        *_padded(modules, recorder, layers, allowed),
        *_dropped_biases(model, recorder, allowed),
        *(_dropped_from_layers(recorder.history, layers.config, allowed) if layers.config else ()),
    ]


def _missing(
    modules: Mapping[str, nn.Module],
    recorder: CopyRecorder,
    layers: Layers,
    allowed: Collection[str],
) -> Iterator[str]:
    reported = layers.reported or ()
    for prefix, layer in modules.items():
        absent = layers.absent_parts(layer)
        for attribute, param in layer.named_parameters(recurse=False):
            name = f"{prefix}.{attribute}".removeprefix(".")
            if not layers.is_required(layer, attribute) or matches(name, allowed):
                continue
            if parts := absent.get(attribute):
                yield f"{quote(name)} is missing its part {quote_some(parts)}"
            elif layers.stacks_experts(layer) and (writes := recorder.writes.to(param)):
                elements = layers.expert_elements(layer, attribute)
                if short := _short_experts(Extent.of(param), tuple(writes), elements):
                    experts = f"this rank's experts {quote_some(short)}"
                    yield f"{quote(name)} is missing all or part of {experts}"
            elif name not in reported and param.numel() and not recorder.writes.bytes_in(param):
                yield f"{quote(name)} is missing"
            elif parts := _unwritten(layers.parts(layer, param), recorder):
                yield f"{quote(name)} is missing its part {quote_some(parts)}"


def _unwritten(parts: Mapping[str, torch.Tensor], recorder: CopyRecorder) -> list[str]:
    return [
        name for name, view in parts.items() if view.numel() and not recorder.writes.bytes_in(view)
    ]


@functools.lru_cache(maxsize=16)  # Layers are alike.
def _short_experts(param: Extent, writes: tuple[Extent, ...], elements: int | None) -> list[int]:
    """Experts are padded, so what shows a gap is one that got less than the others."""
    if len(param.shape) < 3:
        return []
    expert_bytes, first = param.strides[0] * param.element_size, param.start
    by_expert: dict[int, list[Extent]] = {expert: [] for expert in range(param.shape[0])}
    for extent in writes:
        expert, start = divmod(extent.start - first, expert_bytes)
        if expert not in by_expert or start + extent.stop - extent.start > expert_bytes:
            return []  # The checkpoint stacks its experts, so none can be absent alone.
        by_expert[expert].append(Extent(start, *extent[1:]))
    count = functools.cache(union_bytes)  # Nearly all experts are written alike.
    counts = [count(tuple(extents)) for extents in by_expert.values()]
    full = max(counts) if elements is None else elements * param.element_size
    return [expert for expert, written in enumerate(counts) if written < full]


def _padded(
    modules: Mapping[str, Any], recorder: CopyRecorder, layers: Layers, allowed: Collection[str]
) -> Iterator[str]:
    places = defaultdict(list)
    for fed in recorder.history:
        for _, name, place in fed.copies:
            places[name].append(place)
    computed = {n for fed in recorder.history if fed.computed_on for n in fed.written_meanwhile}
    for prefix, layer in modules.items():
        name = f"{prefix}.weight"
        if name in computed or _TOWER.search(name) or not layers.pads_unasked(layer):
            continue
        is_full = recorder.writes.bytes_in(layer.weight) == layer.weight.nbytes
        if (
            is_full
            and 0 < union_bytes(places[name]) < layer.weight.nbytes
            and not matches(name, allowed)
        ):
            yield f"{quote(name)} gets too small a tensor, which would be padded with zeros"


def _dropped_biases(
    model: nn.Module, recorder: CopyRecorder, allowed: Collection[str]
) -> Iterator[str]:
    """Engines drop any bias that has no place. That is harmless for some quantizers' zeros."""
    history = recorder.history
    unused = {fed.name: fed for fed in history if fed.name.endswith(".bias") and not fed.used}
    for fed in history if unused else ():
        if not fed.copies or not (bias := unused.pop(_bias_beside(fed.name), None)):
            continue
        name = _bias_beside(fed.copies[0][1])
        layer = model.get_submodule(name.rpartition(".")[0])
        # A layer that has a bias may rightly leave it to another rank.
        has_place = any(attribute.endswith("bias") for attribute, _ in layer.named_parameters())
        if not has_place and not matches(name, allowed) and bias.value.read().any():
            yield f"{quote(bias.name)} is not zero, but the config gives the model no {quote(name)}"


def _bias_beside(name: str) -> str:
    return f"{name.rpartition('.')[0]}.bias"


_IN_LAYER = re.compile(r"((?:.*?\.)??(?:layers?|blocks|h))\.(\d{1,9})\.(.+)")
# Engines build a tower only up to the layer whose output they use.
_TOWER = re.compile(r"vis(ion|ual)|image|audio|tower")
_LEARNED = re.compile(r"(\.weight(_scale(_inv)?)?|correction_bias|sinks)$")
# Of other ranks, of layers that reuse the results of earlier ones, or of adapters served apart.
_MAY_BE_DROPPED = re.compile(r"(^|\.)(experts\.|[kv]_(proj|norm)\.|indexer\.|lora_)")


def _dropped_from_layers(
    history: Sequence[FedTensor], config: object, allowed: Collection[str]
) -> Iterator[str]:
    """Engines skip layers beyond the config's, as those of another stage, and unknown names."""
    found = [(fed, m) for fed in history if (m := _IN_LAYER.fullmatch(fed.name))]
    held: dict[str, set[int]] = defaultdict(set)
    known = set()
    for fed, match in found:
        if fed.used and not _TOWER.search(match[1]):
            held[match[1]].add(int(match[2]))
            known.add((match[1], match[3]))
    depth = getattr(config, "num_hidden_layers", None) or math.inf
    predicting = predicting_layers(vars(config))
    problems = {}
    for fed, match in found:
        stack, index, rest = match[1], int(match[2]), match[3]
        if fed.used or stack not in held or matches(fed.name, allowed):
            continue
        if index >= depth + predicting and max(held[stack]) < depth:
            layer = quote(f"{stack}.{index}")
            problems[layer] = f"{layer} is stored, but the config gives the model {depth} layers"
        elif index in held[stack] and (stack, rest) not in known and _is_needed(rest):
            problems[fed.name] = f"{quote(fed.name)} has no place in the model"
    yield from problems.values()


def _is_needed(name: str) -> bool:
    return bool(_LEARNED.search(name)) and not _MAY_BE_DROPPED.search(name)


def uses_of(model: nn.Module, recorder: CopyRecorder) -> Uses:
    """Where an engine has put a tensor shows in its copies, or in what was written meanwhile."""
    holders = holders_by_name(model)
    uses: dict[str, tuple[LazyTensor, Holders]] = {}
    for values, held in recorder.derived:
        uses.update((name, (value, holders.get(held, {}))) for name, value in values)
    for fed in recorder.history:
        names = {name for _, name, _ in fed.copies} or fed.written_meanwhile
        uses[fed.name] = fed.value, dict(h for n in names for h in holders.get(n, {}).items())
    return uses
