"""Adapters, as lazy transformations of a checkpoint.

A dialect turns an adapter's tensors into `Edit`s, which name tensors of the base. `apply` checks
them and builds the values, with the arithmetic in `recipes`. Importing this needs no torch.
"""

from shardload.loader.adapters.esft import mark_trainable
from shardload.loader.adapters.source import Adapter

__all__ = ["Adapter", "mark_trainable"]
