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
        buffers = set()
        for piece in pieces:
            element = element_of(piece.tensor.dtype)
            buffer = (piece.tensor.data_ptr(), piece.tensor.nbytes)
            buffers.add(buffer)
            offset = piece.offset() * element.size
            table.add(piece.name, piece.source, buffer, offset, piece.strides(), element)
        for buffer in buffers:
            _engine.prefer_huge_pages(*buffer)
        table.run(advance)
