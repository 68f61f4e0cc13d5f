"""How the benchmarks inside vLLM and SGLang time an engine's default loader beside ours."""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import checkpoints, machine
from benchmarks.forks import Fork
from shardload import _engine

CONFIGS = {"dense": checkpoints.DENSE, "experts": checkpoints.EXPERTS}
DEFAULT, TUNED, OURS = "default", "default, huge pages", "shardload"
LOAD_FORMATS = {DEFAULT: "auto", TUNED: "auto", OURS: "shardload"}
CASES = [("dense", 1, True), ("dense", 2, True), ("dense", 1, False), ("experts", 1, True)]

Seconds = dict[str, list[float]]


def parse_arguments(name: str, description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for checkpoints")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--layers", type=int, help="fewer, for a quick run")
    parser.add_argument("--cases", default="", help="a regular expression, such as 'experts|TP 2'")
    return parser.parse_args()


def checkpoint(kind: str, arguments: argparse.Namespace) -> Path:
    config, folder = CONFIGS[kind], arguments.folder.absolute() / kind
    if arguments.layers:
        config = config | {"num_hidden_layers": arguments.layers}
        folder = folder.with_name(f"{kind}-{arguments.layers}")
    return checkpoints.write_checkpoint(folder, config)


def files_in(folder: str) -> list[str]:
    return [str(path) for path in Path(folder).glob("*.safetensors")]


def run_cases(
    arguments: argparse.Namespace, measure: Callable[[Path, int, bool], list[Seconds]]
) -> None:
    """`measure(folder, ranks, warm)` gives what `take_turns` gives on each rank."""
    for kind, size, warm in CASES:
        case = f"{kind}, TP {size}, {'warm' if warm else 'cold'}"
        if not re.search(arguments.cases, case):
            continue
        ranks = measure(checkpoint(kind, arguments), size, warm)
        # A start waits for its slowest rank.
        medians = {
            name: statistics.median(map(max, zip(*(rank[name] for rank in ranks), strict=True)))
            for name in ranks[0]
        }
        print(case)
        for name, seconds in medians.items():
            print(f"  {name:22}{seconds:7.3f} s{medians[DEFAULT] / seconds:7.2f}x", flush=True)


def take_turns(
    load: Callable[[str], object],
    model: torch.nn.Module,
    folder: str,
    group: Any,
    warm: bool,
    repeats: int,
) -> Seconds:
    """One rank's seconds for each run of `load(contender)`. `group` is the engine's."""

    def timed(contender: str) -> float:
        torch.set_num_threads(max(1, machine.CORES // group.world_size))
        start = time.perf_counter()
        for param in model.parameters() if contender == TUNED else ():
            _engine.prefer_huge_pages(param.data_ptr(), param.nbytes)
        load(contender)
        return time.perf_counter() - start

    if warm and group.rank_in_group == 0:
        machine.fill_cache(files_in(folder))
    seconds: Seconds = {contender: [] for contender in LOAD_FORMATS}
    for _ in range(repeats):
        for contender in seconds:
            if not warm:
                machine.evict(files_in(folder))
            machine.touched_memory(sum(param.nbytes for param in model.parameters()))
            group.barrier()
            # Every run must find the parameters' memory untouched, as a starting server does.
            seconds[contender].append(Fork(timed, contender).result())
    return seconds
