"""Tensors in memory as a source: a mapping or an iterable of them becomes a checkpoint."""

from shardload.loader.received.receiving import Sender

__all__ = ["Sender"]
