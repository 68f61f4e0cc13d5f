"""A formula without products, as one Triton launch."""

from collections.abc import Sequence

import torch

from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Formula, Integers
from shardload.loader.core.values import LazyTensor
from shardload.loader.engine.table import BYTE, KINDS
from shardload.loader.transfer.cuda.launcher import DEQUANTIZE, DEQUANTIZED_TILE, Launcher
from shardload.loader.transfer.pieces import Piece


def has_kernel(formula: Formula) -> bool:
    return formula.grids is not None and not formula.products and formula.codes.element.size == 1


def dequantize(
    launcher: Launcher,
    formula: Formula,
    operands: Sequence[torch.Tensor | None],
    block: Piece[LazyTensor],
    magnitudes: torch.Tensor,
) -> None:
    """`operands` are the codes and the three grids. `magnitudes` are two float32 zeros."""
    assert formula.grids is not None
    (rows, columns), held = block.source.shape[-2:], element_of(block.tensor.dtype)
    launcher.launch(
        DEQUANTIZE,
        -(-rows * columns // DEQUANTIZED_TILE),
        *(0 if operand is None else operand.data_ptr() for operand in operands),
        block.tensor.data_ptr() + block.offset() * held.size,
        block.strides()[-2],
        magnitudes.data_ptr(),
        rows,
        columns,
        KINDS.get(formula.codes.element, BYTE),
        KINDS[held],
        *(formula.integers or Integers(8, 0, 0)),
        *formula.grids.rows,
        *formula.grids.columns,
    )
