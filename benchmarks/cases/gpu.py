"""First loads to one GPU, in forks in which CUDA and Triton have not started.

A time runs from before CUDA starts until all weights are on the device. A rate is that of the
move: our phase of that name, or a peer's time without the start of CUDA.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

import shardload
from benchmarks import checkpoints
from benchmarks.case import OURS, Case, Contender, Files, Target
from benchmarks.cases import common, quantized
from benchmarks.cases.common import DISK, PLAIN, Tensors, Weights, load_model, mapped_tensors
from benchmarks.run import Run
from benchmarks.slices import digest


def write_quickly(folder: Path, config: checkpoints.Config) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    checkpoints.write_checkpoint(folder, config, device=device)


_KEPT: list[object] = []
_LARGE = checkpoints.LARGE_DENSE
DENSE = Files("large", _LARGE, write_quickly, replaceable=True)
SHORT = Files("large", _LARGE | {"num_hidden_layers": 4}, write_quickly, replaceable=True)
EXPERTS = Files("large-experts", checkpoints.LARGE_EXPERTS, write_quickly)
FP8 = Files("large-fp8", _LARGE | checkpoints.FP8, write_quickly)
LORA = Files("large-lora", _LARGE, checkpoints.write_lora)
LORA_64 = Files("large-lora-64", _LARGE, partial(checkpoints.write_lora, rank=64))
DORA = Files("large-dora", _LARGE, partial(checkpoints.write_lora, dora=True))


def synchronize(run: Run) -> torch.device:
    """The first call starts CUDA."""
    if (device := torch.device(run.options.device)).type == "cpu":
        return device
    torch.cuda.synchronize(device)
    return torch.device("cuda", device.index or 0)


def pinned_copy(run: Run) -> None:
    """From memory that is already pinned and filled."""
    device, blocks = synchronize(run), 2 if run.options.small else 64
    host = torch.ones(64 << 20, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = host.to(device, copy=True)
    synchronize(run)
    with run.timed():
        for _ in range(blocks):
            target.copy_(host, non_blocking=True)
        synchronize(run)
    run.figures["bytes"] = blocks * host.nbytes


def first_load(
    run: Run, again: bool = False, read_path: str = "auto", cache: bool = True
) -> Weights:
    """With `again`, one more load follows when Triton is ready."""
    os.environ["SHARDLOAD_READ_PATH"] = read_path
    if not cache:
        os.environ["TRITON_CACHE_DIR"] = str(run.scratch)
    with run.timed():
        model = load_model(run)
        device = synchronize(run)
    report = model.load_report
    run.figures |= {"bytes": report.bytes_read, "move_seconds": report.seconds["move"]}
    run.figures |= {"phases": report.seconds, "backends": report.backends}
    if again:
        checksum = digest(list(model.parameters()))
        del model
        if device.type == "cuda":
            from benchmarks import internals

            internals.wait_for_triton(device)
        start = time.perf_counter()
        model = load_model(run)
        synchronize(run)
        run.figures["later_seconds"] = time.perf_counter() - start
        run.figures["later_move_seconds"] = model.load_report.seconds["move"]
        if digest(list(model.parameters())) != checksum:
            raise AssertionError("the first load and a later one gave different values")
    return list(model.parameters())


def keep_slices(run: Run, tensors: Callable[[Run, torch.device], Tensors]) -> Weights:
    """A peer keeps each slice as it is: unlike ours, its time has no model and no fusing."""
    if run.case.state == "warm":  # By default these two read past the page cache.
        os.environ |= {
            "FASTSAFETENSORS_ODIRECT": "0",
            "RUNAI_STREAMER_FS_STRATEGY": "sync_buffered",
        }
    cuts = {name: run.layout.cut(name, 0, run.size) for name in run.layout.tensors}
    with run.timed():
        device, started, kept = synchronize(run), time.perf_counter(), []
        for name, tensor in tensors(run, device):
            if name in cuts:
                dim, part = cuts[name]
                copy = run.size > 1 or tensor.is_cpu
                kept.append(tensor.narrow(dim, part.start, len(part)).to(device, copy=copy))
        synchronize(run)
        run.figures["move_seconds"] = time.perf_counter() - started
    run.figures["bytes"] = sum(tensor.nbytes for tensor in kept)
    return kept


def load_file(run: Run, device: torch.device) -> Tensors:
    for path in run.layout.files:
        yield from safetensors.torch.load_file(path, str(device)).items()


def fastsafetensors(run: Run, device: torch.device) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, str(device), nogds=True)
    loader.add_filenames({0: run.layout.files})
    buffers = loader.copy_files_to_device()
    _KEPT.append((loader, buffers))  # Its tensors are views of these, which spares it a copy.
    yield from ((name, buffers.get_tensor(name)) for name in loader.get_keys())


def runai(run: Run, device: torch.device) -> Tensors:
    return common.streamed_by_runai(run.layout.files, device=str(device))


def instanttensor(run: Run, device: torch.device) -> Tensors:
    """Warm files take its two ways through the page cache, of which the quicker counts."""
    from instanttensor import Backend, BackendPolicy, safe_open

    backend = None if run.setting is None else (BackendPolicy.BUFFERED, Backend.MMAP)[run.setting]
    options = {"framework": "pt", "device": device, "copy": True, "backend": backend}
    with safe_open(run.layout.files, **options) as opened:
        yield from opened.tensors()


def fill_an_engine(run: Run, is_ours: bool) -> Weights:
    """Each tensor has a parameter whose loader narrows and copies. Building it is not timed."""
    model, device = nn.Module(), synchronize(run)
    for name, (shape, dtype) in run.layout.tensors.items():
        *path, attribute = name.split(".")
        layer = model
        for part in path:
            if not hasattr(layer, part):
                layer.add_module(part, nn.Module())
            layer = getattr(layer, part)
        dim, share = run.layout.cut(name, 0, run.size)
        own = (*shape[:dim], len(share), *shape[dim + 1 :])
        param = nn.Parameter(torch.empty(own, dtype=dtype, device=device), requires_grad=False)
        param.weight_loader = _weight_loader(dim, share)
        layer.register_parameter(attribute, param)
    params, load = dict(model.named_parameters()), shardload.load_model
    synchronize(run)
    with run.timed():
        if is_ours:
            run.figures["backends"] = load(model, run.source).backends
        for name, tensor in () if is_ours else mapped_tensors(run):
            if name in params:
                params[name].weight_loader(params[name], tensor)
        synchronize(run)
    run.figures["bytes"] = sum(param.nbytes for param in params.values())
    return list(params.values())


def _weight_loader(dim: int, share: range) -> Callable[[nn.Parameter, torch.Tensor], object]:
    return lambda param, weight: param.data.copy_(weight.narrow(dim, share.start, len(share)))


def ours(name: str = OURS, how: dict[str, Any] | None = None, **fields: Any) -> Contender:
    needs = ["shardload.parallel.pretrained", "shardload.parallel.models.decoder"]
    return Contender(name, partial(first_load, **how or {}), needs=needs, **fields)


def peers(warm: bool = True) -> list[Contender]:
    def other(name: str, tensors: Callable[..., Tensors], module: str, **fields: Any) -> Contender:
        return Contender(name, partial(keep_slices, tensors=tensors), needs=[module], **fields)

    backends = (0, 1) if warm else (None,)
    return [
        other(PLAIN, lambda run, _: mapped_tensors(run), "safetensors"),
        other("InstantTensor", instanttensor, "instanttensor", peer=True, settings=backends),
        other("fastsafetensors", fastsafetensors, "fastsafetensors", peer=True),
        other("Run:ai", runai, "runai_model_streamer", peer=True),
        other("load_file", load_file, "safetensors.torch", peer=True),
    ]


PINNED = Contender("pinned copy", pinned_copy, checked=False)
TWICE = ours(how={"again": True})
BY_READS = ours("by reads, not the map", {"again": True, "read_path": "read"})
FEATURES = [
    ours("plain", checked=False),
    ours("block FP8", {"again": True}, source=FP8, checked=False),
    ours("LoRA", {"again": True}, others=[LORA], checked=False),
]
ADAPTERS = [
    ours("plain", checked=False),
    ours("a LoRA of rank 64", others=[LORA_64], checked=False),
    ours("a DoRA of rank 16", others=[DORA], checked=False),
]
EIGHT_LAYERS = Files("large", _LARGE | {"num_hidden_layers": 8, "vocab_size": 32000}, write_quickly)
DEQUANTIZED = [
    ours(name, {"again": True}, source=quantized.files_of(name, EIGHT_LAYERS.config), checked=False)
    for name in quantized.MAIN
]
IN_ENGINE = [
    Contender(OURS, partial(fill_an_engine, is_ours=True)),
    PINNED,
    Contender(PLAIN, partial(fill_an_engine, is_ours=False)),
]


def case(
    name: str, source: Files, contenders: Sequence[Contender], *targets: Target, **fields: Any
) -> Case:
    fields |= {"spare": None, "warm_up": False, "timeout": 60}
    return Case(f"gpu, {name}", source, contenders, targets, **fields)


def of_the_link(share: float) -> Target:
    return Target(PINNED.name, at_least=share, figure="rate")


# The most telling come first, since `--seconds` may cut the list short.
CASES = [
    case(
        "dense",
        DENSE,
        [TWICE, PINNED, *peers()],
        of_the_link(0.9),
        Target(PLAIN, at_most=1 / 3),
        *(Target(name, at_most=1) for name in ("InstantTensor", "fastsafetensors", "Run:ai")),
    ),
    case("dense, one rank of TP 8", DENSE, [TWICE, PINNED, *peers()], of_the_link(0.7), size=8),
    case("experts", EXPERTS, [TWICE, PINNED, *peers()], of_the_link(0.7)),
    case(
        "FP8 and LoRA",
        DENSE,
        FEATURES,
        *(Target("plain", 1.5, contender=c.name) for c in FEATURES[1:]),
    ),
    case(
        "adapters", DENSE, ADAPTERS, *(Target("plain", 4, contender=c.name) for c in ADAPTERS[1:])
    ),
    case(
        "quantized",
        EIGHT_LAYERS,
        [ours("plain", {"again": True}, checked=False), *DEQUANTIZED],
        *(Target("plain", 1.5, contender=c.name, figure="later_seconds") for c in DEQUANTIZED),
    ),
    case(
        "packed",
        EIGHT_LAYERS,
        quantized.packed_contenders(quantized.MAIN, EIGHT_LAYERS.config),
        *quantized.packed_targets(quantized.MAIN),
    ),
    case(
        "dense, other ways",
        DENSE,
        [ours(), ours("Triton's cache empty", {"cache": False}), BY_READS],
    ),
    case("an engine's own loaders, dense, TP 8", DENSE, IN_ENGINE, size=8),
    case("an engine's own loaders, experts, TP 2", EXPERTS, IN_ENGINE, size=2),
    case("dense, cold", SHORT, [ours(), DISK, *peers(warm=False)], state="cold"),
]
