"""Loading the model of a verb."""

from collections.abc import Sequence
from typing import Any

from shardload.cli import output
from shardload.loader.checkpoint import Checkpoint
from shardload.loader.formats import open_checkpoint


def open_on_all_ranks(source: str, device: str, verify: bool, **options: Any) -> Checkpoint:
    from shardload.loader.agreement import Agreement
    from shardload.parallel.group import ParallelGroup

    with Agreement(ParallelGroup.from_env(device)) as agreement:
        checkpoint = open_checkpoint(source, **options)
        if verify:
            from shardload.loader.verify import require_whole

            require_whole(checkpoint, agreement.poll)
        agreement.exchange()
    return checkpoint


def load_with_progress(
    checkpoint: Checkpoint,
    device: str,
    dtype: str,
    adapters: Sequence[str] | None,
    expert_parallel: bool,
) -> Any:
    from shardload.parallel.pretrained import from_pretrained

    with output.progress_bar("Loading") as progress:
        return from_pretrained(
            checkpoint,
            device=device,
            dtype=dtype,
            adapters=adapters or (),
            expert_parallel=expert_parallel,
            progress=progress,
        )
