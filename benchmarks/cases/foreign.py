"""`load_model` on an engine in the style of nano-vllm, beside the plain loop that it replaces."""

import json
from functools import partial

import torch
from safetensors import safe_open
from torch import nn

from benchmarks import checkpoints
from benchmarks.case import OURS, Case, Contender, Files, Target
from benchmarks.cases.common import DENSE, EXPERTS, PLAIN, Weights
from benchmarks.run import Run

PACKED = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}
_SMALL = {"hidden_size": 512, "moe_intermediate_size": 16, "vocab_size": 512, "head_dim": 16}
TINY_TENSORS = Files("16-kb", checkpoints.EXPERTS | _SMALL | {"num_hidden_layers": 26})


class Layer(nn.Module):
    def __init__(self, parts: dict[object, tuple[int, ...]], dim: int, rank: int, size: int):
        super().__init__()
        self.dim, self.rank, self.tp_size, self.places, end = dim, rank, size, {}, 0
        for shard, shape in parts.items():
            self.places[shard] = end, shape[dim] // size
            end += shape[dim] // size
        data = torch.empty(*shape[:dim], end, *shape[dim + 1 :], dtype=torch.bfloat16)
        self.weight = nn.Parameter(data)
        self.weight.weight_loader = self.weight_loader

    def weight_loader(self, param, loaded_weight, shard_id=None):
        start, length = self.places[shard_id]
        place = param.data.narrow(self.dim, start, length)
        place.copy_(loaded_weight.narrow(self.dim, self.rank * length, length))


def engine(run: Run) -> nn.Module:
    """Its parameters are untouched memory."""
    config, layers = json.loads((run.source / "config.json").read_text()), {}
    for name, shape in checkpoints.tensor_shapes(config):
        *path, leaf, _ = name.split(".")
        fused, shard = PACKED.get(leaf, (leaf, None))
        layers.setdefault((*path, fused), {})[shard] = shape
    model = nn.Module()
    model.packed_modules_mapping = PACKED
    for (*path, leaf), parts in layers.items():
        parent = model
        for step in path:
            parent = parent._modules.setdefault(step, parent._modules.get(step) or nn.Module())
        ranks = (run.rank, run.size) if leaf.endswith("_proj") else (0, 1)
        parent.add_module(leaf, Layer(parts, int(leaf in ("o_proj", "down_proj")), *ranks))
    return model


def plain_loop(model: nn.Module, run: Run) -> None:
    for path in sorted(run.source.glob("*.safetensors")):
        with safe_open(path, "pt", "cpu") as file:
            for name in file.keys():  # noqa: SIM118 - it is no dict.
                key, shard = name, ()
                for part, (fused, shard_id) in PACKED.items():
                    if part in name:
                        key, shard = name.replace(part, fused), (shard_id,)
                        break
                param = model.get_parameter(key)
                param.weight_loader(param, file.get_tensor(name), *shard)


def with_shardload(model: nn.Module, run: Run) -> None:
    from shardload import load_model

    load_model(model, run.source)


def fill(run: Run, load) -> Weights:
    model = engine(run)
    with run.timed():
        load(model, run)
    return [param.detach() for param in model.parameters()]


_CONTENDERS = [
    Contender(OURS, partial(fill, load=with_shardload)),
    Contender(PLAIN, partial(fill, load=plain_loop)),
]
CASES = [
    Case(f"foreign, {name}", files, _CONTENDERS, [Target(PLAIN, at_most=bound)])
    for name, files, bound in (
        ("dense", DENSE, 0.4),
        ("experts", EXPERTS, 0.7),
        ("10,000 tensors of 16 KB", TINY_TENSORS, 1),
    )
]
