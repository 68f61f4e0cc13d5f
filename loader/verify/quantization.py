"""Whether each quantized weight has the tensors that its scheme needs."""

import dataclasses
from collections.abc import Callable, Iterator

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.codings import EXPONENTS
from shardload.loader.core.dtypes import BY_CODE, FLOAT32, PLAIN_FLOATS
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.values import Computed, LazyTensor, Stored
from shardload.loader.formats.pipeline import per_component
from shardload.loader.quantized.dequantizing import is_activation_scale
from shardload.loader.quantized.methods import read_method, stated_in
from shardload.loader.quantized.recipe import Dequantize
from shardload.loader.verify.check import Verdict, verify


def verify_with_schemes(
    checkpoint: Checkpoint, progress: Callable[[int, int], None] | None = None
) -> Verdict:
    """Not for a load: it checks the schemes itself, or an engine reads them by its own rules."""
    problems: list[str] = []
    unchecked: list[str] = []
    relabelled = per_component(checkpoint, lambda model: _examined(model, problems, unchecked))
    verdict = verify(relabelled, progress)
    verdict.problems += problems
    verdict.unchecked += unchecked
    return verdict


def _examined(checkpoint: Checkpoint, problems: list[str], unchecked: list[str]) -> Checkpoint:
    """Adds to the lists. In the result, scales that are stored as bytes have their true type.

    A layout that we cannot read is not damage: another program may well read it.
    """
    config, tensors = checkpoint.config or {}, checkpoint.tensors
    if (stated := stated_in(config)) is None:
        return checkpoint
    try:
        method, _ = read_method(stated, checkpoint.source)
    except CheckpointError as error:
        unchecked.append(f"whether the scales fit the weights: {error}")
        return checkpoint
    weights, failed, exponents = method.weights(tensors), {}, set()
    for weight in weights:
        try:
            value, _ = method.decode(weight, FLOAT32, config)
        except CheckpointError as error:
            failed[weight.name] = " ".join(str(error).split())
        else:
            exponents |= set(map(id, _exponents_of(value)))
    known = {weight.stem + part for weight in weights for part in weight.parts}
    with_strange_parts = {
        _module_of(name)
        for name in tensors.keys() - known
        if not (name.endswith("bias") or is_activation_scale(name))
    }
    unread: list[str] = []
    for name, text in failed.items():
        is_floats = name in tensors and tensors[name].element in PLAIN_FLOATS
        (unread if is_floats or _module_of(name) in with_strange_parts else problems).append(text)
    if unread:
        unchecked.append(f"the scales of {len(unread):,} weights in an unknown layout: {unread[0]}")
    relabelled = {
        name: Stored(value.file, value.offset, value.shape, value.strides, BY_CODE["F8_E8M0"])
        for name, value in tensors.items()
        if id(value) in exponents and isinstance(value, Stored)
    }
    return dataclasses.replace(checkpoint, tensors={**tensors, **relabelled})


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _exponents_of(value: LazyTensor) -> Iterator[LazyTensor]:
    if isinstance(value, Computed) and isinstance(recipe := value.recipe, Dequantize):
        scale = recipe.decoder.scale
        if scale and scale.coding is EXPONENTS:
            yield recipe.sources[scale.source]
