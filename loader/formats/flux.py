"""FLUX.1 as diffusers has it: from mflux's exports, and with configs made from the shapes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardload.loader.core.checkpoint import Checkpoint, Export, Zeros, derived
from shardload.loader.core.config import JsonObject
from shardload.loader.core.dtypes import PLAIN_FLOATS
from shardload.loader.core.errors import CheckpointError, quote, quote_some, refuse_if
from shardload.loader.core.formulas import stream
from shardload.loader.core.report import Note
from shardload.loader.core.values import Computed, LazyTensor, Shape, Stored
from shardload.loader.formats.families import (
    FLUX_INDEX,
    FLUX_UNDECIDED,
    MFLUX_LEVEL,
    flux_component,
)
from shardload.loader.quant.recipe import affine

if TYPE_CHECKING:
    import torch


def with_inferred_config(checkpoint: Checkpoint) -> Checkpoint:
    """Complete a FLUX.1 component's config from its shapes. What its config.json states wins.

    Some settings leave no trace in the shapes. They get FLUX.1's published value if the component
    has the published size. Otherwise they are listed as undecided, and the user must state them.
    """
    component = flux_component(checkpoint)
    if component is None:
        return checkpoint
    try:
        seen, published, is_published_size = _INFERENCES[component](_Shapes(checkpoint))
    except _Absent as absent:
        if checkpoint.config is not None:
            return checkpoint
        note = Note("warning", "config", f"none can be inferred: {absent}")
        return derived(checkpoint, checkpoint.tensors, [note])
    config = {**seen, **(published if is_published_size else {}), **(checkpoint.config or {})}
    if undecided := [key for key in published if key not in config]:
        config[FLUX_UNDECIDED] = undecided
    return dataclasses.replace(checkpoint, config=config)


def require_decided(checkpoint: Checkpoint) -> None:
    """The libraries would fill an undecided setting with a default, and so build a wrong model."""
    if undecided := (checkpoint.config or {}).get(FLUX_UNDECIDED):
        raise CheckpointError(
            f"{checkpoint.source} is not of FLUX.1's size, and its shapes do not show "
            f"{quote_some(undecided) if isinstance(undecided, list) else quote(undecided)}; "
            f"give the value in {checkpoint.folder.path or checkpoint.folder}/config.json"
        )


def weightless_config(name: str, others: Mapping[str, JsonObject | None]) -> JsonObject | None:
    """The scheduler of FLUX.1-dev if the transformer takes guidance, else that of schnell."""
    if name != "scheduler" or not (transformer := others.get("transformer")):
        return None
    guided = bool(transformer.get("guidance_embeds"))
    return {
        "_class_name": FLUX_INDEX["scheduler"][1],
        "num_train_timesteps": 1000,
        "shift": 3.0 if guided else 1.0,
        "use_dynamic_shifting": guided,
        "base_shift": 0.5,
        "max_shift": 1.15,
        "base_image_seq_len": 256,
        "max_image_seq_len": 4096,
    }


class _Absent(Exception):
    pass


class _Shapes:
    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.shapes = {name.removeprefix("text_model."): t.shape for name, t in tensors.items()}

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.shapes

    def of(self, module: str, dimensions: int = 2) -> Shape:
        shape = self.shapes.get(f"{module}.weight", ())
        if len(shape) != dimensions or not all(shape):
            raise _Absent(f"{quote(module + '.weight')} is missing or has the wrong shape")
        return shape

    def count(self, modules: str) -> int:
        """The length of a list of modules. A gap in it then shows as missing tensors."""
        pattern = re.compile(re.escape(modules) + r"\.(\d{1,4})\.")
        return max((int(m[1]) + 1 for m in map(pattern.match, self.shapes) if m), default=0)


_Inference = tuple[JsonObject, JsonObject, bool]
"""What the shapes show; FLUX.1's values for the rest; whether the size is FLUX.1's."""


def _transformer(shapes: _Shapes) -> _Inference:
    width, channels = shapes.of("x_embedder")
    (head,) = shapes.of("transformer_blocks.0.attn.norm_q", 1)
    seen = {
        "_class_name": "FluxTransformer2DModel",
        "patch_size": 1,
        "in_channels": channels,
        "out_channels": shapes.of("proj_out")[0],
        "num_layers": shapes.count("transformer_blocks"),
        "num_single_layers": shapes.count("single_transformer_blocks"),
        "attention_head_dim": head,
        "num_attention_heads": width // head,
        "joint_attention_dim": shapes.of("context_embedder")[1],
        "pooled_projection_dim": shapes.of("time_text_embed.text_embedder.linear_1")[1],
        "guidance_embeds": shapes.has("time_text_embed.guidance_embedder.linear_1"),
    }
    return seen, {"axes_dims_rope": [16, 56, 56]}, head == 128


def _clip(shapes: _Shapes) -> _Inference:
    vocabulary, width = shapes.of("embeddings.token_embedding")
    seen = {
        "model_type": "clip_text_model",
        "architectures": ["CLIPTextModel"],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shapes.of("encoder.layers.0.mlp.fc1")[0],
        "num_hidden_layers": shapes.count("encoder.layers"),
        "max_position_embeddings": shapes.of("embeddings.position_embedding")[0],
        # The same at every size in FLUX.1 and mflux. This end token makes transformers pool at
        # the highest token id, as they do.
        "hidden_act": "quick_gelu",
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    return seen, {"num_attention_heads": 12}, width == 768


def _t5(shapes: _Shapes) -> _Inference:
    vocabulary, width = shapes.of("shared" if shapes.has("shared") else "encoder.embed_tokens")
    buckets, heads = shapes.of("encoder.block.0.layer.0.SelfAttention.relative_attention_bias")
    seen = {
        "model_type": "t5",
        "architectures": ["T5EncoderModel"],
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": shapes.of("encoder.block.0.layer.0.SelfAttention.q")[0] // heads,
        "d_ff": shapes.of("encoder.block.0.layer.1.DenseReluDense.wi_0")[0],
        "num_layers": shapes.count("encoder.block"),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        # The same at every size of T5 1.1.
        "relative_attention_max_distance": 128,
        "feed_forward_proj": "gated-gelu",
    }
    return seen, {}, True


def _vae(shapes: _Shapes) -> _Inference:
    levels = range(shapes.count("encoder.down_blocks"))
    widths = [shapes.of(f"encoder.down_blocks.{n}.resnets.0.conv1", 4)[0] for n in levels]
    latent_channels = shapes.of("decoder.conv_in", 4)[1]
    seen = {
        "_class_name": "AutoencoderKL",
        "in_channels": shapes.of("encoder.conv_in", 4)[1],
        "out_channels": shapes.of("decoder.conv_out", 4)[0],
        "latent_channels": latent_channels,
        "block_out_channels": widths,
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "layers_per_block": shapes.count("encoder.down_blocks.0.resnets"),
        "mid_block_add_attention": shapes.has("decoder.mid_block.attentions.0.to_q"),
        "use_quant_conv": shapes.has("quant_conv"),
        "use_post_quant_conv": shapes.has("post_quant_conv"),
        "sample_size": 1024,  # Only the size of tiles, where tiling is switched on.
    }
    published = {"norm_num_groups": 32, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    return seen, published, widths == [128, 256, 512, 512] and latent_channels == 16


_INFERENCES = {
    "transformer": _transformer,
    "text_encoder": _clip,
    "text_encoder_2": _t5,
    "vae": _vae,
}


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
