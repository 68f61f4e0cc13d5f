"""Moving lazy tensors into real ones, on any device."""

from shardload.loader.transfer.moving import move, open_transfer, prepare_ring, read_tensor

__all__ = ["move", "open_transfer", "prepare_ring", "read_tensor"]
