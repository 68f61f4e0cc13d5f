"""Tensors in memory as a source: a mapping or an iterable of them becomes a checkpoint."""

from shardload.loader.received.memory import TensorMemory, Tensors, was_received
from shardload.loader.received.receiving import is_in_memory, receive

__all__ = ["TensorMemory", "Tensors", "is_in_memory", "receive", "was_received"]
