"""One measurement each. They run in fresh forks, in which CUDA and Triton have not started."""

import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import shardload
from benchmarks.gpu.peers import PEERS
from benchmarks.loading.slices import Layout
from shardload.loader.system.devices import choose_device

BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class Case:
    name: str
    checkpoint: str
    size: int = 1
    """Of the group, whose first rank is loaded."""
    warm: bool = True
    lora: bool = False
    has_peers: bool = True
    compiles: bool = False
    """Whether Triton's cache is empty, as in a new container."""
    read_path: str = "auto"
    in_engine: bool = False
    """Whether the model is that of engine.py, which only the plain loop competes for."""


def describe(device_name: str) -> str:
    device = choose_device(device_name)
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"


def pinned_copy_rate(device_name: str, repeats: int) -> float:
    """Bytes per second from memory that is already pinned and filled."""
    device = choose_device(device_name)
    host = torch.ones(BLOCK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target, blocks, rates = torch.empty_like(host, device=device), 32, []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        for _ in range(blocks):
            target.copy_(host, non_blocking=True)
        synchronize(device)
        rates.append(blocks * BLOCK_BYTES / (time.perf_counter() - start))
    return statistics.median(rates[1:])


def load_with_shardload(case: Case, folder: Path, lora: Path, device_name: str) -> dict[str, Any]:
    """The first load of the process, and one more when Triton is ready."""

    def load() -> tuple[Any, float]:
        start = time.perf_counter()
        group, adapters = shardload.ParallelGroup(0, case.size), [lora] * case.lora
        model = shardload.from_pretrained(
            folder, group=group, device=device_name, adapters=adapters
        )
        synchronize(choose_device(device_name))
        return model, time.perf_counter() - start

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        os.environ["SHARDLOAD_READ_PATH"] = case.read_path
        if case.compiles:
            os.environ["TRITON_CACHE_DIR"] = empty
        model, seconds = load()
        report, checksum = model.load_report, checksum_of(model.parameters())
        result = {"seconds": seconds, "move_seconds": report.seconds["move"], "checksum": checksum}
        result |= {"phases": report.seconds, "backends": report.backends}
        result["bytes"] = report.bytes_read
        if case.warm and not case.compiles:
            del model
            if (device := choose_device(device_name)).type == "cuda":
                from shardload.loader.transfer.cuda.launcher import launcher_for

                launcher_for(device).compile_now()
            model, result["later_seconds"] = load()
            result["later_move_seconds"] = model.load_report.seconds["move"]
            if checksum_of(model.parameters()) != checksum:
                raise AssertionError("the first load and a later one gave different values")
    return result


def load_with_peer(name: str, case: Case, folder: Path, device_name: str) -> dict[str, Any]:
    """It keeps each tensor's slice as it is: unlike ours, its time has no model and no fusing."""
    peer, layout = PEERS[name], Layout(folder)
    os.environ.update(peer.when_warm if case.warm else {})
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # None may look for cloud credentials.
    importlib.import_module(peer.module)
    cuts = {key: layout.cut(key, 0, case.size) for key in layout.tensors}
    start = time.perf_counter()
    device = choose_device(device_name)
    synchronize(device)
    started, kept = time.perf_counter(), []
    for key, tensor in peer.tensors(layout.files, device, case.warm):
        if key in cuts:
            dim, part = cuts[key]
            copy = case.size > 1 or tensor.is_cpu
            kept.append(tensor.narrow(dim, part.start, len(part)).to(device, copy=copy))
    synchronize(device)
    end = time.perf_counter()
    return {"seconds": end - start, "move_seconds": end - started, "checksum": checksum_of(kept)}


def checksum_of(tensors: Iterable[torch.Tensor]) -> int:
    """The same however the values are grouped into tensors."""
    return int(sum(t.detach().contiguous().view(torch.int16).sum() for t in tensors))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
