"""Writing checkpoints: in bounded memory, and whole or not at all."""

from shardload.loader.writing.saving import save

__all__ = ["save"]
