"""One run of one contender, in fresh forks: what its function is given, and what is measured."""

import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import checkpoints, machine
from benchmarks.case import Case, Contender, Options
from benchmarks.slices import Layout, digest

Figures = dict[str, Any]

IDLE_SECONDS = 8  # Long enough for a virtual machine to hand the last run's pages to its host.
_SUMMED = ("bytes", "disk_bytes", "cpu_seconds")  # Of any other figure, the largest rank's counts.
_FORK = multiprocessing.get_context("fork")


class RunFailed(Exception):
    pass


@dataclass
class Run:
    """One rank's view of a run."""

    case: Case
    contender: Contender
    options: Options
    setting: int | None
    service: Any
    scratch: Path
    """An empty folder that the ranks share."""
    barrier: Callable[[], object]
    rank: int = 0
    is_warm_up: bool = False
    figures: Figures = field(default_factory=dict)
    """A contender may add its own. `bytes` gives it a rate."""

    def __post_init__(self) -> None:
        self.size, self.ranks = self.case.size, 1 if self.contender.alone else self.case.ranks
        self._source, *others = self.case.files_of(self.contender)
        self.folder = self.options.path(self._source, self.is_warm_up)
        self.source = self.folder / self._source.file
        self.others = [self.options.path(files, self.is_warm_up) for files in others]

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.source)

    @property
    def files(self) -> list[Path]:
        return machine.files_in(self.folder, *self.others)

    @property
    def file_bytes(self) -> int:
        return sum(map(os.path.getsize, machine.files_in(self.folder)))

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Bring the machine to the case's state, and measure the block on all ranks at once."""
        if not self.is_warm_up:
            self._prepare()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        resident = machine.process_counter("status", "VmRSS")
        read = machine.process_counter("io", "read_bytes")
        imported = list(sys.modules)
        self.barrier()
        start, cpu = time.perf_counter(), time.process_time()
        yield
        self.figures |= {
            "start": start,
            "end": time.perf_counter(),
            "cpu_seconds": time.process_time() - cpu,
            "disk_bytes": machine.process_counter("io", "read_bytes") - read,
            "extra_bytes": (machine.process_counter("status", "VmHWM") - resident) * 1024,
            "imported": imported,
        }
        self.barrier()

    def _prepare(self) -> None:
        state, spare = self.case.state, self.case.spare
        gc.collect()  # Also copies the heap that the fork shares, which no real process pays for.
        self.barrier()
        if state == "cold" and self.rank == 0:
            machine.evict(self.files)
        if state == "idle":
            time.sleep(0 if self.options.small else IDLE_SECONDS)
        elif spare is not None:
            model = self.file_bytes
            if self.folder != self.options.checkpoint:  # Quantized files are smaller than it.
                model = checkpoints.model_bytes(self._source.sized(self.options.small))
            share = 1 / self.size + (spare + (state == "cold")) / self.ranks
            _held_until_all_have_theirs = machine.touched_memory(int(model * share))
            self.barrier()


def measure(
    case: Case,
    contender: Contender,
    options: Options,
    setting: int | None,
    wants_checksum: bool,
    service: Any = None,
) -> Figures:
    ranks = 1 if contender.alone else case.ranks
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        barrier = _FORK.Barrier(ranks).wait
        run = Run(case, contender, options, setting, service, Path(scratch), barrier)
        jobs = [functools.partial(_be_rank, run, rank, wants_checksum) for rank in range(ranks)]
        results = in_forks(jobs, case.timeout)

    figures = results[0] | {"checksum": [result["checksum"] for result in results]}
    for key, value in results[0].items():
        if isinstance(value, int | float) and key != "checksum":
            combine = sum if key in _SUMMED else min if key == "start" else max
            figures[key] = combine(result[key] for result in results)
    figures.setdefault("seconds", figures.pop("end") - figures.pop("start"))
    figures["disk_share"] = figures["disk_bytes"] / run.file_bytes
    figures["cpu_seconds_per_gb"] = figures.pop("cpu_seconds") / run.file_bytes * 1e9
    if "bytes" in figures:
        figures["rate"] = figures["bytes"] / figures.get("move_seconds", figures["seconds"])

    # Later forks are spared what this one imported before its clock started. But an import that
    # started CUDA here would leave them without it.
    imported = figures.pop("imported")
    for module in () if case.on_gpu else imported:
        if module not in sys.modules:
            with contextlib.suppress(Exception):  # Some modules exist only once others made them.
                importlib.import_module(module)
    return figures


def _be_rank(run: Run, rank: int, wants_checksum: bool) -> Figures:
    torch.set_num_threads(max(1, machine.CORES // run.ranks))
    for module in run.contender.needs:
        importlib.import_module(module)
    if run.ranks > 1:
        join_group(run.scratch / "store", rank, run.ranks)
    case, small = run.case, {}
    small_too = case.small_too or (case.warm_up and case.state == "warm" and not run.contender.peer)
    for stage in ["warm-up"] * case.warm_up + ["small"] * small_too + ["timed"]:
        (scratch := run.scratch / stage).mkdir(exist_ok=True)
        own = replace(run, rank=rank, is_warm_up=stage != "timed", scratch=scratch, figures={})
        weights = None  # The earlier ones are freed first.
        weights = run.contender.run(own)
        if stage == "small" and "seconds" not in own.figures:
            small["small_seconds"] = own.figures["end"] - own.figures["start"]
    own.figures |= small
    if "extra_bytes" in own.figures:
        held = sum(weight.nbytes for weight in weights or () if weight.is_cpu)
        own.figures["extra_bytes"] -= own.figures.get("weight_bytes", held)
    return own.figures | {"checksum": digest(weights) if weights and wants_checksum else None}


def join_group(store: Path, rank: int, size: int) -> None:
    os.environ["LOCAL_WORLD_SIZE"] = str(size)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


def in_forks(jobs: Sequence[Callable[[], Any]], timeout: float = 600) -> list[Any]:
    """Their results. The first failure ends them all."""
    forks, results, deadline = {}, {}, time.monotonic() + timeout
    try:
        for job in jobs:
            answers, sender = _FORK.Pipe(duplex=False)
            (process := _FORK.Process(target=_answer, args=(sender, job))).start()
            forks[answers] = process
            sender.close()
        while waiting := [answers for answers in forks if answers not in results]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                raise RunFailed(f"no answer within {timeout:.0f} s")
            failure, results[ready[0]] = ready[0].recv()
            if failure:
                raise RunFailed(failure)
    except EOFError:
        raise RunFailed("its process died") from None
    finally:
        for process in forks.values():
            process.kill()
        for process in forks.values():
            process.join()
    return [results[answers] for answers in forks]


def _answer(sender: Connection, job: Callable[[], Any]) -> None:
    os.dup2(2, 1)  # Whatever a contender prints is no result.
    try:
        sender.send((None, job()))
    except Exception as error:
        traceback.print_exc()
        sender.send((f"{type(error).__name__}: {error}", None))
    os._exit(0)
