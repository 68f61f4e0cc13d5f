"""All that the cases take from inside `shardload.loader`. Only those cases import this."""

import contextlib
from collections.abc import Iterator

import torch

import shardload
from benchmarks.run import Run
from shardload.loader.core.copies import Copy
from shardload.loader.core.devices import ring_bytes
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.plan.entries import find_entries
from shardload.loader.plan.planner import make_plan
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.cuda.launcher import Kernel, Launcher, launcher_for
from shardload.loader.transfer.cuda.ring import Ring
from shardload.loader.transfer.destinations import allocate_like
from shardload.loader.transfer.moving import move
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


@gc_paused()  # As it is in a load.
def time_the_move(run: Run, to_ring: bool, checks: bool) -> list[torch.Tensor]:
    """The first rank's move alone: the plan is made before the clock starts."""
    checkpoint, group = shardload.open_checkpoint(run.source), shardload.ParallelGroup(0, run.size)
    model = build_model(checkpoint, BuildOptions(group, torch.bfloat16))
    targets = make_plan(model, find_entries(model), checkpoint).targets
    device = META if to_ring else torch.device("cpu")
    tensors = allocate_like([target.entries[0].tensor for target in targets], device)
    copies = [
        Copy(copy.name, copy.source, tensor, copy.start)
        for target, tensor in zip(targets, tensors, strict=True)
        for copy in target.copies
    ]
    reading = ReadContext(alone=run.size == 1, check=(lambda _: None) if checks else None)
    discarding = Discarding(META)
    with Ring(discarding, discarding, ring_bytes()) as ring:
        ring.slots()
        with run.timed():
            move(copies, reading=reading, ring=ring)
    run.figures["bytes"] = reading.bytes_by_path.total()
    return tensors


def wait_for_triton(device: torch.device) -> None:
    launcher_for(device).compile_now()
