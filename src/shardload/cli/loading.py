"""Loading the model of a verb."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from shardload.cli import output
from shardload.cli.flags import Loading, Opening
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.host import local_rank, ranks_on_this_machine, world_size
from shardload.loader.core.interpreter import kept_for_good
from shardload.loader.formats.opening import open_checkpoint

if TYPE_CHECKING:
    from shardload.loader.adapters.prepare import Adapters
    from shardload.loader.adapters.source import OpenAdapter


def open_with_progress(source: str, **options: Any) -> Checkpoint:
    """That may be a download from the Hub, whose own bars show only on a terminal."""
    with output.progress_lines("Opening the checkpoint"):
        return open_checkpoint(source, **options)


def open_on_all_ranks(source: str, opening: Opening, loading: Loading) -> Checkpoint:
    """Open the source, and meet the other ranks. Call it before importing torch.

    The disk works during that import and the meeting, unless adapters may replace some tensors.
    """
    options = opening.options
    share = local_rank() or 0, ranks_on_this_machine()
    checkpoint, failure = None, None
    # A rank that dies in a download before it has met the others would pass for a late one.
    meets_first = share[1] < world_size() and not os.path.exists(source)
    with ExitStack() as stack:
        try:
            checkpoint = None if meets_first else open_with_progress(source, **options)
        except CheckpointError as error:
            failure = error  # The other ranks must hear of it.
        if not loading.adapter and checkpoint is not None and share == (0, world_size()):
            from shardload.loader.storage.prefetch import Prefetch

            stack.enter_context(Prefetch()).add_checkpoint(checkpoint)
        with kept_for_good():
            from shardload.loader.ranks.agreement import Agreement
            from shardload.parallel.group import ParallelGroup
        with output.progress_lines("Meeting the other ranks"):
            group = ParallelGroup.from_env(loading.device)
    with Agreement(group) as agreement, output.progress_lines("Opening the checkpoint"):
        if failure:
            raise failure
        if checkpoint is None:
            checkpoint = open_checkpoint(source, **options)
        if loading.verify:
            from shardload.loader.tools.verify import require_whole

            require_whole(checkpoint, agreement.poll, share)
        agreement.exchange()
    return checkpoint


def open_adapters_on_all_ranks(loading: Loading) -> list["OpenAdapter"]:
    """For a verb that needs an adapter's tokenizer before the load, which then takes these."""
    from shardload.loader.adapters.prepare import open_adapters
    from shardload.loader.ranks.agreement import Agreement
    from shardload.parallel.group import ParallelGroup

    if not loading.adapter:
        return []
    with Agreement(ParallelGroup.from_env(loading.device)) as agreement:
        adapters = open_adapters(loading.adapter)
        agreement.exchange()
    return adapters


def load_with_progress(checkpoint: Checkpoint, loading: Loading, adapters: "Adapters") -> Any:
    from shardload.parallel.pretrained import from_pretrained

    with output.progress_bar("Loading") as progress:
        return from_pretrained(
            checkpoint,
            device=loading.device,
            dtype=loading.dtype,
            adapters=adapters,
            expert_parallel=loading.expert_parallel,
            quantized=loading.quantized,
            allow_values=loading.allow_values or (),
            progress=progress,
        )
