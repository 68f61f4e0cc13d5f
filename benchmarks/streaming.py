"""The host's side of a load: filling the ring, the value checks, dequantizing and merging."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch

import shardload
from benchmarks import checkpoints, machine
from benchmarks.loading.slices import Layout
from shardload.loader.core.copies import Copy
from shardload.loader.engine.reading import Reading
from shardload.loader.planning.entries import find_entries
from shardload.loader.planning.plan import make_plan
from shardload.loader.system.collector import collector_paused
from shardload.loader.system.devices import ring_bytes
from shardload.loader.transfer import move
from shardload.loader.transfer.cuda.launcher import Kernel, Launcher
from shardload.loader.transfer.cuda.ring import Ring
from shardload.loader.transfer.memory import allocate_like
from shardload.parallel.models import BuildOptions, build_model

META = torch.device("meta")


class Discarding(Launcher):
    """A device that drops all work at once: a runtime, its streams and events, and a launcher."""

    device, link = META, None

    def is_ready(self, kernel: Kernel) -> bool:
        return True

    def near_cpus(self, threads: int) -> set[int]:
        return set()

    @contextlib.contextmanager
    def pinned(self, memory: torch.Tensor) -> Iterator[bool]:
        yield True

    def _nothing(self, *_: object, **__: object) -> "Discarding":
        return self

    new_stream = current_stream = adopt_thread = move_thread_near = _nothing
    submit = record = wait = synchronize = _nothing


def planned_pieces(folder: Path, size: int, device: torch.device) -> list[Copy[Any]]:
    checkpoint = shardload.open_checkpoint(folder)
    model = build_model(checkpoint, BuildOptions(shardload.ParallelGroup(0, size), torch.bfloat16))
    targets = make_plan(model, find_entries(model), checkpoint).targets
    tensors = allocate_like([target.entries[0].tensor for target in targets], device)
    return [
        Copy(name, source, tensor, start)
        for target, tensor in zip(targets, tensors, strict=True)
        for name, source, start in target.steps
    ]


@collector_paused()  # As it is in a load.
def timed_move(folder: Path, size: int, device: torch.device, checked: bool = True) -> float:
    """Bytes per second, to the ring if the device is META."""
    pieces, discarding = planned_pieces(folder, size, device), Discarding(META)
    reading = Reading(alone=size == 1, check=(lambda _: None) if checked else None)
    with Ring(cast(Any, discarding), discarding, ring_bytes()) as ring:
        ring.slots()
        if device != META:
            machine.touched_memory(sum(piece.source.nbytes for piece in pieces))
        start = time.perf_counter()
        move(pieces, reading=reading, ring=ring)
        return reading.bytes_by_path.total() / (time.perf_counter() - start)


def in_turns(runs: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    rounds = [{name: run() for name, run in runs.items()} for _ in range(repeats)]
    return {name: statistics.median(results[name] for results in rounds) for name in runs}


def measure_ring(dense: Path, experts: Path, repeats: int) -> dict[str, Any]:
    files = Layout(dense).files

    def cold() -> float:
        machine.evict(files)
        return timed_move(dense, 1, META)

    rates = in_turns(
        {"disk": lambda: machine.direct_read_rate(files, 1) or 0, "cold": cold}, repeats
    )
    machine.fill_cache([*files, *Layout(experts).files])
    warm = {
        "memcpy": lambda: machine.memcpy_rate(3),
        "dense, TP 1": lambda: timed_move(dense, 1, META),
        "dense, one rank of TP 8": lambda: timed_move(dense, 8, META),
        "experts": lambda: timed_move(experts, 1, META),
    }
    rates |= in_turns(warm, repeats)
    print("\nfilling the ring, for a device that discards it")
    targets = {"dense, TP 1": 0.85, "dense, one rank of TP 8": 0.6, "experts": 0.6, "cold": 0.85}
    for name, target in targets.items():
        limit = "disk" if name == "cold" else "memcpy"
        share = f"{rates[name] / rates[limit]:.0%}" if rates[limit] else "no share"
        print(f"  {name:24}{rates[name] / 1e9:5.1f} GB/s, {share} of {limit} (target {target:.0%})")
    return rates


def measure_checks(dense: Path, repeats: int) -> dict[str, float]:
    """The time that a warm move takes with them, as a multiple of that without."""
    machine.fill_cache(Layout(dense).files)
    costs = {}
    for name, device in (("to the CPU", torch.device("cpu")), ("to the ring", META)):
        pairs = (
            [timed_move(dense, 1, device, c) for c in (False, True)] for _ in range(3 * repeats)
        )
        costs[name] = statistics.median(unchecked / checked for unchecked, checked in pairs)
        print(f"\nthe value checks, {name}: {costs[name] - 1:+.1%} (target at most 5%)")
    return costs


def measure_arithmetic(root: Path, repeats: int) -> dict[str, float]:
    config = checkpoints.DENSE
    dense = checkpoints.write_checkpoint(root / "dense", config)
    fp8 = checkpoints.write_checkpoint(root / "fp8", config | checkpoints.FP8)
    lora = checkpoints.write_lora(root / "lora", config)
    machine.fill_cache([*Layout(dense).files, *Layout(fp8).files])

    def load(folder: Path, *adapters: Path) -> float:
        machine.touched_memory(3 << 30)
        start = time.perf_counter()
        _model = shardload.from_pretrained(folder, device="cpu", adapters=adapters)
        return time.perf_counter() - start

    loads = {"plain": lambda: load(dense), "FP8": lambda: load(fp8)}
    seconds = in_turns(loads | {"LoRA": lambda: load(dense, lora)}, repeats)
    for name, target in (("FP8", 2), ("LoRA", 3)):
        print(
            f"\n{name}: {seconds[name]:.3f} s, {seconds[name] / seconds['plain']:.2f}x "
            f"a plain load of {seconds['plain']:.3f} s (target at most {target}x)"
        )
    return seconds
