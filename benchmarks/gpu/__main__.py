"""First loads to one GPU, each in a fresh process, beside the pinned-copy rate and the peers.

A time runs from before CUDA starts until all weights are on the device. A peer's move is that
time without the start of CUDA.
"""

import argparse
import importlib
import importlib.util
import json
import math
import os
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import checkpoints, machine
from benchmarks.forks import Fork, ForkFailed
from benchmarks.gpu import engine, runs
from benchmarks.gpu.peers import PEERS, PLAIN
from benchmarks.gpu.runs import Case
from benchmarks.loading.contenders import CONTENDERS, OURS
from benchmarks.loading.slices import Layout

TARGET = 0.9
CASES = [
    Case("dense", "dense"),
    Case("dense, Triton's cache empty", "dense", has_peers=False, compiles=True),
    Case("dense, by reads and not the map", "dense", has_peers=False, read_path="read"),
    Case("dense, one rank of TP 8", "dense", size=8),
    Case("experts", "experts"),
    Case("an engine's own loaders, dense, TP 8", "dense", size=8, in_engine=True),
    Case("an engine's own loaders, experts, TP 2", "experts", size=2, in_engine=True),
    Case("block FP8", "fp8", has_peers=False),
    Case("dense with a LoRA", "dense", lora=True, has_peers=False),
    Case("dense, cold", "short", warm=False),
]
_NO_RIVAL = 2  # A peer that takes this many times as long as we do is not timed again.
_RUN_SECONDS = 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="a Llama-like folder, for the dense cases")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for all output")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", default="", help="a regular expression, such as 'TP 8|cold'")
    parser.add_argument("--no-peers", action="store_true", help="only safetensors")
    parser.add_argument("--device", default="cuda", help="cpu rehearses, with small checkpoints")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run after that")
    return parser.parse_args()


def write_checkpoints(arguments: argparse.Namespace, case: Case) -> dict[str, Path]:
    """Those of the case, through to the disk, so that no write runs beside a measurement."""
    dense, experts = checkpoints.LARGE_DENSE, checkpoints.LARGE_EXPERTS
    if arguments.device == "cpu":
        dense, experts = dense | checkpoints.SMALL, experts | checkpoints.SMALL
    short = dense | {"num_hidden_layers": math.ceil(dense["num_hidden_layers"] / 8)}
    configs = {"dense": dense, "experts": experts, "fp8": dense | checkpoints.FP8, "short": short}
    root = arguments.folder / ("rehearsal" if arguments.device == "cpu" else "large")
    if arguments.checkpoint:
        return dict.fromkeys(("dense", "short"), arguments.checkpoint) | {"lora": root / "lora"}
    kind, folders = case.checkpoint, {"lora": root / "lora"}
    writing = Fork(checkpoints.write_checkpoint, root / kind, configs[kind], 0, arguments.device)
    if case.lora:
        Fork(checkpoints.write_lora, folders["lora"], dense).result()
    folders[kind] = writing.result()
    os.sync()
    return folders


def measure(
    case: Case, folders: dict[str, Path], arguments: argparse.Namespace, deadline: float
) -> dict[str, Any]:
    folder, device = folders[case.checkpoint], arguments.device
    files = Layout(folder).files
    peers = [name for name, peer in PEERS.items() if importlib.util.find_spec(peer.module)]
    peers = peers[: 0 if not case.has_peers else 2 if arguments.no_peers else None]
    peers = [PLAIN] if case.in_engine else peers
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in (OURS, *peers)}
    failures = {}
    if case.warm:
        machine.read_through(files)
    for _ in range(arguments.repeats):
        for name, earlier in results.items():  # In turns, so that a slow minute falls on all alike.
            is_far = earlier and earlier[0]["seconds"] > _NO_RIVAL * results[OURS][0]["seconds"]
            if name in failures or is_far or (results[OURS] and time.monotonic() > deadline):
                continue
            if not case.warm:
                machine.evict(files)
            if case.in_engine:
                fork = Fork(engine.load, name == OURS, case, folder, device)
                earlier.append(fork.result(_RUN_SECONDS))
                continue
            if name == OURS:
                fork = Fork(runs.load_with_shardload, case, folder, folders["lora"], device)
                earlier.append(fork.result(_RUN_SECONDS))
                continue
            try:
                fork = Fork(runs.load_with_peer, name, case, folder, device)
                earlier.append(fork.result(_RUN_SECONDS))
            except ForkFailed as error:  # A peer that cannot run must not cost the other figures.
                failures[name] = str(error)
    timed = {name: measured for name, measured in results.items() if measured}
    if PLAIN in timed and timed[PLAIN][0]["checksum"] != timed[OURS][0]["checksum"]:
        raise ForkFailed("it loaded other values than the plain loop")
    result = {"case": case.name, "bytes": timed[OURS][0]["bytes"], "failures": failures}
    if not case.warm:
        result["direct_read_bytes_per_second"] = machine.direct_read_rate(files, 1)
    return result | {"results": {name: _medians(measured) for name, measured in timed.items()}}


def _medians(measured: list[dict[str, Any]]) -> dict[str, Any]:
    times = (key for key in measured[0] if key.endswith("seconds"))
    return {key: statistics.median(run[key] for run in measured) for key in times} | {
        "runs": measured
    }


def show(case: dict[str, Any], pinned_rate: float) -> None:
    disk_rate = case.get("direct_read_bytes_per_second")
    ceiling, limit = (disk_rate, "the disk") if disk_rate else (pinned_rate, "the link")
    print(f"\n{case['case']}: {case['bytes'] / 1e9:.2f} GB to read")
    for name, result in case["results"].items():
        for label, key in ((name, ""), ("  a later load", "later_")):
            if move := result.get(f"{key}move_seconds"):
                print(
                    f"  {label:18}{result[f'{key}seconds']:7.3f} s; move{move:7.3f} s"
                    f"{case['bytes'] / move / 1e9:6.1f} GB/s"
                    f"{case['bytes'] / move / ceiling:5.0%} of {limit}"
                )
    for name, reason in case["failures"].items():
        print(f"  {name:18}failed: {reason}")
    backends = case["results"][OURS]["runs"][0]["backends"]
    jobs = ("unpack", "read path", "loaders")
    print("  " + "; ".join(backends[job] for job in jobs if job in backends))


def main() -> None:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    for module in CONTENDERS[OURS].imports:
        importlib.import_module(module)
    try:
        name = Fork(runs.describe, arguments.device).result()
    except ForkFailed as error:
        raise SystemExit(str(error)) from None
    cases = [case for case in CASES if re.search(arguments.cases, case.name)]
    if arguments.checkpoint:
        cases = [case for case in cases if case.checkpoint in ("dense", "short") and not case.lora]
    rate = Fork(runs.pinned_copy_rate, arguments.device, 5).result()
    print(f"{name}; torch {torch.__version__}; {machine.CORES} cores")
    print(f"pinned copy: {rate / 1e9:.1f} GB/s; the dense move's target is {TARGET:.0%} of that")
    report = {"device": name, "torch": torch.__version__, "machine": machine.describe()}
    report |= {"pinned_copy_bytes_per_second": rate, "cases": [], "out_of_time": [], "failed": {}}
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for case in cases:
        if time.monotonic() > deadline:
            report["out_of_time"].append(case.name)
            print(f"\n{case.name}: not run, for lack of time")
        else:
            try:
                folders = write_checkpoints(arguments, case)
                report["cases"].append(measure(case, folders, arguments, deadline))
                show(report["cases"][-1], rate)
            except ForkFailed as error:  # The other cases may still tell something.
                report["failed"][case.name] = str(error)
                print(f"\n{case.name}: shardload failed: {error}")
        (arguments.folder / "gpu.json").write_text(json.dumps(report, indent=1) + "\n")
    sys.exit(bool(report["failed"]))


if __name__ == "__main__":
    main()
