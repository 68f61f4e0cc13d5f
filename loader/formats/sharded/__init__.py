"""Checkpoints that trainers save in pieces, one or more for each rank."""

from shardload.loader.formats.sharded.finding import open_sharded

__all__ = ["open_sharded"]
