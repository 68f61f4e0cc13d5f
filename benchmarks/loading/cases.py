"""The cases, and running every contender on each."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.loading.contenders import CONTENDERS, PLAIN
from benchmarks.loading.slices import Layout
from benchmarks.loading.worker import Request

IDLE_SECONDS = 8  # Long enough for a virtual machine to hand the last run's pages to its host.


@dataclass(frozen=True)
class Case:
    checkpoint: str
    size: int
    state: str
    """warm, cold, or idle: a warm cache, but memory that was not touched and freed first."""
    target: float
    """Times the speed of the plain loop."""
    whole_job: bool = False

    @property
    def name(self) -> str:
        ranks = f"{self.size} real ranks" if self.whole_job else f"one rank of TP {self.size}"
        return f"{self.checkpoint}, {ranks}, {self.state}"


CASES = [
    *(Case("dense", size, "warm", 3) for size in (1, 2, 8)),
    *(Case("dense", size, "cold", target) for size, target in ((1, 2), (2, 2), (8, 2.5))),
    Case("experts", 1, "warm", 3),
    Case("experts", 1, "cold", 2),
    *(Case("dense", size, "warm", 2.5, whole_job=True) for size in (2, 8)),
    *(Case("dense", size, "cold", 1.8, whole_job=True) for size in (2, 8)),
    Case("dense", 1, "idle", 1),
]

Workers = dict[str, subprocess.Popen[str]]


@contextmanager
def start_workers(names: Sequence[str]) -> Iterator[Workers]:
    with ExitStack() as stack:
        workers = {}
        for name in names:
            contender = CONTENDERS[name]
            if importlib.util.find_spec(contender.imports[0].split(".")[0]) is None:
                print(f"{name} is not installed", file=sys.stderr)
                continue
            command = [sys.executable, "-m", "benchmarks.loading.worker", name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, env=os.environ | contender.environment, **pipes)
            workers[name] = stack.enter_context(process)
        yield {name: worker for name, worker in workers.items() if worker.stdout.readline()}


def run_case(case: Case, folder: Path, warm_up: Path, workers: Workers, repeats: int) -> dict:
    files = Layout(folder).files
    total = sum(map(os.path.getsize, files))
    weights = total if case.whole_job else total // case.size
    touch = {"warm": weights + total // 4, "cold": weights + total + total // 4, "idle": 0}
    names = [name for name in workers if CONTENDERS[name].shards or case.size == 1]
    if case.state == "idle":  # Each run waits, and the target is the plain loop alone.
        names = names[:3]
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    if case.state != "cold":
        machine.fill_cache(files)
    for repeat in range(repeats):
        for name in list(runs):  # In turns, so that a slow minute falls on all alike.
            if case.state == "cold":
                machine.evict(files)
            request = Request(
                str(folder),
                str(warm_up),
                case.size,
                processes=case.size if case.whole_job else 1,
                touch_bytes=touch[case.state],
                idle_seconds=IDLE_SECONDS * (case.state == "idle"),
                want_digest=repeat == 0,
            )
            print(json.dumps(asdict(request)), file=workers[name].stdin, flush=True)
            runs[name].append(json.loads(workers[name].stdout.readline()))
            if runs[name][-1].get("failed"):
                print(f"{name} failed on {case.name}", file=sys.stderr)
                del runs[name]
    if wrong := [name for name in runs if runs[name][0]["digests"] != runs[PLAIN][0]["digests"]]:
        raise SystemExit(f"{case.name}: {wrong} loaded other values than the plain loop")
    results = {name: _summarise(measured) for name, measured in runs.items()}
    return {"case": case.name, "target": case.target, "checkpoint_bytes": total, "results": results}


def _summarise(runs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "seconds": round(statistics.median(run["seconds"] for run in runs), 4),
        "all_seconds": [round(run["seconds"], 4) for run in runs],
        "disk_bytes": statistics.median(run["disk_bytes"] for run in runs),
        "extra_bytes": max(run["extra_bytes"] for run in runs),
    }
