"""The CPU back end: the engine writes straight into the parameters."""

from collections.abc import Sequence

import torch

from shardload import _engine
from shardload.loader.dtypes import element_of
from shardload.loader.transfer.engine import CopyTable
from shardload.loader.transfer.pieces import Advance, Piece
from shardload.loader.values import Stored


class CpuTransfer:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.backends = {"transfer": "native engine"}

    def copy(self, pieces: Sequence[Piece[Stored]], advance: Advance) -> None:
        table = CopyTable()
        tensor = None
        for piece in pieces:
            if piece.tensor is not tensor:  # The pieces of a tensor follow each other.
                tensor = piece.tensor
                element, buffer = element_of(tensor.dtype), (tensor.data_ptr(), tensor.nbytes)
                _engine.prefer_huge_pages(*buffer)
            offset = piece.offset() * element.size
            table.add(piece.name, piece.source, buffer, offset, piece.strides(), element)
        table.run(advance)
