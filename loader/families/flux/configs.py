"""Configs for FLUX.1 weights that come without one, from their names and shapes.

Some settings leave no trace in the shapes. They get FLUX.1's published value where the component
has the published size. Otherwise the config lists them as undecided, and the user must state them.
"""

import dataclasses
import re
from collections.abc import Mapping

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote, quote_some
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import derived
from shardload.loader.core.values import LazyTensor, Shape
from shardload.loader.families.registry import FLUX_INDEX, FLUX_UNDECIDED, flux_component


def with_inferred_config(checkpoint: Checkpoint) -> Checkpoint:
    """Complete the config of a FLUX.1 component. What its config.json states wins."""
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
