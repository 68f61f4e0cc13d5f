"""Checkpoint formats, their transformations, the plan, and its transfer to a device."""

if __name__ != "shardload.loader":  # In a clone, that would make a second copy of every class.
    raise ImportError("import shardload.loader, not loader")
