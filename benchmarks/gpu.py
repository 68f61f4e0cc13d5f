"""Loads to one GPU from a warm cache, beside the pinned-copy ceiling and the peers.

Each contender ends with all tensors on the device, in memory that it owns. shardload also builds
the model and fuses its parameters; the peers give a dictionary.
"""

import argparse
import gc
import importlib.util
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import shardload
from benchmarks import checkpoints
from shardload.loader.devices import choose_device, failure_text

TARGET = 0.9
CEILING, OURS, OUR_MOVE = "pinned copy", "shardload", "  its move alone"
BLOCK_BYTES = 64 << 20

Tensors = dict[str, torch.Tensor]


def with_safetensors(files: list[str], device: torch.device) -> Tensors:
    return {name: t for file in files for name, t in load_file(file, str(device)).items()}


def with_fastsafetensors(files: list[str], device: torch.device) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader

    # GPUDirect Storage would bypass the warm cache.
    loader = SafeTensorsFileLoader(None, str(device), nogds=True)
    loader.add_filenames({0: files})
    buffers = loader.copy_files_to_device()
    # Older versions free the buffers on closing. A copy within the device costs little.
    tensors = {name: buffers.get_tensor(name).clone() for name in loader.get_keys()}
    synchronize(device)
    buffers.close()
    loader.close()
    return tensors


def with_runai(files: list[str], device: torch.device) -> Tensors:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # It must not look for cloud credentials.
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(files)
        return {name: tensor.to(device, copy=True) for name, tensor in streamer.get_tensors()}


def with_instanttensor(files: list[str], device: torch.device) -> Tensors:
    from instanttensor import safe_open

    with safe_open(files, framework="pt", device=device, copy=True) as opened:
        return dict(opened.tensors())


PEERS = {
    "safetensors": with_safetensors,
    "fastsafetensors": with_fastsafetensors,
    "runai_model_streamer": with_runai,
    "instanttensor": with_instanttensor,
}


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def median_seconds(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    """After one run that imports, compiles, and lets torch's allocator take its memory."""
    times = []
    for _ in range(1 + repeats):
        gc.collect()
        synchronize(device)
        start = time.perf_counter()
        result = run()
        synchronize(device)
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times[1:])


def ceiling_seconds(size: int, device: torch.device, repeats: int) -> float:
    """The time that `size` bytes take from memory that is already pinned and filled."""
    host = torch.ones(BLOCK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target, blocks = torch.empty_like(host, device=device), -(-size // BLOCK_BYTES)

    def copy() -> None:
        for _ in range(blocks):
            target.copy_(host, non_blocking=True)

    return median_seconds(copy, device, repeats) * size / (blocks * BLOCK_BYTES)


def measure(
    folder: Path, device: torch.device, repeats: int, peers: Sequence[str]
) -> dict[str, Any]:
    files = sorted(map(str, folder.glob("*.safetensors")))
    size, reports = sum(map(os.path.getsize, files)), []
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            while stream.read(BLOCK_BYTES):
                pass

    def load() -> object:
        model = shardload.from_pretrained(folder, device=device)
        reports.append(model.load_report)
        return model

    seconds = {CEILING: ceiling_seconds(size, device, repeats)}
    seconds[OURS] = median_seconds(load, device, repeats)
    seconds[OUR_MOVE] = statistics.median(report.seconds["move"] for report in reports[1:])
    failures = {}
    for name in peers:
        try:
            seconds[name] = median_seconds(lambda n=name: PEERS[n](files, device), device, repeats)
        except Exception as error:  # One peer that cannot run here must not cost the other figures.
            failures[name] = failure_text(error)
    return {
        "checkpoint": folder.name,
        "bytes": size,
        "seconds": seconds,
        "failures": failures,
        "first_load_seconds": reports[0].total_seconds,
        "backends": reports[-1].backends,
    }


def show(case: dict[str, Any]) -> None:
    seconds = case["seconds"]
    print(f"\n{case['checkpoint']}, {case['bytes'] / 1e9:.2f} GB")
    for name, taken in seconds.items():
        print(
            f"  {name:22}{taken:7.3f} s{case['bytes'] / taken / 1e9:7.1f} GB/s"
            f"{seconds[CEILING] / taken:6.0%} of the ceiling"
            f"{seconds['safetensors'] / taken:7.2f}x safetensors"
        )
    for name, reason in case["failures"].items():
        print(f"  {name:22}failed: {reason}")
    print(f"  first load: {case['first_load_seconds']:.2f} s; the move's target is {TARGET:.0%}")
    for job, backend in case["backends"].items():
        print(f"  {job}: {backend}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="a folder, in place of the generated ones")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for all output")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="only safetensors")
    parser.add_argument("--device", default="cuda", help="cpu only checks that this script works")
    arguments = parser.parse_args(argv)
    try:
        device = choose_device(arguments.device)
    except shardload.CheckpointError as error:
        parser.error(str(error))
    installed = [name for name in PEERS if importlib.util.find_spec(name)]
    peers = ["safetensors"] if arguments.no_peers else installed
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(f"{name}; torch {torch.__version__}; {len(os.sched_getaffinity(0))} cores")

    generated = (
        checkpoints.write_checkpoint(arguments.folder / kind, config)
        for kind, config in (("dense", checkpoints.DENSE), ("experts", checkpoints.EXPERTS))
    )
    cases = []
    for folder in [arguments.checkpoint] if arguments.checkpoint else generated:
        cases.append(measure(folder, device, arguments.repeats, peers))
        show(cases[-1])
    arguments.folder.mkdir(parents=True, exist_ok=True)
    report = {"device": name, "torch": torch.__version__, "cases": cases}
    (arguments.folder / "gpu.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
