"""The tensors of a GGUF model as transformers has them: names, order of rows, and floats."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from shardload.loader.core.dtypes import BFLOAT16
from shardload.loader.core.errors import CheckpointError, quote, refuse_if
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.core.limits import MAX_TENSORS
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor
from shardload.loader.core.views import regroup, select
from shardload.loader.formats.gguf.config import Architecture
from shardload.loader.formats.gguf.header import TensorInfo
from shardload.loader.quantized.gguf_blocks import BLOCK_TYPES, BlockType
from shardload.loader.quantized.recipe import decoded

_DEQUANTIZED = BFLOAT16
"""A file does not say what its model computed in. Most were trained in this."""


class _Module(NamedTuple):
    name: str
    shape: str
    """The names of its weight's sizes."""


_OUTER = {
    "token_embd": _Module("model.embed_tokens", "vocabulary hidden"),
    "output_norm": _Module("model.norm", "hidden"),
    "output": _Module("lm_head", "vocabulary hidden"),
}
_IN_A_LAYER = {
    "attn_norm": _Module("input_layernorm", "hidden"),
    "attn_q": _Module("self_attn.q_proj", "queries hidden"),
    "attn_k": _Module("self_attn.k_proj", "keys hidden"),
    "attn_v": _Module("self_attn.v_proj", "keys hidden"),
    "attn_output": _Module("self_attn.o_proj", "hidden queries"),
    "attn_q_norm": _Module("self_attn.q_norm", "head"),
    "attn_k_norm": _Module("self_attn.k_norm", "head"),
    "ffn_norm": _Module("post_attention_layernorm", "hidden"),
    "ffn_gate": _Module("mlp.gate_proj", "mlp hidden"),
    "ffn_up": _Module("mlp.up_proj", "mlp hidden"),
    "ffn_down": _Module("mlp.down_proj", "hidden mlp"),
    "ffn_gate_inp": _Module("{block}.gate", "experts hidden"),
    "ffn_gate_exps": _Module("{block}.experts.{expert}.{parts[0]}", "experts expert hidden"),
    "ffn_up_exps": _Module("{block}.experts.{expert}.{parts[1]}", "experts expert hidden"),
    "ffn_down_exps": _Module("{block}.experts.{expert}.{parts[2]}", "experts hidden expert"),
}
_ROTATED = ("attn_q", "attn_k")
_NAME = re.compile(r"(?:blk\.(0|[1-9][0-9]{0,8})\.)?(\w+)\.(weight|bias)")


def model_tensors(
    stored: Mapping[str, TensorInfo], architecture: Architecture, config: JsonObject, source: str
) -> tuple[dict[str, LazyTensor], list[Note]]:
    sizes = _sizes(config)
    tensors: dict[str, LazyTensor] = {}
    notes, problems = [], []
    for name, info in stored.items():
        if len(tensors) + sizes["experts"] > MAX_TENSORS:
            raise CheckpointError(f"{source} has more tensors than the limit of {MAX_TENSORS:,}")
        try:
            places = _as_in_transformers(name, info, sizes, architecture)
        except CheckpointError as error:
            problems.append(str(error))
            continue
        block = BLOCK_TYPES.get(info.type)
        for ours, value in places.items():
            if ours in tensors:
                problems.append(f"{quote(ours)} is there under two names")
            tensors[ours] = _dequantized(value, block) if block else value
            if block:
                notes.append(Note("cast", ours, f"dequantized from {info.type}"))
    refuse_if(problems, f"the tensors of {source} do not fit the settings in its header")
    return tensors, notes


def _sizes(config: JsonObject) -> dict[str, int]:
    return {
        "vocabulary": config["vocab_size"],
        "hidden": config["hidden_size"],
        "head": config["head_dim"],
        "queries": config["num_attention_heads"] * config["head_dim"],
        "keys": config["num_key_value_heads"] * config["head_dim"],
        "mlp": config["intermediate_size"],
        "experts": config.get("num_experts", config.get("num_local_experts", 0)),
        "expert": config.get("moe_intermediate_size", config["intermediate_size"]),
    }


def _as_in_transformers(
    name: str, info: TensorInfo, sizes: Mapping[str, int], architecture: Architecture
) -> dict[str, LazyTensor]:
    """The stored rows under their new name, or a stack's under the name of each expert.

    A tensor that no table lists keeps its name, and so a plan refuses it as left over.
    """
    rows: LazyTensor = info.stored
    layer, key, role = match.groups() if (match := _NAME.fullmatch(name)) else (None, "", "")
    if (module := (_OUTER if layer is None else _IN_A_LAYER).get(key)) is None:
        return {name: rows}
    of_weight = [sizes[size] for size in module.shape.split()]
    if list(info.shape) != (shape := of_weight if role == "weight" else of_weight[:-1]):
        raise CheckpointError(f"{quote(name)} is {list(info.shape)}, and not {shape}")
    if role == "bias" and info.type in BLOCK_TYPES:
        raise CheckpointError(f"{quote(name)} is {info.type}, and not floats")
    if key in _ROTATED and architecture.interleaves_rotary_pairs:
        rows = regroup(rows, 0, (-1, sizes["head"] // 2, 2), (0, 2, 1))
    prefix = "" if layer is None else f"model.layers.{layer}."
    template = f"{prefix}{module.name}.{role}"
    words = {"block": architecture.expert_block, "parts": architecture.expert_parts}
    if "{expert}" not in template:
        return {template.format(**words): rows}
    return {template.format(**words, expert=n): select(rows, 0, n) for n in range(shape[0])}


def _dequantized(blocks: LazyTensor, kind: BlockType) -> LazyTensor:
    """Rows are reordered beneath this, so that a packed matrix is one piece."""
    shape = (*blocks.shape[:-1], blocks.shape[-1] // kind.nbytes * kind.values)
    return decoded(kind.decoder, [blocks], shape, _DEQUANTIZED)
