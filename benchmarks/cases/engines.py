"""`load_weights` inside vLLM and SGLang on the CPU: their default loader beside our plugin."""

import copy
import ctypes
import mmap
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import checkpoints
from benchmarks.case import OURS, ROOT, Case, Contender, Files, Host, Target
from benchmarks.cases.common import DENSE, EXPERTS
from benchmarks.run import Run

DEFAULT, HUGE_PAGES = "default", "default, with huge pages"
_VLLM_FIRST = """import os, sys
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
sys.path.append("tests/integration/vllm")
import vllm_on_cpu, vllm_loading
vllm_on_cpu.import_models()"""
_SGLANG_FIRST = """import sys
sys.path.append("tests/integration/sglang")
import sglang_on_cpu
sglang_on_cpu.import_models("llama", "qwen3_moe")"""
VLLM = Host("vllm", str(ROOT / ".venv-vllm/bin/python"), _VLLM_FIRST)
SGLANG = Host("sglang", first=_SGLANG_FIRST)
_INSTALLED = {
    VLLM: {".venv-vllm/bin/vllm": "make test-vllm"},
    SGLANG: {"build/sglang/.installed": "make test-sglang"},
}


def fill(
    run: Run,
    model: torch.nn.Module,
    load: Callable[[], object],
    huge_pages: bool = False,
    only_rank: int | None = None,
) -> list[torch.Tensor] | None:
    """The parameters' memory is untouched, as in a server that starts."""
    with run.timed():
        for param in model.parameters() if huge_pages else ():
            skipped = -param.data_ptr() % mmap.PAGESIZE
            span = map(
                ctypes.c_size_t, (param.data_ptr() + skipped, max(0, param.nbytes - skipped))
            )
            ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
        if only_rank in (None, run.rank):
            load()
    return list(model.parameters()) if only_rank in (None, run.rank) else None


def in_vllm(run: Run, load_format: str, by_expert: bool = False, **how: Any) -> Any:
    import vllm_on_cpu
    from vllm.model_executor.model_loader import get_model_loader

    def on_rank(config: Any) -> Any:
        model = get_model_loader(config.load_config).create_model(config, config.model_config)
        load_config = copy.copy(config.load_config)
        load_config.load_format = load_format
        loader = get_model_loader(load_config)
        return fill(run, model, lambda: loader.load_weights(model, config.model_config), **how)

    settings = {"dtype": "bfloat16", "tensor_parallel_size": run.size, "use_tqdm_on_load": False}
    settings["enable_expert_parallel"] = by_expert
    shared = run.size, on_rank, (), run.source, settings, _rendezvous(run)
    return vllm_on_cpu._as_rank(run.rank, *shared)


def in_sglang(run: Run, load_format: str, by_expert: bool = False, **how: Any) -> Any:
    import sglang_on_cpu
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader import get_model_loader
    from sglang.srt.model_loader.loader import DefaultModelLoader

    # As in vLLM, the time is that of filling the parameters, without repacking them.
    DefaultModelLoader.postprocess_weights = staticmethod(lambda *_: None)

    def on_rank(config: Any) -> Any:
        arguments = {"model_config": config, "device_config": sglang_on_cpu.CPU}
        loader = get_model_loader(LoadConfig(load_format), config)
        with sglang_on_cpu.building(config, LoadConfig()):
            model = get_model_loader(LoadConfig(), config).construct_model(**arguments)
            return fill(run, model, lambda: loader.load_weights(model=model, **arguments), **how)

    flags = ["--model-path", str(run.source), "--tp-size", str(run.size), "--device", "cpu"]
    flags += ["--host", "127.0.0.1", "--skip-tokenizer-init", "--log-level", "error"]
    flags += ["--ep-size", str(run.size if by_expert else 1)]
    return sglang_on_cpu._as_rank(run.rank, on_rank, (), flags, _rendezvous(run))


def _rendezvous(run: Run) -> str:
    return f"file://{run.scratch}/rendezvous"


def loader(host: Host, name: str, load_format: str, **how: Any) -> Contender:
    inside = in_vllm if host is VLLM else in_sglang
    return Contender(name, partial(inside, load_format=load_format, **how), host=host)


def inside(host: Host, source: Files, size: int, state: str) -> Case:
    """Two ranks split an expert model by its experts."""
    by_expert = source is not DENSE and size > 1
    contenders = [
        loader(host, OURS, "shardload", by_expert=by_expert),
        loader(host, DEFAULT, "auto", by_expert=by_expert),
    ]
    targets = [Target(DEFAULT, at_most=0.4 if source is DENSE else 1 / 3)] * (state == "warm")
    if source is DENSE and state == "warm":
        contenders.append(loader(host, HUGE_PAGES, "auto", huge_pages=True))
        targets.append(Target(HUGE_PAGES, at_most=1))
    name = f"{host.name}, {source.name}, {'EP' if by_expert else 'TP'} {size}, {state}"
    fields = {"state": state, "size": size, "ranks": size, "installed": _INSTALLED[host]}
    return Case(name, source, contenders, targets, warm_up=False, **fields)


_ROUTERS = [f"model.layers.{n}.mlp.gate" for n in range(EXPERTS.config["num_hidden_layers"])]
_BLOCKS = checkpoints.FP8["quantization_config"] | {"modules_to_not_convert": _ROUTERS}
_BLOCKS["activation_scheme"] = "dynamic"
FP8_EXPERTS = Files(
    "experts in FP8",
    EXPERTS.config | {"moe_intermediate_size": 256, "quantization_config": _BLOCKS},
)
_TIMED = [(DENSE, 1, "warm"), (DENSE, 2, "warm"), (DENSE, 1, "cold")]
_TIMED += [(source, size, "warm") for source in (EXPERTS, FP8_EXPERTS) for size in (1, 2)]
CASES = [
    *(inside(VLLM, *each) for each in _TIMED),
    # What the second rank brings from the disk, while the others do nothing.
    Case(
        "vllm, what one rank of TP 4 reads, cold",
        DENSE,
        [
            loader(VLLM, OURS, "shardload", only_rank=1),
            loader(VLLM, DEFAULT, "auto", only_rank=1),
        ],
        state="cold",
        size=4,
        ranks=4,
        spare=None,
        warm_up=False,
        rounds=lambda _: 1,
        installed=_INSTALLED[VLLM],
    ),
    *(inside(SGLANG, *each) for each in _TIMED),
]
