"""Tensors in memory as a source: a mapping or an iterable of them becomes a checkpoint."""

from shardload.loader.received.memory import TensorMemory, Tensors, was_received
from shardload.loader.received.receiving import Sender, receive, sender_or_files

__all__ = ["Sender", "TensorMemory", "Tensors", "receive", "sender_or_files", "was_received"]
