"""Reloads beside a full load, with the files cached.

A whole reload from memory should take at most twice as long. The cost of an ESFT swap should
follow the adapter's size, not the model's: the same adapters go into two models, one with twice
the experts of the other.
"""

import argparse
import functools
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import shardload
from benchmarks.checkpoints import DENSE, EXPERTS, Config, tensor_shapes, write_checkpoint

EXPERTS_PER_LAYER = (1, 4, 16)


def write_adapter(folder: Path, config: Config, experts: int) -> Path:
    chosen = range(experts)
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
        for name, shape in tensor_shapes(config)
        if ".experts." in name and int(name.split(".")[-3]) in chosen
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    layers = {layer: list(chosen) for layer in range(config["num_hidden_layers"])}
    (folder / "expert_cfg.json").write_text(json.dumps({"experts": layers}))
    return folder


def median_run(run: Callable[[], shardload.LoadReport], repeats: int) -> tuple[float, int]:
    """Seconds and bytes read, after one run that is not counted."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        report = run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), report.bytes_read


def from_memory(model: torch.nn.Module, base: Path, repeats: int) -> dict[str, tuple[float, int]]:
    """The tensors have memory of their own, from torch's allocator, as a trainer's do."""
    files = base.glob("*.safetensors")
    tensors = {name: t.clone() for file in files for name, t in load_file(file).items()}
    return {
        "from a mapping": median_run(lambda: shardload.reload(model, tensors), repeats),
        "from an iterable": median_run(lambda: shardload.reload(model, tensors.items()), repeats),
    }


def measure(base: Path, adapters: dict[int, list[Path]], device: str, repeats: int) -> None:
    load = functools.partial(shardload.from_pretrained, base, device=device)
    rows = {"full load": median_run(lambda: load().load_report, repeats)}
    reload = functools.partial(shardload.reload, model := load(), base)
    rows["full reload"] = median_run(lambda: reload(force=True), repeats)
    rows["nothing changed"] = median_run(reload, repeats)
    for experts, pair in adapters.items():
        turns = itertools.cycle(pair)
        swap = median_run(lambda turns=turns: reload(adapters=[next(turns)]), repeats)
        rows[f"swap of {experts} per layer"] = swap
    rows |= from_memory(model, base, repeats)
    for name, (seconds, size) in rows.items():
        ratio = seconds / rows["full load"][0]
        print(f"  {name:<22}{size / 1e6:8.1f} MB{seconds * 1e3:9.1f} ms{ratio:7.2f} x full load")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=EXPERTS["num_hidden_layers"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    config = EXPERTS | {"num_hidden_layers": arguments.layers}
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{arguments.layers} dense layers")
        dense = write_checkpoint(
            Path(scratch, "dense"), DENSE | {"num_hidden_layers": arguments.layers}
        )
        measure(dense, {}, arguments.device, arguments.repeats)
        adapters = {
            experts: [write_adapter(Path(scratch, f"{experts}{n}"), config, experts) for n in "ab"]
            for experts in EXPERTS_PER_LAYER
        }
        for experts in (config["num_experts"] // 2, config["num_experts"]):
            print(f"{arguments.layers} layers of {experts} experts")
            base = write_checkpoint(Path(scratch, str(experts)), config | {"num_experts": experts})
            measure(base, adapters, arguments.device, arguments.repeats)


if __name__ == "__main__":
    main()
