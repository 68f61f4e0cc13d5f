"""Which numbers of ranks a model can be split over, and what each costs."""

import bisect
import dataclasses

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import MAX_RANKS
from shardload.loader.plan.entries import find_entries
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models import BuildOptions, build_model
from shardload.parallel.splits import TooManyRanks


def largest_size(checkpoint: Checkpoint, options: BuildOptions, built: object = None) -> int:
    """Every number of ranks up to this one works. A model that is `built` already may say so."""
    if getattr(built, "splits_over_any_ranks", False):
        return MAX_RANKS
    size = MAX_RANKS
    while True:
        try:
            build_model(checkpoint, dataclasses.replace(options, group=ParallelGroup(0, size)))
        except TooManyRanks as error:
            size = error.limit
        else:
            return size


def smallest_fitting_size(checkpoint: Checkpoint, options: BuildOptions, budget: int) -> int | None:
    """The fewest ranks such that the weights of each take at most `budget` bytes."""

    def held(rank: int, size: int) -> int:
        group = ParallelGroup(rank, size)
        model = build_model(checkpoint, dataclasses.replace(options, group=group))
        return sum(tied[0].tensor.nbytes for tied in find_entries(model).ties())

    sizes = range(1, largest_size(checkpoint, options) + 1)
    # Rank 0 rules most sizes out, but where heads split unevenly another rank may hold more.
    first = bisect.bisect_left(sizes, True, key=lambda size: held(0, size) <= budget)
    fitting = (size for size in sizes[first:] if all(held(r, size) <= budget for r in range(size)))
    return next(fitting, None)
