"""What a load would do on each rank, from headers alone."""

from typing import Any

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.dtypes import element_of
from shardload.loader.packed import can_be_packed, packed_bytes
from shardload.loader.planning.entries import find_entries
from shardload.loader.planning.model import with_defaults
from shardload.loader.planning.plan import make_plan
from shardload.loader.planning.shares import bytes_by_split
from shardload.loader.system.collector import collector_paused
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models import BuildOptions, build_model, choose_dtype
from shardload.parallel.sizing import largest_size, smallest_fitting_size


@collector_paused()
def plan_every_rank(
    checkpoint: Checkpoint,
    size: int,
    only_rank: int | None,
    dtype: torch.dtype | str,
    expert_parallel: bool,
    budget: int | None,
) -> dict[str, Any]:
    """The content of `shardload plan --json`."""
    chosen = choose_dtype(checkpoint, dtype)
    ranks = []
    # Most findings are the same on every rank; a dict keeps each once, in order.
    found: dict[str, dict[Any, None]] = {
        kind: {} for kind in ("missing", "unexpected", "problems", "notes", "undecided")
    }
    for rank in range(size) if only_rank is None else [only_rank]:
        options = BuildOptions(ParallelGroup(rank, size), chosen, expert_parallel)
        model = build_model(checkpoint, options)
        adapted = with_defaults(model).adapt_checkpoint(checkpoint)
        plan = make_plan(model, find_entries(model), adapted)
        sizes = {"bytes_read": plan.bytes_read, "bytes_held": plan.bytes_held}
        if any(map(can_be_packed, plan.targets)):
            sizes["bytes_packed"] = packed_bytes(plan.targets)
        ranks.append({"rank": rank, **sizes, "bytes_by_split": bytes_by_split(plan, adapted)})
        for kind in ("missing", "unexpected", "problems", "notes"):
            found[kind] |= dict.fromkeys(getattr(plan, kind))
        for target in plan.targets:
            for copy in target.tied_copies:
                found["undecided"][f"whether {copy.name} equals its tied {target.name}"] = None
    if size > 1:
        found["undecided"]["whether all ranks see the same files"] = None
    fitting = None if budget is None else smallest_fitting_size(checkpoint, options, budget)
    return {
        "source": checkpoint.source,
        "dtype": element_of(chosen).name,
        "tp": size,
        "ranks": ranks,
        "tp_sizes": list(range(1, largest_size(checkpoint, options) + 1)),
        "smallest_fitting_tp": fitting,
        **{kind: list(items) for kind, items in found.items()},
        "notes": [note._asdict() for note in found["notes"]],
    }
