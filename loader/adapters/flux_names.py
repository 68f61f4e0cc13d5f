"""The names that LoRA trainers give the modules of FLUX.1, as tables.

Names are compared with underscores for dots, as kohya writes them: the way back is ambiguous.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardload.loader.core.values import LazyTensor

PREFIXES = {
    "transformer.": "transformer",  # diffusers, mflux
    "text_encoder.": "text_encoder",
    "text_encoder_2.": "text_encoder_2",
    "vae.": "vae",
    "lora_unet_": "transformer",  # kohya
    "lora_te_": "text_encoder",
    "lora_te1_": "text_encoder",
    "lora_te3_": "text_encoder_2",
    "lora_transformer_": "transformer",  # OneTrainer
    "lora_te2_": "text_encoder_2",
    "diffusion_model.": "transformer",  # ComfyUI
    "model.diffusion_model.": "transformer",
    "text_encoders.clip_l.transformer.": "text_encoder",
    "text_encoders.t5xxl.transformer.": "text_encoder_2",
}
"""The component that a key is for. A key with none of these prefixes is for the transformer."""

# Each table gives, for a foreign name, the diffusers modules whose rows it has in turn.

_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")

_DOUBLE_BLOCK = {
    "img_attn.qkv": _QKV,  # BFL
    "txt_attn.qkv": _TEXT_QKV,
    "img_attn.proj": ("attn.to_out.0",),
    "txt_attn.proj": ("attn.to_add_out",),
    "img_attn.norm.query_norm": ("attn.norm_q",),
    "img_attn.norm.key_norm": ("attn.norm_k",),
    "txt_attn.norm.query_norm": ("attn.norm_added_q",),
    "txt_attn.norm.key_norm": ("attn.norm_added_k",),
    "img_mlp.0": ("ff.net.0.proj",),
    "img_mlp.2": ("ff.net.2",),
    "txt_mlp.0": ("ff_context.net.0.proj",),
    "txt_mlp.2": ("ff_context.net.2",),
    "img_mod.lin": ("norm1.linear",),
    "txt_mod.lin": ("norm1_context.linear",),
    "processor.qkv_lora1": _QKV,  # XLabs
    "processor.qkv_lora2": _TEXT_QKV,
    "processor.proj_lora1": ("attn.to_out.0",),
    "processor.proj_lora2": ("attn.to_add_out",),
}
_SINGLE_BLOCK = {
    "linear1": (*_QKV, "proj_mlp"),  # BFL
    "linear2": ("proj_out",),
    "modulation.lin": ("norm.linear",),
    "norm.query_norm": ("attn.norm_q",),
    "norm.key_norm": ("attn.norm_k",),
    "processor.qkv_lora": _QKV,  # XLabs
    "processor.proj_lora": ("proj_out",),
}
_MFLUX_BLOCK = {
    "ff.linear1": ("ff.net.0.proj",),
    "ff.linear2": ("ff.net.2",),
    "ff_context.linear1": ("ff_context.net.0.proj",),
    "ff_context.linear2": ("ff_context.net.2",),
}
_BLOCKS = (
    ("double_blocks", "transformer_blocks", _DOUBLE_BLOCK),
    ("single_blocks", "single_transformer_blocks", _SINGLE_BLOCK),
    ("transformer_blocks", "transformer_blocks", _MFLUX_BLOCK),
)
_TOP_LEVEL = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in.in_layer": "time_text_embed.timestep_embedder.linear_1",
    "time_in.out_layer": "time_text_embed.timestep_embedder.linear_2",
    "vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "guidance_in.in_layer": "time_text_embed.guidance_embedder.linear_1",
    "guidance_in.out_layer": "time_text_embed.guidance_embedder.linear_2",
    "final_layer.linear": "proj_out",
}
# BFL has the shift and then the scale; diffusers has the scale and then the shift.
_HALVES_SWAPPED = {"final_layer.adaLN_modulation.1": "norm_out.linear"}
_T5_TABLES = ("shared", "encoder.embed_tokens")


class FusedPart(NamedTuple):
    """A module of the base, and which rows of a LoRA's module are for it."""

    module: str
    rows: tuple[range, ...]


def underscored(module: str) -> str:
    """The form in which names are compared. CLIP's have a prefix in some releases only."""
    return module.replace(".", "_").removeprefix("text_model_")


def places_by_name(component: Mapping[str, LazyTensor]) -> dict[str, list[FusedPart]]:
    """Every name, `underscored`, under which a LoRA can change a module of `component`."""
    heights = {
        name.removesuffix(".weight"): value.shape[0]
        for name, value in component.items()
        if name.endswith(".weight") and value.shape
    }
    places = {module: [FusedPart(module, (range(rows),))] for module, rows in heights.items()}
    for name, modules in _foreign_names(heights):
        if all(module in heights for module in modules):
            places[name], start = [], 0
            for module in modules:
                places[name].append(FusedPart(module, (range(start, start + heights[module]),)))
                start += heights[module]
    for name, module in _HALVES_SWAPPED.items():
        if rows := heights.get(module):
            places[name] = [FusedPart(module, (range(rows // 2, rows), range(rows // 2)))]
    # T5 has one table under two names, of which a file may hold either or both.
    if table := next((places[name] for name in _T5_TABLES if name in places), None):
        places |= dict.fromkeys(_T5_TABLES, table)
    return {underscored(name): found for name, found in places.items()}


def _foreign_names(modules: Mapping[str, int]) -> Iterator[tuple[str, list[str]]]:
    for name, module in _TOP_LEVEL.items():
        yield name, [module]
    for theirs, ours, table in _BLOCKS:
        pattern = re.compile(rf"{ours}\.(\d+)\.")
        for number in {found[1] for found in map(pattern.match, modules) if found}:
            for name, parts in table.items():
                yield f"{theirs}.{number}.{name}", [f"{ours}.{number}.{part}" for part in parts]
