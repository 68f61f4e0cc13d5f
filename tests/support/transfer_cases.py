"""Random pieces over a real file, with what plain torch makes of them. For any device."""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.files import ByteSource
from shardload.loader.core.values import Stored, row_major_strides
from shardload.loader.storage.local import LocalFile

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
OTHERS = (torch.uint8, torch.bool, torch.int64, torch.float8_e4m3fn, torch.complex64)
FLOAT_PAIRS = [(source, target) for source in FLOATS for target in FLOATS]
SAME_PAIRS = [(dtype, dtype) for dtype in FLOATS + OTHERS]
UNTOUCHED = 0x01


def bits(tensor):
    return tensor.detach().cpu().reshape(-1).view(torch.uint8)


def blank(shape, dtype, device="cpu"):
    flat = torch.full((math.prod(shape) * dtype.itemsize,), UNTOUCHED, dtype=torch.uint8)
    return flat.view(dtype).view(shape).to(device)


def copy(transfer, pieces):
    transfer.wait(transfer.start(pieces))


class Filled(ByteSource):
    """A source with no descriptor, as a client of an object store is."""

    def __init__(self, path, before_read=lambda offset: None):
        self._data, self._before_read = path.read_bytes(), before_read
        self.size = len(self._data)

    def __str__(self):
        return "the store"

    def read(self, offset, length):
        return self._data[offset : offset + length]

    def opened(self):
        return nullcontext(self._fill)

    def _fill(self, offset, target):
        self._before_read(offset)
        target[:] = self.read(offset, len(target))


@dataclass
class Cases:
    path: object
    device: str = "cpu"
    seed: int = 0
    exact: bool = False
    """Only values that no cast has to round, for Triton's interpreter."""
    expected: list = field(default_factory=list)
    _data: bytearray = field(default_factory=bytearray)
    _pieces: list = field(default_factory=list)

    def __post_init__(self):
        self.random = random.Random(self.seed)
        self._generator = torch.Generator().manual_seed(self.seed)

    def values(self, shape, dtype):
        if dtype in FLOATS and self.exact:
            return (torch.randint(-255, 256, shape, generator=self._generator) / 16).to(dtype)
        if dtype in FLOATS:
            return torch.randn(shape, generator=self._generator, dtype=torch.float64).to(dtype)
        count = (math.prod(shape) * dtype.itemsize,)
        high = 2 if dtype is torch.bool else 256
        raw = torch.randint(high, count, generator=self._generator, dtype=torch.uint8)
        return raw.view(dtype).view(shape)

    def add(self, values, dtype=None, before=0, after=0, skip=0):
        """`values`, less `skip` of its last columns, amid a margin in every dimension."""
        self._data += bytes(self.random.randrange(4))  # Files do not align their tensors.
        offset = len(self._data)
        self._data += bits(values).numpy().tobytes()
        strides = row_major_strides(tuple(values.shape))
        if skip:
            values = values[..., :-skip]
        shape = tuple(before + size + after for size in values.shape)
        expected = blank(shape, dtype or values.dtype)
        expected[tuple(slice(before, before + size) for size in values.shape)] = values
        self.expected.append(expected)
        view = (offset, tuple(values.shape), strides, element_of(values.dtype))
        self._pieces.append((view, (before,) * values.dim()))
        return self

    def add_random(self, count, pairs, sizes=(1, 2, 3, 8, 16, 17, 48)):
        for _ in range(count):
            source, target = self.random.choice(pairs)
            shape = [self.random.choice(sizes) for _ in range(self.random.choice((0, 1, 2, 2)))]
            shape[:0] = self.random.choice(([], [], [], [2], [2, 3]))
            skip = self.random.randrange(shape[-1]) * self.random.randrange(2) if shape else 0
            margins = self.random.choice(((0, 0), (0, 0), (1, 2), (0, 1), (8, 8)))
            self.add(self.values(shape, source), target, *margins, skip)
        return self

    def pieces(self, source=LocalFile.at):
        """Writes the file, and gives pieces with blank targets."""
        self.path.write_bytes(self._data)
        file = source(self.path)
        return [
            Copy(f"t{n}", Stored(file, *view), blank(e.shape, e.dtype, self.device), start)
            for n, ((view, start), e) in enumerate(zip(self._pieces, self.expected, strict=True))
        ]

    def wrong(self, tensors):
        pairs = enumerate(zip(tensors, self.expected, strict=True))
        return [n for n, (got, expected) in pairs if not torch.equal(bits(got), bits(expected))]
