"""One contender's process. It imports once, and forks fresh ranks for each measurement."""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import machine
from benchmarks.loading.contenders import CONTENDERS, Contender
from benchmarks.loading.slices import Layout, digest


@dataclass
class Request:
    folder: str
    warm_up: str
    """A tiny checkpoint, whose load takes the imports that hide in a first call."""
    size: int
    processes: int
    touch_bytes: int
    idle_seconds: float
    want_digest: bool


def run_rank(
    contender: Contender, request: Request, rank: int, store: str, results: Connection
) -> None:
    torch.set_num_threads(max(1, machine.CORES // request.processes))
    if request.processes > 1:
        os.environ |= {"LOCAL_WORLD_SIZE": str(request.size), "GLOO_SOCKET_IFNAME": "lo"}
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=request.size)
    folder, warm_up = Path(request.folder), Path(request.warm_up)
    contender.load(warm_up, Layout(warm_up), rank, request.size)
    layout = Layout(folder)
    gc.collect()  # Also copies the heap that the fork shares, which no real process pays for.
    time.sleep(request.idle_seconds)
    touched = machine.touched_memory(request.touch_bytes // request.processes)
    _barrier()
    del touched
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident = machine.process_counter("status", "VmRSS")
    read = machine.process_counter("io", "read_bytes")
    _barrier()

    start = time.perf_counter()
    weights = contender.load(folder, layout, rank, request.size)
    end = time.perf_counter()

    peak = (machine.process_counter("status", "VmHWM") - resident) * 1024
    result = {
        "start": start,
        "end": end,
        "disk_bytes": machine.process_counter("io", "read_bytes") - read,
        "extra_bytes": peak - sum(weight.nbytes for weight in weights),
    }
    _barrier()
    results.send(result | {"digest": digest(weights) if request.want_digest else None})


def _barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def measure(contender: Contender, request: Request) -> dict[str, object]:
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = []
        for rank in range(request.processes):
            receiver, sender = context.Pipe(duplex=False)
            arguments = (contender, request, rank, f"{scratch}/store", sender)
            ranks.append((process := context.Process(target=run_rank, args=arguments), receiver))
            process.start()
            sender.close()
        try:
            results = [receiver.recv() for _, receiver in ranks]
        except EOFError:
            return {"failed": True}
        finally:
            for process, _ in ranks:
                process.kill()
                process.join()
    return {
        "seconds": max(r["end"] for r in results) - min(r["start"] for r in results),
        "disk_bytes": sum(r["disk_bytes"] for r in results),
        "extra_bytes": max(r["extra_bytes"] for r in results),
        "digests": [r["digest"] for r in results],
    }


def main() -> None:
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a peer prints is no answer.
    contender = CONTENDERS[sys.argv[1]]
    for module in contender.imports:
        importlib.import_module(module)
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        print(json.dumps(measure(contender, Request(**json.loads(line)))), file=answers, flush=True)


if __name__ == "__main__":
    main()
