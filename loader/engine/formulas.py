"""Formulas as the engine takes them, and running one on tensors that are in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardload import _engine
from shardload.loader.core.codings import Coding
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Decoding
from shardload.loader.core.values import Shape
from shardload.loader.engine.job import Buffer
from shardload.loader.engine.table import KINDS, kind_and_run

if TYPE_CHECKING:
    import torch


def native_formula(
    decoding: Decoding, shape: Shape, grids: Sequence[torch.Tensor | None]
) -> _engine.Formula:
    """For a result of this shape. `grids` are those of a `Formula`, as contiguous float32."""
    native = _engine.Formula(*(shape[:-3:-1] if decoding.transposed else shape[-2:]))
    if decoding.coding:
        native.set_coding(_native_coding(decoding.coding), decoding.skipped)
    if grids[0] is not None:
        scale, zero, bias, order = map(memory_of, grids)
        native.set_grids(decoding.rows, decoding.columns, scale, zero, bias, order, decoding.times)
    return native


def run_now(
    native: _engine.Formula,
    decoding: Decoding,
    codes: torch.Tensor,
    target: torch.Tensor,
    threads: int,
) -> tuple[float, float]:
    """Both matrices have contiguous rows. Returns what `Magnitudes.add` takes."""
    kind, run = kind_and_run(element_of(codes.dtype), codes.shape[-1], decoding.coding is not None)
    held = KINDS[element_of(target.dtype)]
    largest, has_nan, has_infinity = native.run(
        *_rows(codes), run, kind, *_rows(target), held, decoding.transposed, threads
    )
    return math.nan if has_nan else math.inf if has_infinity else largest, largest


def expand(
    decoding: Decoding, operands: Sequence[torch.Tensor | None], target: torch.Tensor
) -> bool:
    """`operands` are the codes and the grids."""
    import torch

    codes, *grids = operands
    assert codes is not None
    native = native_formula(decoding, target.shape, grids)
    run_now(native, decoding, codes, target, torch.get_num_threads())
    return True


def memory_of(tensor: torch.Tensor | None) -> Buffer:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)


def _rows(matrix: torch.Tensor) -> tuple[Buffer, int]:
    """The memory that it spans, and its stride in bytes."""
    (rows, columns), size = matrix.shape[-2:], matrix.element_size()
    stride = matrix.stride(-2) * size
    return (matrix.data_ptr(), (rows - 1) * stride + columns * size), stride


@functools.lru_cache(maxsize=256)
def _native_coding(coding: Coding) -> _engine.Coding:
    return _engine.Coding(coding.nbytes, coding.fields, *coding.flip_and_offset, coding.table or ())
