"""What `mflux-save` writes, turned back into the tensors of diffusers and transformers."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.codings import stream
from shardload.loader.core.contents import Export
from shardload.loader.core.dtypes import PLAIN_FLOATS
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import Zeros, derived
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored
from shardload.loader.families.flux.configs import with_inferred_config
from shardload.loader.families.registry import MFLUX_LEVEL, flux_component
from shardload.loader.quantized.recipe import affine

if TYPE_CHECKING:
    import torch

_BITS = ("2", "3", "4", "5", "6", "8")
_GROUP_SIZES = (32, 64, 128)

_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\.(ff|ff_context)\.linear1\.": r".\1.net.0.proj.",
        r"\.(ff|ff_context)\.linear2\.": r".\1.net.2.",
        r"^t5_blocks\.(\d+)\.attention\.": r"encoder.block.\1.layer.0.",
        r"^t5_blocks\.(\d+)\.ff\.": r"encoder.block.\1.layer.1.",
        r"^final_layer_norm\.": "encoder.final_layer_norm.",
        r"^(encoder|decoder)\.(conv_in|conv_out)\.conv2d\.": r"\1.\2.",
        r"^(encoder|decoder)\.conv_norm_out\.norm\.": r"\1.conv_norm_out.",
    }.items()
]

_RELATIVE_BIAS = "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias.weight"

_Tensors = dict[str, LazyTensor]


def from_mflux(checkpoint: Checkpoint) -> Checkpoint:
    """One component of an export."""
    level = checkpoint.metadata[MFLUX_LEVEL].strip()
    notes = [Note("renamed", "*", f"read from an mflux export with {MFLUX_LEVEL} {level}")]
    tensors = _renamed(_dequantized(checkpoint, level, notes), checkpoint.source, notes)
    for name, value in tensors.items():
        if isinstance(value, Stored) and len(value.shape) == 4:
            tensors[name] = value.permute((0, 3, 1, 2))  # MLX convolves with the channels last.
    _keep_one_relative_bias(tensors, notes)
    _restore_output_bias(tensors, notes)
    # Under its own key, the level would mark whatever is written from this as an export too.
    metadata = {
        (f"mflux_{k}" if k == MFLUX_LEVEL else k): v for k, v in checkpoint.metadata.items()
    }
    export = Export(
        "an mflux export",
        None if level == "None" else f"mflux {level}-bit",
        "it has diffusers' names and layout, and unquantized weights",
    )
    result = derived(checkpoint, tensors, notes)
    return with_inferred_config(dataclasses.replace(result, metadata=metadata, export=export))


def _dequantized(checkpoint: Checkpoint, level: str, notes: list[Note]) -> _Tensors:
    """Releases of mflux differ in which modules they quantize, so each module's tensors decide."""
    if level not in (*_BITS, "None"):
        raise CheckpointError(
            f"{checkpoint.source} has the {MFLUX_LEVEL} {quote(level)}; supported are "
            f"{', '.join(_BITS)} and None"
        )
    tensors, problems = dict(checkpoint), []
    modules = dict.fromkeys(
        name.rpartition(".")[0]
        for name, value in checkpoint.items()
        if name.endswith((".scales", ".biases")) or value.element.code == "U32"
    )
    for module in modules:
        names = [f"{module}.{part}" for part in ("weight", "scales", "biases")]
        if absent := [name for name in names if name not in checkpoint]:
            problems += [f"{quote(name)} is missing from a quantized module" for name in absent]
            continue
        words, scales, biases = (tensors.pop(name) for name in names)
        if level == "None" or not (group := _group_size(words, scales, biases, int(level))):
            found = ", ".join(f"{t.element.code} {list(t.shape)}" for t in (words, scales, biases))
            problems.append(f"the weight, scales and biases of {quote(module)} are {found}")
            continue
        coding, columns = stream(int(level)), scales.shape[1] * group
        tensors[names[0]] = affine(
            words, scales, (1, group), scales.element, bias=biases, coding=coding, columns=columns
        )
        notes.append(Note("cast", names[0], f"dequantized from MLX's {level} bits"))
    refuse_if(
        problems, f"{checkpoint.source} does not fit its {MFLUX_LEVEL} {level}; export it again"
    )
    return tensors


def _group_size(words: LazyTensor, scales: LazyTensor, biases: LazyTensor, bits: int) -> int | None:
    """Exports do not record it. None if the tensors do not belong together."""
    if (
        words.element.code != "U32"
        or not {scales.element, biases.element} <= set(PLAIN_FLOATS)
        or scales.shape != biases.shape
        or not len(words.shape) == len(scales.shape) == 2
    ):
        return None
    rows, groups = scales.shape
    return next((n for n in _GROUP_SIZES if words.shape == (rows, groups * n * bits // 32)), None)


def _renamed(tensors: _Tensors, source: str, notes: list[Note]) -> _Tensors:
    result: _Tensors = {}
    for stored, value in tensors.items():
        name = stored
        for pattern, replacement in _RENAMES:
            name = pattern.sub(replacement, name)
        if name != stored:
            if name in tensors:
                raise CheckpointError(
                    f"{source} has both {quote(stored)} and {quote(name)}, which are one tensor; "
                    "export it again into an empty folder"
                )
            notes.append(Note("renamed", stored, f"mflux's name for {name}"))
        result[name] = value
    return result


def _keep_one_relative_bias(tensors: _Tensors, notes: list[Note]) -> None:
    """mflux gives every T5 block a copy of the table that transformers keeps in the first."""
    first = _RELATIVE_BIAS.format(0)
    if first not in tensors:
        return
    table = tensors[first]
    copies = {first: table}
    while (name := _RELATIVE_BIAS.format(len(copies))) in tensors:
        if tensors[name].shape != table.shape:
            break  # No copy: the plan refuses it by name.
        copies[name] = tensors.pop(name)
        notes.append(Note("skipped", name, "mflux's copy of the first block's table"))
    tensors[first] = Computed.whole(_EqualCopies(copies), table.shape, table.element)


def _restore_output_bias(tensors: _Tensors, notes: list[Note]) -> None:
    weight, name = tensors.get("norm_out.linear.weight"), "norm_out.linear.bias"
    if weight is not None and name not in tensors and flux_component(tensors) == "transformer":
        tensors[name] = Computed.whole(Zeros(weight.element), weight.shape[:1], weight.element)
        reason = "mflux 0.16 to 0.21 leave it out of exports; it is zero here, as it is in mflux"
        notes.append(Note("warning", name, reason))


@dataclass(frozen=True, eq=False)
class _EqualCopies:
    """The first of several tensors. Reading it fails if another one differs."""

    copies: _Tensors

    def inputs(self, start: Shape, shape: Shape) -> Sequence[LazyTensor]:
        return [copy.crop(start, shape) for copy in self.copies.values()]

    def compute(
        self, start: Shape, shape: Shape, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        for name, values in zip(self.copies, inputs, strict=True):
            if not values.double().allclose(inputs[0].double(), 0, 0, equal_nan=True):
                raise CheckpointError(
                    f"{quote(name)} differs from the first block's, but T5 has one table for all "
                    "blocks; export the model again"
                )
        return inputs[0]
