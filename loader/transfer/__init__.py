"""Moving lazy tensors into real ones, on any device."""

from shardload.loader.transfer.moving import move, open_transfer, prepare_ring, read_tensor
from shardload.loader.transfer.pieces import Piece

__all__ = ["Piece", "move", "open_transfer", "prepare_ring", "read_tensor"]
