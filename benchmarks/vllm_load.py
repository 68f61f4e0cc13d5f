"""Weight-loading time inside vLLM, on the CPU: its default loader beside ours.

Run it with vLLM's environment, which `make test-vllm` makes:
.venv-vllm/bin/python -m benchmarks.vllm_load
"""

import argparse
import copy
import functools
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
sys.path.append(str(Path(__file__).parent.parent / "tests/serving/vllm"))

import vllm_on_cpu

# isort: split
import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import get_model_loader

from benchmarks import checkpoints, machine
from shardload import _engine

CONFIGS = {"dense": checkpoints.DENSE, "experts": checkpoints.EXPERTS}
DEFAULT, TUNED, OURS = "default", "default, huge pages", "shardload"
ALONE = "shardload, 4 machines"
CASES = [("dense", 1, True), ("dense", 2, True), ("dense", 1, False), ("experts", 1, True)]
COLD_SHARE = "dense, one rank of TP 4, cold"


def files_of(config: Any) -> list[str]:
    return [str(path) for path in Path(config.model_config.model).glob("*.safetensors")]


def loaders_for(config: Any) -> dict[str, Any]:
    loaders = {}
    for contender in (DEFAULT, TUNED, OURS):
        load_config = copy.copy(config.load_config)
        load_config.load_format = "shardload" if contender == OURS else "auto"
        loaders[contender] = get_model_loader(load_config)
    return loaders


def cold_shares(config: Any) -> dict[str, float]:
    """How much of the files the second rank brings from the disk, while the others do nothing."""
    files, loaders = files_of(config), loaders_for(config)
    model = loaders[DEFAULT].create_model(config, config.model_config)
    disk_bytes = functools.partial(machine.process_counter, "io", "read_bytes")

    def load(contender: str) -> float:
        if contender == ALONE:
            config.parallel_config.nnodes = get_tp_group().world_size
        machine.evict(files)
        before = disk_bytes()
        loaders.get(contender, loaders[OURS]).load_weights(model, config.model_config)
        return (disk_bytes() - before) / sum(map(os.path.getsize, files))

    contenders = (DEFAULT, OURS, ALONE) if get_tp_group().rank_in_group == 1 else ()
    shares = {contender: in_fork(load, contender) for contender in contenders}
    get_tp_group().barrier()
    return shares


def measure(config: Any, warm: bool, repeats: int) -> dict[str, list[float]]:
    """One rank's seconds for each run of each contender."""
    files, loaders = files_of(config), loaders_for(config)
    model = loaders[DEFAULT].create_model(config, config.model_config)
    group = get_tp_group()

    def load(contender: str) -> float:
        torch.set_num_threads(max(1, machine.CORES // group.world_size))
        start = time.perf_counter()
        for param in model.parameters() if contender == TUNED else ():
            _engine.prefer_huge_pages(param.data_ptr(), param.nbytes)
        loaders[contender].load_weights(model, config.model_config)
        return time.perf_counter() - start

    if warm and group.rank_in_group == 0:
        machine.fill_cache(files)
    seconds: dict[str, list[float]] = {contender: [] for contender in loaders}
    for _ in range(repeats):
        for contender in loaders:
            if not warm:
                machine.evict(files)
            machine.touched_memory(sum(param.nbytes for param in model.parameters()))
            group.barrier()
            seconds[contender].append(in_fork(load, contender))
    return seconds


def in_fork(load: Callable[[str], float], contender: str) -> float:
    """Every run must find the parameters' memory untouched, as a starting server does."""
    context = multiprocessing.get_context("fork")
    seconds = context.Value("d")

    def run() -> None:
        seconds.value = load(contender)

    child = context.Process(target=run)
    child.start()
    child.join()
    if child.exitcode:
        raise RuntimeError(f"{contender} failed")
    return seconds.value


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_load", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="for checkpoints")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--layers", type=int, help="fewer, for a quick run")
    parser.add_argument("--cases", default="", help="a regular expression, such as 'experts|TP 4'")
    arguments = parser.parse_args()
    vllm_on_cpu.import_models()

    def on_ranks(function: Callable[..., Any], kind: str, size: int, *rest: object) -> list[Any]:
        config, folder = CONFIGS[kind], arguments.folder.absolute() / kind
        if arguments.layers:
            config = config | {"num_hidden_layers": arguments.layers}
            folder = folder.with_name(f"{kind}-{arguments.layers}")
        checkpoints.write_checkpoint(folder, config)
        settings = {"dtype": "bfloat16", "tensor_parallel_size": size, "use_tqdm_on_load": False}
        return vllm_on_cpu.on_ranks(function, folder, *rest, **settings)

    for kind, size, warm in CASES:
        case = f"{kind}, TP {size}, {'warm' if warm else 'cold'}"
        if not re.search(arguments.cases, case):
            continue
        ranks = on_ranks(measure, kind, size, warm, arguments.repeats)
        # A start waits for its slowest rank.
        medians = {
            name: statistics.median(map(max, zip(*(rank[name] for rank in ranks), strict=True)))
            for name in ranks[0]
        }
        print(case)
        for name, seconds in medians.items():
            print(f"  {name:22}{seconds:7.3f} s{medians[DEFAULT] / seconds:7.2f}x", flush=True)
    if re.search(arguments.cases, COLD_SHARE):
        print(COLD_SHARE)
        for name, share in on_ranks(cold_shares, "dense", 4)[1].items():
            print(f"  {name:22}{share:7.3f} of the files")


if __name__ == "__main__":
    main()
