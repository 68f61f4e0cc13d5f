"""Weight-loading time inside vLLM, on the CPU: its default loader beside ours.

Run it with vLLM's environment, which `make test-vllm` makes:
.venv-vllm/bin/python -m benchmarks.vllm_load
"""

import copy
import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
sys.path.append(str(Path(__file__).parent.parent / "tests/integration/vllm"))

import vllm_on_cpu

# isort: split
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import get_model_loader

from benchmarks import inside_engines, machine
from benchmarks.forks import Fork
from benchmarks.inside_engines import DEFAULT, LOAD_FORMATS, OURS, Seconds

ALONE = "shardload, 4 machines"
COLD_SHARE = "dense, one rank of TP 4, cold"


def loaders_for(config: Any) -> dict[str, Any]:
    loaders = {}
    for contender, load_format in LOAD_FORMATS.items():
        load_config = copy.copy(config.load_config)
        load_config.load_format = load_format
        loaders[contender] = get_model_loader(load_config)
    return loaders


def cold_shares(config: Any) -> dict[str, float]:
    """How much of the files the second rank brings from the disk, while the others do nothing."""
    files, loaders = inside_engines.files_in(config.model_config.model), loaders_for(config)
    model = loaders[DEFAULT].create_model(config, config.model_config)
    disk_bytes = functools.partial(machine.process_counter, "io", "read_bytes")

    def load(contender: str) -> float:
        if contender == ALONE:
            os.environ["LOCAL_WORLD_SIZE"] = "1"  # As torchrun would say on such a machine.
        machine.evict(files)
        before = disk_bytes()
        loaders.get(contender, loaders[OURS]).load_weights(model, config.model_config)
        return (disk_bytes() - before) / sum(map(os.path.getsize, files))

    contenders = (DEFAULT, OURS, ALONE) if get_tp_group().rank_in_group == 1 else ()
    shares = {contender: Fork(load, contender).result() for contender in contenders}
    get_tp_group().barrier()
    return shares


def measure(config: Any, warm: bool, repeats: int) -> Seconds:
    loaders = loaders_for(config)
    model = loaders[DEFAULT].create_model(config, config.model_config)

    def load(contender: str) -> None:
        loaders[contender].load_weights(model, config.model_config)

    folder = config.model_config.model
    return inside_engines.take_turns(load, model, folder, get_tp_group(), warm, repeats)


def on_ranks(function: Callable[..., Any], folder: Path, size: int, *rest: object) -> list[Any]:
    settings = {"dtype": "bfloat16", "tensor_parallel_size": size, "use_tqdm_on_load": False}
    return vllm_on_cpu.on_ranks(function, folder, *rest, **settings)


def main() -> None:
    arguments = inside_engines.parse_arguments("vllm_load", __doc__)
    vllm_on_cpu.import_models()
    inside_engines.run_cases(arguments, lambda *case: on_ranks(measure, *case, arguments.repeats))
    if re.search(arguments.cases, COLD_SHARE):
        print(COLD_SHARE)
        folder = inside_engines.checkpoint("dense", arguments)
        for name, share in on_ranks(cold_shares, folder, 4)[1].items():
            print(f"  {name:22}{share:7.3f} of the files")


if __name__ == "__main__":
    main()
