"""What a load would do on each rank, from headers alone."""

from typing import Any

import torch

from shardload.loader.core.dtypes import element_of
from shardload.loader.core.interpreter import gc_paused
from shardload.loader.pipeline import LoadPipeline, LoadRequest
from shardload.loader.transfer.packed import packed_bytes
from shardload.parallel.group import ParallelGroup
from shardload.parallel.pretrained import ModelBuilder
from shardload.parallel.sizing import largest_size, smallest_fitting_size


@gc_paused()
def plan_every_rank(
    request: LoadRequest,
    size: int,
    only_rank: int | None,
    dtype: torch.dtype | str,
    expert_parallel: bool,
    budget: int | None,
) -> dict[str, Any]:
    """The content of `shardload plan --json`, but with each note as a `Note`."""
    ranks: list[dict[str, Any]] = []
    found: dict[str, list[Any]] = {k: [] for k in ("missing", "unexpected", "problems", "notes")}
    undecided: dict[str, None] = {}
    with LoadPipeline(request) as pipeline:
        for rank in range(size) if only_rank is None else [only_rank]:
            builder = ModelBuilder(ParallelGroup(rank, size), dtype, expert_parallel, {})
            (pipeline.build if ranks else pipeline.open)(builder)
            plan = pipeline.plan()
            sizes = {"bytes_read": plan.bytes_read, "bytes_held": plan.bytes_held}
            if any(target.can_be_packed for target in plan.targets):
                sizes["bytes_packed"] = packed_bytes(plan.targets)
            ranks.append({"rank": rank, **sizes, "bytes_by_split": plan.bytes_by_split()})
            for kind, known in found.items():
                new = list(getattr(plan, kind))  # Most findings are the same on every rank.
                found[kind] = [*dict.fromkeys(known + new)] if known and known != new else new
            for target in plan.targets:
                for other in target.tied:
                    undecided[f"whether {other.name} equals its tied {target.name}"] = None
    checkpoint = pipeline.state.prepared
    options = builder.options(checkpoint)
    if size > 1:
        undecided["whether all ranks see the same files"] = None
    fitting = None if budget is None else smallest_fitting_size(checkpoint, options, budget)
    return {
        "source": checkpoint.source,
        "dtype": element_of(options.dtype).name,
        "tp": size,
        "ranks": ranks,
        "tp_sizes": list(range(1, largest_size(checkpoint, options, pipeline.model) + 1)),
        "smallest_fitting_tp": fitting,
        **found,
        "undecided": list(undecided),
    }
