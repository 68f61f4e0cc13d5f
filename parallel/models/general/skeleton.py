"""A model as transformers would build it for a load: weights on meta, buffers computed."""

import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import initialization

from shardload.loader.core.errors import CheckpointError
from shardload.parallel.models.swap import SkippingInitialisers

MAX_BUFFER_BYTES = 2**32
"""The config alone decides their size, and they take memory before any shape is checked."""

_DEFAULT_DTYPE = threading.Lock()  # transformers sets it for the whole process while it builds.


def build_skeleton(model_class: Any, config: Any, dtype: torch.dtype, source: str) -> nn.Module:
    with (
        _DEFAULT_DTYPE,
        torch.device("meta"),
        initialization.meta_device_safe_creation_ops(),
        SkippingInitialisers(),
    ):
        model: nn.Module = model_class._from_config(config, dtype=dtype)
    model.requires_grad_(False)
    _keep_in_float32(model, dtype)
    _compute_buffers(model, source)
    return model.eval()


def _stored(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """The full name, the owner, the attribute and the tensor of all that a checkpoint fills."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and attribute not in module._non_persistent_buffers_set:
                yield f"{prefix}.{attribute}".removeprefix("."), module, attribute, tensor


def _keep_in_float32(model: Any, dtype: torch.dtype) -> None:
    """Where half precision is known to overflow, or to choose other experts."""
    if not (globs := model._get_dtype_plan(dtype)):
        return
    wide = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
    for name, _, _, tensor in _stored(model):
        if tensor.is_floating_point() and wide.search(name):
            tensor.data = tensor.data.float()


def _compute_buffers(model: Any, source: str) -> None:
    """Such as rotary frequencies. The model's initialiser fills them, and passes weights over."""
    buffers = dict(model.named_non_persistent_buffers(remove_duplicate=False))
    if (size := sum(buffer.nbytes for buffer in set(buffers.values()))) > MAX_BUFFER_BYTES:
        largest = max(buffers, key=lambda name: buffers[name].nbytes)
        raise CheckpointError(
            f"the config of {source} asks for {size:,} bytes of buffers, such as {largest}, and at "
            f"most {MAX_BUFFER_BYTES:,} are built; correct its sizes"
        )
    real = {buffer: torch.zeros_like(buffer, device="cpu") for buffer in buffers.values()}
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, real[buffer])
    for *_, tensor in _stored(model):
        vars(tensor)["_is_hf_initialized"] = True
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), SkippingInitialisers():
        model.initialize_weights()
