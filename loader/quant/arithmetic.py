"""Running a decoder on tensors. Torch's arithmetic here defines what the kernels must give."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from shardload.loader.core.dtypes import BY_CODE, element_of
from shardload.loader.core.formulas import FORMULA_TARGETS, Encoded
from shardload.loader.core.interpreter import deferred
from shardload.loader.core.values import Shape
from shardload.loader.quant.decoder import Decoder, Held


class Kernels(Protocol):
    """A device's kernels for one block, whose tensors they keep."""

    def expand(self, target: torch.Tensor) -> bool:
        """False if it cannot, or not yet. The rows of `target` are contiguous."""

    def multiply(self, inputs: torch.Tensor, outputs: torch.Tensor, turned: bool) -> bool:
        """`outputs += inputs @ block.T`, or with `turned` `inputs @ block`, for float32 outputs.

        False as for `expand`, or if there are so many inputs that expanding is faster.
        """


_KERNELS: dict[str, Callable[[Encoded, Sequence[torch.Tensor | None]], Kernels]] = {
    "cpu": deferred("shardload.loader.transfer.cpu:NativeKernels"),
    "cuda": deferred("shardload.loader.transfer.cuda.dequantizing:TritonKernels"),
}


class Scales(NamedTuple):
    """The float32 grids of a block of codes, with one value for each group that it touches."""

    block: Shape
    skipped: Shape
    """How much of the first group lies before the codes."""
    scale: torch.Tensor | None
    zero: torch.Tensor | None
    bias: torch.Tensor | None


def decode(
    decoder: Decoder, start: Shape, shape: Shape, held: Held, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """It leaves `held` as it is."""
    stored = held[decoder.source]
    needs_kernel = (decoder.coding or any(decoder.grids)) and element_of(dtype) in FORMULA_TARGETS
    if needs_kernel and (kernels := kernels_for(decoder, start, shape, held)):
        values = torch.empty(shape, dtype=dtype, device=stored.device)
        if kernels.expand(values):
            return values
    start, shape = decoder.turned(start), decoder.turned(shape)
    values = _by_torch(decoder, start, shape, held, scales_of(decoder, start, shape, held))
    return (values.mT if decoder.transposed else values).to(dtype)


def kernels_for(decoder: Decoder, start: Shape, shape: Shape, held: Held) -> Kernels | None:
    codes, numbers = held[decoder.source], range(max(held) + 1)
    elements = tuple(element_of(held[n].dtype) if n in held else BY_CODE["U8"] for n in numbers)
    make = _KERNELS.get(codes.device.type)
    if not make or not (encoded := decoder.encoded(elements, codes.stride(), start, shape)):
        return None
    decoding = encoded.decoding
    sources: list[torch.Tensor | None] = [None] * len(numbers)
    for number, reader in decoding.readers.items():
        tensor = held[number]
        tensor = (
            tensor.reshape(reader.padded(tensor.shape)) if reader.dims > tensor.dim() else tensor
        )
        sources[number] = _with_whole_rows(tensor.mT if reader.turned else tensor)
    if decoding.order:
        sources[decoding.order.source] = held[decoding.order.source]
    return make(encoded, sources)


def scales_of(decoder: Decoder, start: Shape, shape: Shape, held: Held) -> Scales:
    if not any(decoder.grids):
        return Scales((), (), None, None, None)
    first, counts = decoder.touched(start, shape)
    grids = [decode(grid, first, counts, held) if grid else None for grid in decoder.grids]
    block = decoder.block_of(len(shape))
    if width := decoder.flat_width:
        # Narrower groups, which never cross the end of a row, make an ordinary grid.
        size, device = block[-1], held[decoder.source].device
        block = (1, step := math.gcd(width, size))
        rows = torch.arange(start[0], start[0] + shape[0], device=device)
        columns = torch.arange(start[1] // step * step, start[1] + shape[1], step, device=device)
        places = (rows[:, None] * width + columns) // size - first[0]
        grids = [None if grid is None else grid[places] for grid in grids]
    return Scales(block, tuple(map(int.__mod__, start, block)), *grids)


def bound(decoder: Decoder, start: Shape, shape: Shape, held: Held) -> float:
    """No magnitude is larger. It reads only the scales, and is NaN if one of those is."""
    coding, stored = decoder.coding, held[decoder.source]
    if not any(decoder.grids) and not (coding and coding.is_integer):
        return float(decode(decoder, start, shape, held).abs().amax())
    if coding:
        largest = coding.largest
    else:
        largest = torch.finfo(stored.dtype).max if stored.is_floating_point() else 256
    touched = decoder.touched(decoder.turned(start), decoder.turned(shape))
    scale, zero, bias = (bound(grid, *touched, held) if grid else None for grid in decoder.grids)
    if decoder.scale and decoder.divides:
        scale = float(decode(decoder.scale, *touched, held).abs().amin().reciprocal())
    factor = abs(decoder.times) * (1 if scale is None else scale)
    return (largest + (zero or 0)) * factor + (bias or 0) + abs(decoder.plus)


def _with_whole_rows(stored: torch.Tensor) -> torch.Tensor:
    if stored.stride(-1) == 1:
        return stored
    # Flattening gives even a dimension of size 1 the unit stride that a view as bytes needs.
    return stored.clone(memory_format=torch.contiguous_format).view(-1).view(stored.shape)


def whole_periods(stored: torch.Tensor, nbytes: int) -> torch.Tensor:
    """As bytes. A row's last word may end before its period does."""
    rows = _with_whole_rows(stored).view(torch.uint8)
    padding = -rows.shape[-1] % nbytes
    return torch.nn.functional.pad(rows, (0, padding)) if padding else rows


def _by_torch(
    decoder: Decoder, start: Shape, shape: Shape, held: Held, scales: Scales
) -> torch.Tensor:
    stored, groups = held[decoder.source], held[decoder.groups.source] if decoder.groups else None
    if coding := decoder.coding:
        values = coding.values(whole_periods(stored, coding.nbytes))
        values = values.narrow(-1, start[-1] % coding.count, shape[-1])
    else:
        changes = any(decoder.grids) or decoder.times != 1 or decoder.plus != 0
        values = stored.to(torch.float32, copy=changes).reshape(shape)
    scale, zero, bias = (
        None if grid is None else _spread(grid, scales, shape, groups) for grid in scales[2:]
    )
    if zero is not None:
        values -= zero
    if scale is not None:
        values = values.div_(scale) if decoder.divides else values.mul_(scale)
    if decoder.times != 1:
        values *= decoder.times
    if bias is not None:
        values += bias
    if decoder.plus:
        values += decoder.plus
    return values


def _spread(
    grid: torch.Tensor, scales: Scales, shape: Sequence[int], groups: torch.Tensor | None
) -> torch.Tensor:
    """So that it broadcasts to the codes."""
    last = len(shape) - 1
    for dim in range(last, -1, -1):
        step, skipped = scales.block[dim], scales.skipped[dim]
        if dim == last and groups is not None:
            grid = grid.index_select(dim, groups)
        elif step == 1 or grid.shape[dim] == 1:
            continue
        elif dim == last and step <= shape[dim]:
            # Filling runs is several times faster than gathering single elements.
            runs = grid.unsqueeze(-1).expand(*grid.shape, step)
            grid = runs.flatten(-2).narrow(dim, skipped, shape[dim])
        else:
            positions = torch.arange(skipped, skipped + shape[dim], device=grid.device)
            grid = grid.index_select(dim, positions // step)
    return grid
