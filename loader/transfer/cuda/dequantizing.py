"""A formula without products, as one Triton launch."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch

from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Coding, Decoding, Formula, meanings, stream
from shardload.loader.storage.job import KINDS
from shardload.loader.transfer.cuda.launcher import (
    DEQUANTIZE,
    DEQUANTIZED_TILE,
    Launcher,
    launcher_for,
)


def has_kernel(formula: Formula) -> bool:
    has_codes = _reads(formula.decoding, formula.codes.dtype)
    # Writing a transpose would scatter. Such a block goes through `expand`, and torch turns it.
    return has_codes and formula.is_scaled and not (formula.products or formula.decoding.transposed)


def expand(
    decoding: Decoding, operands: Sequence[torch.Tensor | None], target: torch.Tensor
) -> bool:
    """On the current stream of the target's device. False while Triton starts, or if it cannot."""
    launcher, codes = launcher_for(target.device), operands[0]
    assert codes is not None
    if not _reads(decoding, codes.dtype):
        return False
    launcher.start(DEQUANTIZE)
    if not launcher.is_ready(DEQUANTIZE):
        return False
    with torch.cuda.device(target.get_device()):
        launch_of(launcher, decoding, operands, target)()
    return True


def launch_of(
    launcher: Launcher,
    decoding: Decoding,
    operands: Sequence[torch.Tensor | None],
    target: torch.Tensor,
    magnitudes: torch.Tensor | None = None,
) -> Callable[[], None]:
    """`operands` are the codes and the grids. `magnitudes` are two float32 zeros."""
    codes, scale = operands[:2]
    assert codes is not None
    coding, (rows, columns) = decoding.coding or _as_table(codes.dtype), target.shape[-2:]
    tables = _places(coding, target.device), meanings(coding, target.device)
    grid_height = (rows - 1 + decoding.rows[1]) // decoding.rows[0] + 1
    numbers = (
        codes.stride(-2) * codes.element_size(),
        target.stride(-2),
        KINDS[element_of(target.dtype)],
        rows,
        columns,
        len(coding.fields),
        coding.count,
        coding.nbytes,
        decoding.skipped,
        *decoding.rows,
        *decoding.columns,
        0 if scale is None else scale.numel() // grid_height,
        *struct.unpack("i", struct.pack("f", decoding.times)),
    )
    tensors = (*operands, *tables, target, magnitudes)
    return lambda: launcher.launch(
        DEQUANTIZE,
        -(-rows * columns // DEQUANTIZED_TILE),
        *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
        *numbers,
    )


def _reads(decoding: Decoding, stored: torch.dtype) -> bool:
    return decoding.coding is not None or stored.itemsize == 1


@functools.cache
def _as_table(fp8: torch.dtype) -> Coding:
    """Triton's own type for E4M3 needs a newer GPU than an A100."""
    codes = torch.arange(256, dtype=torch.uint8, device="cpu")
    return stream(8, 8, table=tuple(codes.view(fp8).float().tolist()))


@functools.lru_cache(maxsize=256)
def _places(coding: Coding, device: torch.device) -> torch.Tensor:
    rows = [(field.width, *field.positions) for field in coding.fields]
    return torch.tensor(rows, dtype=torch.int32, device=device)
