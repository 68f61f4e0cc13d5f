"""The checkpoints and contenders that several groups of cases share."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors import safe_open

import shardload
from benchmarks import checkpoints, machine
from benchmarks.case import OURS, Contender, Files, Host
from benchmarks.run import Run

Weights = list[torch.Tensor]
Tensors = Iterable[tuple[str, torch.Tensor]]

DENSE = Files("dense", checkpoints.DENSE, replaceable=True)
EXPERTS = Files("experts", checkpoints.EXPERTS)
SHORT = Files("dense", checkpoints.DENSE | {"num_hidden_layers": 8})
"""1.24 GB, for the cases that would be slow with more."""
LORA = Files("lora", SHORT.config, checkpoints.write_lora)

PLAIN = "plain loop"
# Apart, because every fork of a process that has imported its models is slower to prepare.
WITH_TRANSFORMERS = Host("transformers")


def timed(load: Callable[..., Any], **keywords: Any) -> Callable[[Run], Any]:
    """A contender's function that is timed from start to end."""

    def run_timed(run: Run) -> Any:
        with run.timed():
            return load(run, **keywords)

    return run_timed


def load_model(run: Run, source: Path | str | None = None, **options: Any) -> Any:
    """This rank's part of the model. The contender's other files are its adapters."""
    group = shardload.ParallelGroup(run.rank, run.size, dist.group.WORLD)
    options = {"device": run.options.device, "adapters": run.others} | options
    return shardload.from_pretrained(source or run.source, group=group, **options)


def load_weights(run: Run, **options: Any) -> Weights:
    return list(load_model(run, **options).parameters())


def ours(name: str = OURS, options: dict[str, Any] | None = None, **fields: Any) -> Contender:
    """`from_pretrained` with these options. The fields are those of `Contender`."""
    return Contender(name, timed(load_weights, **options or {}), **fields)


def copying(tensors: Callable[[Run], Tensors]) -> Callable[[Run], Weights]:
    """An engine's loop: it copies its slice of each whole tensor into fused parameters."""

    def load(run: Run) -> Weights:
        layout = run.layout  # An engine knows the shapes from its config.
        with run.timed():
            parameters, slices = layout.allocate(run.rank, run.size)
            for name, tensor in tensors(run):
                if place := slices.get(name):
                    place.destination.copy_(place.of(tensor))
        return parameters

    return load


def streamed_by_runai(files: list[str], **options: Any) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(files, **options)
        yield from streamer.get_tensors()


def mapped_tensors(run: Run) -> Tensors:
    for path in run.layout.files:
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def _memcpy(run: Run) -> None:
    """The time for the ranks' bytes, at the steady rate of all cores between touched pages."""
    size = (1 << (24 if run.options.small or run.is_warm_up else 30)) // machine.CORES
    pairs = [[machine.touched_memory(size) for _ in range(2)] for _ in range(machine.CORES)]
    for pair in pairs:
        np.copyto(*pair)
    _on_threads(run, lambda pair: [np.copyto(*pair) for _ in range(3)], pairs)
    rate = 3 * size * machine.CORES / (run.figures["end"] - run.figures["start"])
    loaded = run.file_bytes * run.case.ranks // run.size
    run.figures |= {"bytes": loaded, "seconds": loaded / rate}


def _direct_read(run: Run) -> None:
    """With eight requests of 4 MiB in flight, the data going nowhere."""
    descriptors = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in run.files]
    blocks = [
        (fd, at) for fd in descriptors for at in range(0, os.fstat(fd).st_size, machine.BLOCK)
    ]
    shares = [(machine.touched_memory(machine.BLOCK), blocks[thread::8]) for thread in range(8)]
    read = _on_threads(run, lambda s: sum(os.preadv(fd, [s[0]], at) for fd, at in s[1]), shares)
    run.figures["bytes"] = sum(read)


def _on_threads(run: Run, work: Callable[[Any], Any], shares: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(len(shares)) as pool, run.timed():
        return list(pool.map(work, shares))


_limit = functools.partial(Contender, checked=False, alone=True)
MEMCPY = _limit("memcpy", _memcpy)
DISK = _limit("direct read", _direct_read, optional=True)  # Some file systems refuse it.
