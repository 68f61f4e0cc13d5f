"""A torch file against the same weights in safetensors and against torch.load, and `convert`.

All loads are warm, and end with the same tensors in memory that the process owns.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import shardload
from benchmarks.checkpoints import DENSE, write_checkpoint
from benchmarks.machine import touched_memory

# Each runs in a process of its own, and prints its seconds and how far its peak memory rose.
_MEASURED = """
import re, sys, time, torch, safetensors.torch, shardload, shardload.loader.writing
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
source, output = sys.argv[1:]
before, start = peak(), time.perf_counter()
{}
print(time.perf_counter() - start, peak() - before)
"""
_CONVERTERS = {
    "shardload": "shardload.open_checkpoint(source).save(output)",
    "torch.load, save_file, fsync": (
        "import os; safetensors.torch.save_file(torch.load(source), output); "
        "os.fsync(os.open(output, os.O_RDONLY))"
    ),
}


def torch_loop(path: Path, ranks: int, mmap: bool) -> list[torch.Tensor]:
    """Rank 0's slices, copied out as a loading loop does."""
    slices = []
    for name, tensor in torch.load(path, mmap=mmap).items():
        dim = int(name.endswith(("o_proj.weight", "down_proj.weight")))
        slices.append((tensor.chunk(ranks, dim)[0] if tensor.dim() == 2 else tensor).clone())
    return slices


def compare_loads(folder: Path, path: Path, ranks: int, repeats: int) -> None:
    options = {"group": shardload.ParallelGroup(0, ranks), "device": "cpu"}
    contenders = {
        "shardload, torch file": lambda: shardload.from_pretrained(path, **options),
        "shardload, safetensors": lambda: shardload.from_pretrained(folder, **options),
        "torch.load(mmap=True)": lambda: torch_loop(path, ranks, True),
        "torch.load": lambda: torch_loop(path, ranks, False),
    }
    times = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, load in contenders.items():
            touched_memory(2 * path.stat().st_size)
            start = time.perf_counter()
            result = load()
            times[name].append(time.perf_counter() - start)
            del result
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, seconds in medians.items():
        ratio = seconds / medians["shardload, torch file"]
        print(f"TP={ranks}  {name:30} {seconds:6.2f} s  {ratio:5.2f}x")


def compare_converters(path: Path) -> None:
    ours = None
    for name, code in _CONVERTERS.items():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            command = [sys.executable, "-c", _MEASURED.format(code), path, Path(scratch, "out")]
            seconds, memory = map(float, subprocess.check_output(command).split())
        ours = ours or seconds
        print(f"convert {name:28} {seconds:6.2f} s  {seconds / ours:5.2f}x  +{memory / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="each adds 120 MB")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(Path(scratch), DENSE | {"num_hidden_layers": arguments.layers})
        path = folder / "pytorch_model.bin"
        shards = map(load_file, sorted(folder.glob("*.safetensors")))
        torch.save({name: tensor for shard in shards for name, tensor in shard.items()}, path)
        print(f"{path.stat().st_size / 1e9:.2f} GB")
        for ranks in (1, 2, 8):
            compare_loads(folder, path, ranks, arguments.repeats)
        compare_converters(path)


if __name__ == "__main__":
    main()
