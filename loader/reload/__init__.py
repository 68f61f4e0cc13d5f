"""Other weights for a live model: staged in host memory, agreed on by all ranks, then committed."""

from shardload.loader.reload.staging import StagedReload, reload, stage_reload

__all__ = ["StagedReload", "reload", "stage_reload"]
