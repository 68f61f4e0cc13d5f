"""A quantized block on a GPU: expanding it, or multiplying it, is one Triton launch."""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardload.loader.core.dtypes import element_of
from shardload.loader.core.formulas import Decoding, Encoded, Formula, byte_coding
from shardload.loader.storage.job import BYTE, KINDS
from shardload.loader.transfer.cuda.launcher import Kernel, Launcher, launcher_for

SOURCES = 6  # That a kernel takes.
TILE_ROWS, TILE_COLUMNS = 32, 64  # What one program expands.
FUSED_TOKENS = 16  # The rows of one product of the tensor cores.
OUTPUTS = 32  # What one program of a product computes for each token.
_CONSTANT_BLOCKS = 256

Sources = Sequence[torch.Tensor | None]


class Node(NamedTuple):
    """What a kernel is compiled for, of one `Decoding`. All weights of a scheme have the same.

    kernels.py reads it by position.
    """

    source: int
    kind: int
    """Of its floats, or BYTE."""
    period_values: int
    period_bytes: int
    widths: tuple[int, ...]
    """Of the fields."""
    straddles: bool
    """Whether a field can run on into the next byte, or the next word."""
    downwards: bool
    has_table: bool
    flip: int
    offset: int
    """What is taken off a code, or the byte of a float."""
    block_rows: int
    block_columns: int
    """Each is 0 if it is not a small power of two, as a whole row is."""
    grids: tuple[int, ...]
    """The number of each one's node, or 0."""
    has_terms: bool
    """Whether it has `times` or `plus`."""
    divides: bool
    is_flat: bool
    order: int
    """Its source, or -1."""
    order_of_rows: bool
    numbers: int
    """Where these begin in the table: times, plus, the block, the flat width and the groups of the
    order; then each field's positions, and the codes' meanings."""
    books: tuple[tuple[int, tuple[int, ...], int], ...]
    """Of each codebook: its length, the widths of its fields, and where its numbers begin after
    the node's first six. They are each field's positions, the firsts, and the entries."""


@dataclass(frozen=True)
class Constants:
    """A tuple that a kernel can index while it compiles. Triton 3.6 cannot nest real ones."""

    items: tuple[object, ...]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> object:
        item = self.items[index]
        return Constants(item) if isinstance(item, tuple) else item


@functools.lru_cache(maxsize=1024)
def _described(decoding: Decoding) -> tuple[Constants, bytes]:
    """The nodes, and their table of 32-bit numbers."""
    nodes: list[tuple[object, ...]] = []
    table = bytearray()

    def add(own: Decoding) -> int:
        number, begin, order = len(nodes), len(table) // 4, own.order
        nodes.append(())
        # Triton's own type for E4M3 needs a newer GPU than an A100.
        coding = own.coding or (byte_coding(own.element) if own.element.size == 1 else None)
        sizes = *own.block, own.flat_width, order.groups if order else 0
        table.extend(struct.pack("2f4i", own.times, own.plus, *sizes))
        books, origin = [], len(table)
        for book in coding.books if coding else ():
            widths = tuple(field.width for field in book.fields)
            books.append((book.length, widths, (len(table) - origin) // 4))
            numbers = [at for field in book.fields for at in field.positions]
            numbers += book.firsts or [0] * len(book.fields[0].positions)
            table.extend(struct.pack(f"{len(numbers)}i", *numbers) + book.entries)
        if coding and not coding.floats:
            places = [(at, field.width) for field in coding.fields for at in field.positions]
            table.extend(struct.pack(f"{len(places)}i", *(at for at, _ in places)))
            table.extend(struct.pack(f"{len(coding.table or ())}f", *coding.table or ()))
            unit = 32 if own.downwards else 8
            codes = (
                *(BYTE, coding.count, coding.nbytes, tuple(f.width for f in coding.fields)),
                any(at % unit + width > unit for at, width in places),
                *(own.downwards, bool(coding.table), *coding.flip_and_offset),
            )
        else:
            element = coding.floats if coding and coding.floats else own.element
            step = coding.nbytes if coding else element.size
            byte = coding.fields[0].positions[0] // 8 if coding else 0
            codes = KINDS[element], 1, step, (), False, False, False, 0, byte
        block = [n if n <= _CONSTANT_BLOCKS and n.bit_count() == 1 else 0 for n in own.block]
        nodes[number] = tuple(
            Node(
                own.source,
                *codes,
                block_rows=block[0],
                block_columns=block[1],
                grids=tuple(add(grid) if grid else 0 for grid in own.grids),
                has_terms=own.times != 1 or own.plus != 0,
                divides=own.divides,
                is_flat=own.flat_width > 0,
                order=order.source if order else -1,
                order_of_rows=bool(order and order.of_rows),
                numbers=begin,
                books=tuple(books),
            )
        )
        return number

    add(decoding)
    return Constants(tuple(nodes)), bytes(table)


@functools.lru_cache(maxsize=1024)
def _on_device(table: bytes, device: torch.device) -> torch.Tensor:
    return torch.frombuffer(bytearray(table), dtype=torch.int32).to(device)


def expanding_kernel(encoded: Encoded) -> Kernel:
    tile = ("ROWS", TILE_ROWS), ("COLUMNS", TILE_COLUMNS)
    nodes = _described(encoded.decoding)[0]
    return Kernel("dequantize", (("NODES", nodes), ("TRANSPOSED", encoded.transposed), *tile))


def multiplying_kernel(encoded: Encoded, dtype: torch.dtype, turned: bool) -> Kernel:
    constants = {
        "NODES": _described(encoded.decoding)[0],
        "ALONG_ROWS": turned == encoded.transposed,
        "KIND": KINDS[element_of(dtype)],
        "TOKENS": FUSED_TOKENS,
        "OUTPUTS": OUTPUTS,
        "STEP": 64,
    }
    return Kernel("multiply", tuple(constants.items()))


def has_kernel(formula: Formula) -> bool:
    return formula.is_scaled and not formula.products and len(formula.sources) <= SOURCES


class TritonKernels:
    """See `Kernels` in quant/arithmetic.py. They run on the current stream of their device."""

    def __init__(self, encoded: Encoded, sources: Sources) -> None:
        decoding, tensors = encoded.decoding, list(sources)
        if decoding.order and (order := tensors[decoding.order.source]) is not None:
            tensors[decoding.order.source] = order.int().contiguous()
        self._device = next(each.device for each in tensors if each is not None)
        table = _on_device(_described(decoding)[1], self._device)
        self._encoded, self._kept = encoded, (*tensors, table)
        self._fits = len(tensors) <= SOURCES
        self._products: dict[tuple[torch.dtype, bool], Kernel] = {}
        tensors += [None] * (SOURCES - len(tensors))
        self._arguments = (
            *(0 if each is None else each.data_ptr() for each in tensors),
            *(0 if t is None else (0, *t.stride())[-2] * t.element_size() for t in tensors),
            table.data_ptr(),
            *encoded.area,
        )

    def expand(self, target: torch.Tensor) -> bool:
        """False while Triton compiles, or if it cannot."""
        if not (launcher := self._launcher_of(expanding_kernel(self._encoded))):
            return False
        with torch.cuda.device(target.get_device()):
            self.expansion(launcher, target)()
        return True

    def expansion(
        self, launcher: Launcher, target: torch.Tensor, magnitudes: torch.Tensor | None = None
    ) -> Callable[[], None]:
        """`magnitudes` are two float32 zeros."""
        rows, columns = self._encoded.area[2:]
        return lambda: launcher.launch(
            expanding_kernel(self._encoded),
            -(-rows // TILE_ROWS) * -(-columns // TILE_COLUMNS),
            *self._arguments,
            *(target.data_ptr(), target.stride(-2), KINDS[element_of(target.dtype)]),
            0 if magnitudes is None else magnitudes.data_ptr(),
        )

    def multiply(self, inputs: torch.Tensor, outputs: torch.Tensor, turned: bool) -> bool:
        if len(inputs) > FUSED_TOKENS:
            return False
        if not (kernel := self._products.get(key := (inputs.dtype, turned))):
            kernel = self._products[key] = multiplying_kernel(self._encoded, *key)
        if not (launcher := self._launcher_of(kernel)):
            return False
        ends = inputs.data_ptr(), inputs.stride(0), outputs.data_ptr(), outputs.stride(0)
        with torch.cuda.device(inputs.get_device()):
            programs = -(-outputs.shape[1] // OUTPUTS)
            launcher.launch(kernel, programs, *self._arguments, *ends, len(inputs))
        return True

    def _launcher_of(self, kernel: Kernel) -> Launcher | None:
        if not self._fits:
            return None
        launcher = launcher_for(self._device)
        launcher.start(kernel)
        return launcher if launcher.is_ready(kernel) else None
