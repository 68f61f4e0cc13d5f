"""Quantized checkpoints."""

from shardload.loader.checkpoint import Checkpoint


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint
