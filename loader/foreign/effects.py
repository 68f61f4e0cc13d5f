"""What torch's operations do to the tensors that they are given."""

import functools
from typing import Any, TypeAlias

import torch
from torch._ops import OpOverload

Operation: TypeAlias = "OpOverload[..., Any]"

_aten = torch.ops.aten
FLAGGING_VIEWS = {_aten._conj, _aten._neg_view}
"""Views whose values differ from those in the memory."""
COPY = _aten.copy_.default
COPYING = {_aten.clone, _aten._to_copy}
SHAPE_ONLY = {
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full, _aten.is_same_size),
}
# These reach past the view that they are given, or return its memory without saying so.
UNBOUNDED = {
    *(_aten.as_strided_copy, _aten.as_strided_scatter, _aten.set_, _aten.resize_),
    *(_aten._unsafe_view, _aten.unsafe_split, _aten.unsafe_split_with_sizes, *FLAGGING_VIEWS),
}
# Other in-place operations, such as `mul_`, only change values that must be there already.
OVERWRITING = {
    *(_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_),
    *(_aten.index_put_, _aten.index_copy_, _aten.scatter_, _aten.masked_scatter_),
}


@functools.cache
def changed_by(operation: Operation) -> set[int | str]:
    """The positions and names of the arguments that it writes to."""
    arguments = enumerate(operation._schema.arguments)
    changed = [(n, a.name) for n, a in arguments if a.alias_info and a.alias_info.is_write]
    return {key for keys in changed for key in keys}
