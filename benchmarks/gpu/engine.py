"""A small engine with weight loaders of its own, filled by `load_model` or by the plain loop."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

import shardload
from benchmarks.gpu.runs import Case, checksum_of, synchronize
from benchmarks.loading.slices import Layout
from shardload.loader.system.devices import choose_device


def build(layout: Layout, size: int, device: torch.device) -> nn.Module:
    """The first rank. Each tensor has a parameter, whose loader narrows and copies."""
    model = nn.Module()
    for name, (shape, dtype) in layout.tensors.items():
        *path, attribute = name.split(".")
        layer = model
        for part in path:
            if not hasattr(layer, part):
                layer.add_module(part, nn.Module())
            layer = getattr(layer, part)
        dim, share = layout.cut(name, 0, size)
        own = (*shape[:dim], len(share), *shape[dim + 1 :])
        param = nn.Parameter(torch.empty(own, dtype=dtype, device=device), requires_grad=False)
        param.weight_loader = _loader(dim, share)
        layer.register_parameter(attribute, param)
    return model


def _loader(dim: int, share: range) -> Callable[[nn.Parameter, torch.Tensor], object]:
    return lambda param, weight: param.data.copy_(weight.narrow(dim, share.start, len(share)))


def load(is_ours: bool, case: Case, folder: Path, device_name: str) -> dict[str, Any]:
    """The time is that of filling the engine, after it was built."""
    layout, device = Layout(folder), choose_device(device_name)
    model = build(layout, case.size, device)
    params = dict(model.named_parameters())
    synchronize(device)
    start, result = time.perf_counter(), {}
    if is_ours:
        report = shardload.load_model(model, folder)
        result = {"bytes": report.bytes_read, "backends": report.backends}
    else:
        for path in layout.files:
            with safe_open(path, "pt") as file:
                for name in filter(params.__contains__, file.keys()):
                    params[name].weight_loader(params[name], file.get_tensor(name))
    synchronize(device)
    seconds = time.perf_counter() - start
    timed = {"seconds": seconds, "move_seconds": seconds}
    return result | timed | {"checksum": checksum_of(params.values())}
