"""Reloads beside a full load. An ESFT swap should cost by the adapter's size, not the model's."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import shardload
from benchmarks import checkpoints
from benchmarks.case import Case, Contender, Files, Target
from benchmarks.cases.common import EXPERTS, SHORT, load_model, mapped_tensors, ours
from benchmarks.run import Run


def write_esft(folder: Path, config: checkpoints.Config, experts: int, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: checkpoints.random_weight(shape, generator)
        for name, shape in checkpoints.tensor_shapes(config)
        if ".experts." in name and int(name.split(".")[-3]) < experts
    }
    save_file(tensors, folder / "model.safetensors")
    layers = {layer: list(range(experts)) for layer in range(config["num_hidden_layers"])}
    (folder / "expert_cfg.json").write_text(json.dumps({"experts": layers}))


def reload(run: Run, source: Callable[[Run], Any] = lambda run: run.source, **options: Any) -> None:
    """The model starts with the first of the other files as its adapter, and gets the second."""
    model, weights = load_model(run, adapters=run.others[:1]), source(run)
    with run.timed():
        shardload.reload(model, weights, adapters=run.others[1:], **options)


def in_memory(run: Run) -> dict[str, torch.Tensor]:
    """From torch's allocator, as a trainer's are."""
    return {name: tensor.clone() for name, tensor in mapped_tensors(run)}


def swap(experts: int) -> Contender:
    pair = [
        Files(
            f"esft-{experts}-{seed}",
            EXPERTS.config,
            partial(write_esft, experts=experts, seed=seed),
        )
        for seed in (1, 2)
    ]
    return Contender(f"swapping {experts} in each layer", reload, others=pair)


def case(name: str, source: Files, *more: Contender) -> Case:
    contenders = [
        ours("a full load", checked=False),
        Contender("from files", partial(reload, force=True)),
        Contender("from a mapping", partial(reload, source=in_memory)),
        Contender("from an iterable", partial(reload, source=lambda run: in_memory(run).items())),
    ]
    target = Target("a full load", at_most=2, contender="from a mapping")
    return Case(f"reload, {name}", source, [*contenders, *more], [target])


SWAPS = [swap(experts) for experts in (1, 4, 16)]
CASES = [
    case("dense", SHORT),
    case("64 experts", Files("experts", EXPERTS.config | {"num_experts": 64}), *SWAPS),
    case("128 experts", EXPERTS, *SWAPS),
]
