"""Quantized weights that stay at their stored width, and are expanded only as they are used."""

from shardload.loader.packed.weight import is_packed

__all__ = ["is_packed"]
