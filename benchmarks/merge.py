"""`shardload merge` beside peft's merge_and_unload and save_pretrained: time and peak memory.

Each run is a process of its own, starts with the base in the page cache, and ends with the output
on the disk. shardload's time includes reading the output back to validate it.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import machine

RANK, ALPHA = 16, 32


def with_shardload(base: str, adapter: str, output: str) -> float:
    from shardload.loader.writing.merging import merge

    start = time.perf_counter()
    merge(base, [adapter], output)
    return time.perf_counter() - start


def with_peft(base: str, adapter: str, output: str) -> float:
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    start = time.perf_counter()
    model = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base), adapter)
    model.merge_and_unload().save_pretrained(output)
    for path in Path(output).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return time.perf_counter() - start


CONTENDERS = {"shardload": with_shardload, "peft": with_peft}


def write_adapter(folder: Path, shapes: dict[str, tuple[int, ...]]) -> Path:
    """A LoRA on every linear layer but the head."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = 0.02 * torch.randn(RANK, shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.02 * torch.randn(shape[0], RANK)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": r".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def run(contender: str, base: Path, adapter: Path, output: Path) -> dict[str, float]:
    shutil.rmtree(output, ignore_errors=True)
    machine.fill_cache([str(path) for path in base.glob("*.safetensors")])
    command = [
        sys.executable,
        "-m",
        "benchmarks.merge",
        "--child",
        contender,
        base,
        adapter,
        output,
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    start = time.perf_counter()
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return {**json.loads(child.stdout.splitlines()[-1]), "process": time.perf_counter() - start}


def require_same_result(ours: Path, theirs: Path) -> None:
    """peft rounds the change to bfloat16 before it adds it, so the last bit may differ."""
    import torch

    import shardload

    a, b = shardload.open_checkpoint(ours), shardload.open_checkpoint(theirs)
    if a.keys() != b.keys():
        raise SystemExit("the outputs have different keys")
    for name in (name for name in a if ".layers.0." in name):
        torch.testing.assert_close(a[name].read(), b[name].read(), rtol=2**-7, atol=2**-12)


def compare(folder: Path, layers: int, repeats: int) -> None:
    from benchmarks.checkpoints import DENSE, tensor_shapes, write_checkpoint

    config = DENSE | {"num_hidden_layers": layers}
    shapes = dict(tensor_shapes(config))
    sizes = [math.prod(shape) for shape in shapes.values()]
    base = write_checkpoint(folder / "base", config)
    adapter = write_adapter(folder / "adapter", shapes)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    for _ in range(repeats):
        for name in CONTENDERS:
            runs[name].append(run(name, base, adapter, folder / name))
    require_same_result(folder / "shardload", folder / "peft")

    print(f"{2 * sum(sizes) / 1e9:.2f} GB of bfloat16, rank {RANK}, median of {repeats}")
    print(f"{'':<22}{'shardload':>10}{'peft':>10}{'ratio':>8}")
    labels = {
        "work": "seconds after imports",
        "process": "seconds in all",
        "peak": "peak memory, MB",
    }
    for key, label in labels.items():
        ours, theirs = (statistics.median(run[key] for run in each) for each in runs.values())
        print(f"{label:<22}{ours:>10.1f}{theirs:>10.1f}{theirs / ours:>7.2f}x")
    peak, bound = max(run["peak"] for run in runs["shardload"]), 2 * 4 * max(sizes) / 1e6 + 256
    verdict = "within" if peak < bound else "OVER"
    print(f"shardload's peak, Python and torch included, is {verdict} the bound of {bound:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", help="where to work; it needs three times the model's size")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        contender, *paths = arguments.child
        seconds = CONTENDERS[contender](*paths)
        peak = machine.process_counter("status", "VmHWM") * 1024 / 1e6
        print(json.dumps({"work": seconds, "peak": peak}))
        return
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        compare(Path(folder), arguments.layers, arguments.repeats)


if __name__ == "__main__":
    main()
