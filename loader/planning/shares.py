"""How much of what a rank holds is its own share, and how much every rank holds."""

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.planning.plan import Plan


def bytes_by_split(plan: Plan, checkpoint: Checkpoint) -> dict[str, int]:
    """A layer has `gathers = True` if it is split, but gathers its output from all the ranks."""
    sizes = dict.fromkeys(("split", "gathered", "whole"), 0)
    for target in plan.targets:
        entry = target.entries[0]
        stored = sum(checkpoint[name].numel() for name in target.sources.values())
        if entry.tensor.numel() >= stored:
            kind = "whole"
        else:
            kind = "gathered" if getattr(type(entry.module), "gathers", False) else "split"
        sizes[kind] += entry.tensor.nbytes
    return sizes
