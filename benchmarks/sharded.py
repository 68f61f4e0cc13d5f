"""A DCP folder against the same weights in safetensors, and against torch's conversion and a load.

Real ranks write the folder. Each load is warm, runs in a fresh fork after a tiny load of its kind,
and ends with the whole model in memory that the process owns.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import shardload.parallel.pretrained
from benchmarks.checkpoints import DENSE, SMALL, write_checkpoint
from benchmarks.forks import Fork
from benchmarks.machine import fill_cache, process_counter, touched_memory

Load = Callable[[Path], torch.nn.Module]


def save_rank(root: Path, rank: int, size: int) -> None:
    """Each tensor is split by rows, as FSDP2 has it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{root}/ranks", rank=rank, world_size=size)
    mesh, state = init_device_mesh("cpu", (size,)), {}
    for file in sorted(root.glob("safetensors/*.safetensors")):
        for name, whole in load_file(file).items():
            own = whole.tensor_split(size)[rank].clone()
            state[name] = DTensor.from_local(own, mesh, [Shard(0)])
    dcp.save({"model": state}, checkpoint_id=root / "dcp")


def write(root: Path, config: dict, ranks: int) -> Path:
    Fork(write_checkpoint, root / "safetensors", config).result()
    for fork in [Fork(save_rank, root, rank, ranks) for rank in range(ranks)]:
        fork.result()
    shutil.copy(root / "safetensors/config.json", root / "dcp")
    return root


def load(source: Path) -> torch.nn.Module:
    return shardload.from_pretrained(source, device="cpu")


def convert_and_load(root: Path) -> torch.nn.Module:
    """The load is ours, which is the quickest that we know of for a torch file."""
    dcp_to_torch_save(root / "dcp", root / "dcp/converted.pt")
    return load(root / "dcp/converted.pt")


CONTENDERS: dict[str, Load] = {
    "shardload, DCP": lambda root: load(root / "dcp"),
    "shardload, safetensors": lambda root: load(root / "safetensors"),
    "dcp_to_torch_save, then a load": convert_and_load,
}


def measure(contender: Load, root: Path, tiny: Path, size: int) -> tuple[float, int, list[int]]:
    """The seconds, the peak memory beside the weights, and a checksum of each parameter."""
    contender(tiny)
    touched_memory(size)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = process_counter("status", "VmRSS"), time.perf_counter()
    model = contender(root)
    seconds = time.perf_counter() - start
    peak = (process_counter("status", "VmHWM") - before) << 10
    weights = [parameter.detach() for parameter in model.parameters()]
    sums = [zlib.crc32(weight.view(torch.uint8).numpy()) for weight in weights]
    return seconds, peak - sum(weight.nbytes for weight in weights), sums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=18, help="each adds 120 MB")
    parser.add_argument("--ranks", type=int, default=4, choices=[1, 2, 4, 8, 16], help="that save")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = DENSE | {"num_hidden_layers": arguments.layers}
        root = write(Path(scratch, "large"), config, arguments.ranks)
        tiny = write(Path(scratch, "tiny"), DENSE | SMALL, arguments.ranks)
        size = sum(file.stat().st_size for file in root.glob("dcp/*.distcp"))
        print(f"{size / 1e9:.2f} GB, saved by {arguments.ranks} ranks")
        fill_cache([str(file) for file in root.glob("*/*")])
        results = {name: [] for name in CONTENDERS}
        for _ in range(arguments.repeats):
            for name, contender in CONTENDERS.items():
                results[name].append(Fork(measure, contender, root, tiny, size).result())
                for converted in Path(scratch).glob("*/dcp/converted.pt"):
                    converted.unlink()
    if len({tuple(sums) for runs in results.values() for _, _, sums in runs}) != 1:
        raise SystemExit("the loads gave different weights")
    medians = {name: statistics.median(run[0] for run in runs) for name, runs in results.items()}
    for name, seconds in medians.items():
        extra, ratio = max(run[1] for run in results[name]), seconds / medians["shardload, DCP"]
        print(f"{name:32}{seconds:7.3f} s{ratio:7.2f}x{extra / 1e6:7.0f} MB beside the weights")
    print("Targets: safetensors at least 0.67x, torch at least 4x, and DCP at most 128 MB")


if __name__ == "__main__":
    main()
