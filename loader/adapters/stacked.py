"""PEFT's `target_parameters` on stacked experts: one pair of matrices holds every expert's LoRA."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardload.loader.adapters import peft_config
from shardload.loader.adapters.edits import Edit, ExpertSlice, LowRank
from shardload.loader.adapters.peft_config import LoraConfig
from shardload.loader.adapters.targets import BaseNames
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import text_settings
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.values import LazyTensor, Shape, Stored

# The order in which experts declare their parameters. PEFT wraps the first one innermost.
_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
# Earlier releases may have had the two factors the other way round.
_KNOWN_ORIENTATION_SINCE = (0, 22)
_UNMARKED_TRANSPOSED = ("llama4_text",)
"""Their stacks are [inputs, outputs] but lack `is_transposed`, so PEFT's product is that too."""


@dataclass(frozen=True)
class Pair:
    key: str
    up: LazyTensor
    down: LazyTensor


@dataclass(frozen=True)
class _Stack:
    """A parameter [experts, rows, columns] of the trained model, as the base stores it."""

    shape: Shape
    places: list[list[tuple[str, ExpertSlice | None]]]
    """For each expert, the tensors that have equal shares of its rows."""


def targeted_parameters(module: str, config: LoraConfig) -> list[str]:
    """The stacked parameters of `module` that the config names, from the innermost wrapper on."""
    return [name for name in _ORDER if config.selecting_parameters(f"{module}.{name}")]


def expert_edits(
    base: Checkpoint, names: BaseNames, config: LoraConfig, module: str, pairs: Mapping[str, Pair]
) -> Iterator[Edit]:
    """`pairs` has the LoRA of each targeted parameter of `module`."""
    stacks = {name: _find_stack(base, names, module, name, pairs[name].key) for name in pairs}
    transposed = _are_transposed(base, names, config, module, pairs, stacks)
    for name, pair in pairs.items():
        stack, up, down = stacks[name], pair.up, pair.down
        experts = stack.shape[0]
        rank = down.shape[0] // experts
        if not (isinstance(up, Stored) and up.shape[1] == down.shape[0] == rank * experts):
            raise CheckpointError(f"{quote(pair.key)} does not divide among {experts} experts")
        scale = config.scale(f"{module}.{name}", rank)
        # The rows of `down` go expert by expert. With one expert or one rank, so does any `up`.
        by_expert = 1 in (rank, experts) or _goes_by_expert(config, name, pair.key)
        first, step = (rank, 1) if by_expert else (1, experts)
        for expert, places in enumerate(stack.places):
            own_up = dataclasses.replace(
                up,
                offset=up.offset + expert * first * up.strides[1] * up.element.size,
                shape=(up.shape[0], rank),
                strides=(up.strides[0], up.strides[1] * step),
            )
            whole = LowRank(own_up, down.narrow(0, expert * rank, rank), scale, transposed)
            rows = stack.shape[1] // len(places)
            for index, (target, part) in enumerate(places):
                yield Edit(pair.key, target, whole.of_rows(index * rows, rows), part)


def _goes_by_expert(config: LoraConfig, parameter: str, key: str) -> bool:
    layout = config.expert_layouts.of(parameter)
    if layout is None:
        raise CheckpointError(
            f"{quote(key)} is an expert LoRA from Unsloth, whose releases order its columns in two "
            f'ways, and {config.origin} does not say which; add "{peft_config.KEY}": '
            f'"{peft_config.BY_EXPERT}" to it if Unsloth was older than 2026.9.6, and else '
            f'"{peft_config.RANK_MAJOR}"'
        )
    return layout == peft_config.BY_EXPERT


def _find_stack(base: Checkpoint, names: BaseNames, module: str, name: str, key: str) -> _Stack:
    stored = names.find(f"{module}.{name}")
    if stored and len(shape := base[stored].shape) == 3 and shape[0]:
        return _Stack(shape, [[(stored, ExpertSlice(expert))] for expert in range(shape[0])])
    projections = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    places: list[list[tuple[str, ExpertSlice | None]]] = []
    for expert in itertools.count():
        found = [names.find(f"{module}.{expert}.{part}.weight") for part in projections]
        if not all(found):
            break
        places.append([(target, None) for target in found if target])
    if not places or len(shape := base[places[0][0][0]].shape) != 2:
        raise CheckpointError(
            f"{quote(key)} is for {quote(f'{module}.{name}')}, but {base.source} has no such "
            "experts, or has them quantized"
        )
    return _Stack((len(places), shape[0] * len(projections), shape[1]), places)


def _are_transposed(
    base: Checkpoint,
    names: BaseNames,
    config: LoraConfig,
    module: str,
    pairs: Mapping[str, Pair],
    stacks: Mapping[str, _Stack],
) -> bool:
    """Whether `up @ down` is the transpose of an expert. No setting says so, but shapes do."""
    possible = {False, True}
    for name, pair in pairs.items():
        product = (*pair.up.shape[:1], *pair.down.shape[1:])
        expert = stacks[name].shape[1:]
        possible &= {turned for turned in possible if expert == product[:: -1 if turned else 1]}
        if not possible or len(pair.up.shape) != 2:
            raise CheckpointError(
                f"{quote(pair.key)} makes a change of shape {list(product)}, but an expert's "
                f"{name} has {list(expert)}; the adapter is for another base"
            )
    if len(possible) == 1:
        return possible.pop()
    key = next(iter(pairs.values())).key
    if config.version < _KNOWN_ORIENTATION_SINCE:
        raise CheckpointError(
            f"{quote(key)} adapts square experts, and the PEFT release that saved it leaves open "
            "which way round; merge it with that release"
        )
    gate_up, down = (_find_stack(base, names, module, n, key) for n in (_ORDER[0], _ORDER[-1]))
    rows_are_inputs = gate_up.shape[1:] != (2 * down.shape[2], down.shape[1])
    kind = text_settings(base.config or {}).get("model_type")
    return rows_are_inputs != (kind in _UNMARKED_TRANSPOSED)
