"""What lasts as long as one load: the ranks' agreement, the report, and the GPU's ring."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardload.loader.context.provenance import Provenance
from shardload.loader.context.sameness import OWN_ARGUMENTS, terms_of
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.report import LoadReport, Note, warn_of
from shardload.loader.damage import ValueCheck
from shardload.loader.engine.reading import Reading, reader_threads
from shardload.loader.engine.remote.fetcher import is_remote
from shardload.loader.planning.dtensors import mesh_ranks
from shardload.loader.ranks.agreement import Agreement, Ranks, SharedFailure, refuse_differences
from shardload.loader.ranks.fingerprint import fingerprint
from shardload.loader.ranks.terms import differences, plain, versions
from shardload.loader.system.launch import ranks_on_this_machine, unjoined_slurm_tasks
from shardload.loader.transfer import prepare_ring

if TYPE_CHECKING:
    from shardload.loader.transfer.cuda.ring import Ring


Progress = Callable[[int, int], None]
"""Gets the bytes read so far, and the bytes to read in all."""


def ranks_of(model: nn.Module) -> Ranks | None:
    """The group of the model's sharded layers, or else the ranks that share its DTensors."""
    groups = (vars(module).get("parallel_group") for module in model.modules())
    return max(filter(None, groups), key=lambda group: group.size, default=None) or mesh_ranks(
        model
    )


@contextmanager
def start_load(ranks: Ranks | None, progress: Progress | None = None) -> Iterator["Load"]:
    """Whatever fails inside this block, on any rank, fails on every rank."""
    with Agreement(ranks) as agreement:
        load = Load(agreement, LoadReport(rank=agreement.rank, ranks=agreement.size), progress)
        with load.resources:
            yield load
            load.release()
    load.report.notes += dict.fromkeys(load.doubts)
    warn_of(load.report.notes)


@dataclass
class Load:
    agreement: Agreement
    report: LoadReport
    progress: Progress | None
    ring: "Ring | None" = None
    resources: ExitStack = field(default_factory=ExitStack)
    neighbours: int | None = None
    """How many of the ranks are on this machine, once they have said where they are."""
    fetches_together: bool = False
    """Whether there are several ranks, and any of them has a remote file."""
    doubts: list[Note] = field(default_factory=list)
    """Warnings about the job rather than the checkpoint."""

    def doubt_lone_slurm_task(self) -> None:
        """For a load that was to find its ranks by itself."""
        if self.agreement.size == 1 and (tasks := unjoined_slurm_tasks()):
            reason = (
                f"each of its {tasks} tasks loads a whole model; to split one, have srun start "
                "torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT; "
                "if this is meant, set WORLD_SIZE=1"
            )
            self.doubts.append(Note("warning", "srun", reason))

    def prepare(self, device: torch.device, origin: Provenance) -> None:
        """Have a GPU made ready while the model is built and the plan is made."""
        if device.type == "cuda":
            stored = sum(file.size for file in origin.prepared.files) // self.agreement.size
            self.ring = self.resources.enter_context(prepare_ring(device, stored))

    def release(self) -> None:
        if self.ring:
            with self.report.timing("allocate"):
                self.resources.close()

    def require_same_arguments(self, arguments: Mapping[str, object]) -> None:
        self.agreement.require_same({k: v for k, v in arguments.items() if k not in OWN_ARGUMENTS})

    def require_same_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self.agreement.connected:
            return
        host = socket.gethostname()
        seen, hosts = zip(*self.agreement.exchange([fingerprint(checkpoint), host]), strict=True)
        self.neighbours = hosts.count(host)
        if others := [rank for rank, digest in enumerate(seen) if digest != seen[0]]:
            raise SharedFailure(
                f"ranks {others} see a different checkpoint at {checkpoint.source} than rank 0; "
                "give every rank the same files, adapters and scales, and in a store the same ETags"
            )

    def require_same_model(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        """All but the tensors. Other versions of the libraries are only doubtful."""
        if not self.agreement.connected:
            return
        ours, libraries = versions()
        terms = plain({"shardload": ours, **terms_of(model, checkpoint)})
        answers = self.agreement.exchange([terms, libraries, any(map(is_remote, checkpoint.files))])
        by_rank, installed, remote = zip(*answers, strict=True)
        self.fetches_together = any(remote)
        refuse_differences(by_rank)
        shared = [
            {k: v for k, v in found.items() if all(k in f for f in installed)}
            for found in installed
        ]
        self.doubts += [
            Note("warning", "ranks", f"{line}, and versions may differ in what they compute")
            for line in differences(shared)
        ]

    def reading(self, check: ValueCheck) -> Reading:
        ranks = self.neighbours or (self.agreement.size if self.agreement.connected else 1)
        alone = ranks_on_this_machine(ranks) == 1
        return Reading(reader_threads(ranks), alone, check, neighbours=ranks)

    def agree(self, check: ValueCheck) -> None:
        """Wait until all ranks have their weights. Each gets the warnings of all slices."""
        with self.report.timing("agree"):
            by_rank = self.agreement.exchange(check.warnings)
        merged = {name: reason for found in by_rank[::-1] for name, reason in found.items()}
        self.report.notes += [Note("warning", *warning) for warning in sorted(merged.items())]
