"""Which tensors of a model every token passes through, so that no value in them may be junk."""

import re
from collections import defaultdict

import torch
from torch import nn

# By name, since engines and libraries have classes of their own. The nearest ancestor decides: an
# embedding may be a kind of linear layer, and a head a kind of embedding.
_LAYER = re.compile(
    r"(?P<table>Embedding$)|Linear|Norm|LMHead|Conv1D|Router|(?P<stack>Experts|MoE)"
)

Holders = dict[str, bool]
"""The model's names for one tensor, each with whether it is essential there."""


def holders_by_name(model: nn.Module) -> dict[str, Holders]:
    """For the name of each parameter and buffer, also those that are tied to it."""
    by_tensor: dict[int, Holders] = defaultdict(dict)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                name = f"{prefix}.{attribute}".removeprefix(".")
                by_tensor[id(tensor)][name] = is_essential(module, attribute, tensor)
    return {name: holders for holders in by_tensor.values() for name in holders}


def is_essential(module: nn.Module, attribute: str, tensor: torch.Tensor) -> bool:
    layer = _kind_of(module)
    if layer is None or layer["table"] or not isinstance(tensor, nn.Parameter):
        return False
    is_stack = bool(layer["stack"]) and tensor.dim() == 3 and "scale" not in attribute
    return is_stack or attribute in ("weight", "bias")


def is_table(module: nn.Module) -> bool:
    layer = _kind_of(module)
    return bool(layer and layer["table"])


def _kind_of(module: nn.Module) -> re.Match[str] | None:
    return next(filter(None, (_LAYER.search(c.__name__) for c in type(module).__mro__)), None)
