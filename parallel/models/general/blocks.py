"""Attention and MLPs that the model's `tp_plan` splits, so that each needs one sum and no gather.

A plan of transformers assumes even cuts and default settings, and a few are wrong. So a block is
split only if all of it can be accounted for. Otherwise its layers gather, which is always right.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shardload.parallel.group import ParallelGroup
from shardload.parallel.models.general.cuts import Cut, convert, cut_parameter
from shardload.parallel.models.general.layers import ColumnLinear, RowLinear
from shardload.parallel.models.general.reading import mentions
from shardload.parallel.splits import scaled, split_heads

COLUMN_STYLES = ("colwise", "unit_colwise")
WHOLE_STYLES = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")

_KEY_OR_VALUE = re.compile(r"[kv]_proj")
_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size")
_NORMED_SIZES = (*_HEAD_SIZES, "kv_lora_rank", "qk_rope_head_dim")
# Code that reduces over a dimension, counts heads, takes a weight out of its layer, or shapes a
# result by the whole width, as CodeGen does to take its fused projection apart.
_NEEDS_THE_WHOLE = (
    r"\.(mean|std|var|sum|norm|normalize|layer_norm|rms_norm|topk)$"
    r"|\.(num|n)_\w*heads?$|\.weight$|\.weight\.(?!dtype|device)"
    r"|^self\.(config\.)?(embed_dim|hidden_size|d_model|split_size|inner_dim|all_head_size)$"
)


@dataclass
class BlockSplit:
    block: nn.Module
    row: nn.Linear
    inputs: range
    """Of the row-parallel layer."""
    outputs: dict[str, range] = field(default_factory=dict)
    """Of each column-parallel layer, or of a parameter such as a sink for each head."""
    attributes: dict[str, int] = field(default_factory=dict)

    def apply(self, group: ParallelGroup) -> None:
        convert(self.row, RowLinear, {"weight": Cut.of(self.row.weight, 1, self.inputs)}, group)
        for name, rows in self.outputs.items():
            member = getattr(self.block, name)
            if isinstance(member, nn.Linear):
                convert(member, ColumnLinear, {"weight": Cut.of(member.weight, 0, rows)}, group)
            else:
                cut_parameter(self.block, name, Cut.of(member, 0, rows))
        vars(self.block).update(self.attributes)


def plan_block(
    block: Any, styles: Mapping[str, str | None], group: ParallelGroup
) -> BlockSplit | None:
    """`styles` has the plan's word for each child and each parameter of the block."""
    if not set(styles.values()) <= {None, "rowwise", *COLUMN_STYLES, *WHOLE_STYLES}:
        return None
    rows = [getattr(block, name) for name, style in styles.items() if style == "rowwise"]
    columns = {n: getattr(block, n) for n, style in styles.items() if style in COLUMN_STYLES}
    layers = [member for member in (*rows, *columns.values()) if isinstance(member, nn.Module)]
    if len(rows) != 1 or len(layers) < 2 or any(type(layer) is not nn.Linear for layer in layers):
        return None
    if not isinstance(rows[0], nn.Linear) or mentions(block, _NEEDS_THE_WHOLE):
        return None
    widths = {name: len(getattr(member, "weight", member)) for name, member in columns.items()}
    others = {name: getattr(block, name) for name, style in styles.items() if style is None}
    head_size = next((size for name in _HEAD_SIZES if (size := getattr(block, name, None))), None)
    if head_size is not None:
        return _plan_attention(block, rows[0], widths, others, head_size, group)
    if "Attention" in type(block).__name__:
        return None  # An even share might end inside a head.
    return _plan_mlp(block, rows[0], widths, others, group)


def _plan_mlp(
    block: Any, row: nn.Linear, widths: dict[str, int], others: dict[str, Any], group: ParallelGroup
) -> BlockSplit | None:
    total = row.in_features
    if set(widths.values()) != {total} or total < group.size:
        return None
    if any(size > 1 for member in others.values() for size in _sizes(member)):
        return None
    if any(isinstance(m, nn.Module) and _is_norm(m) for m in others.values()):
        return None
    part = group.share(total)
    return BlockSplit(block, row, part, dict.fromkeys(widths, part))


def _plan_attention(
    block: Any,
    row: nn.Linear,
    widths: dict[str, int],
    others: dict[str, Any],
    head_size: int,
    group: ParallelGroup,
) -> BlockSplit | None:
    heads, remainder = divmod(row.in_features, head_size)
    per_kv_head = getattr(block, "num_key_value_groups", 1)
    if remainder or not per_kv_head or heads % per_kv_head or heads < group.size:
        return None
    # What the plan does not name must lie before the heads, or be the same for each of them.
    latents = {m.out_features for m in others.values() if isinstance(m, nn.Linear)}
    harmless = {1, *latents, *(getattr(block, name, 1) for name in _NORMED_SIZES)}
    for member in others.values():
        if isinstance(member, nn.Module) and any(type(m) is nn.Linear for m in member.modules()):
            continue  # It gathers, and would fail on an input of another width.
        own_sizes = set(_sizes(member))
        if not own_sizes <= harmless or (own_sizes - {1} and not _is_norm(member)):
            return None
    kv_heads = heads // per_kv_head
    query, key_value = split_heads(heads, kv_heads, group.size, group.rank)
    head_sizes = {getattr(block, name, None) for name in _HEAD_SIZES}
    split = BlockSplit(block, row, scaled(query, head_size))
    for name, width in widths.items():
        is_shared = _KEY_OR_VALUE.fullmatch(name)
        total, own = (kv_heads, key_value) if is_shared else (heads, query)
        if width % total or (is_shared and width // total not in head_sizes):
            return None
        split.outputs[name] = scaled(own, width // total)
    if hasattr(block, "num_key_value_groups"):
        split.attributes["num_key_value_groups"] = len(query) // len(key_value)
    return split


def _sizes(member: Any) -> list[int]:
    tensors = member.parameters() if isinstance(member, nn.Module) else [member]
    return [tensor.numel() for tensor in tensors]


def _is_norm(member: Any) -> bool:
    return "Norm" in type(member).__name__
