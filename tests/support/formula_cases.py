"""Random quantized and adapted matrices, with what plain torch makes of them. For any device."""

import random
from dataclasses import replace

import torch

from shardload.loader.adapters.edits import LowRank
from shardload.loader.adapters.recipes import changed
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import FLOAT32, element_of
from shardload.loader.core.files import InMemory
from shardload.loader.core.formulas import stream
from shardload.loader.core.values import Stored, row_major_strides
from shardload.loader.quant.recipe import affine
from transfer_cases import bits, blank

CODES = ("float8_e4m3fn", "float8_e5m2", "int8", "uint8", "packed 4", "packed 8", "unsigned 4")


def in_memory(tensor):
    """One byte in, since files do not align their tensors."""
    file = InMemory("the test's memory", memoryview(b"\1" + bits(tensor).numpy().tobytes()))
    shape = tuple(tensor.shape)
    return Stored(file, 1, shape, row_major_strides(shape), element_of(tensor.dtype))


class Matrix:
    """`value` is lazy, and `expected` is the same in float32."""

    def __init__(self, kind, shape, block=None, seed=0, zero=False, bias=False):
        self.random, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self._packing, self._frozen = {}, None
        self.value, self.expected = self._codes(kind, shape)
        if block is None:
            return
        grid = [-(-size // step) for size, step in zip(shape, block, strict=True)]
        scale, plus = (self._floats(grid).bfloat16() for _ in range(2))
        minus = torch.randint(-8, 8, grid, generator=self._generator, dtype=torch.int8)

        def spread(values):
            for dim, step in enumerate(block):
                values = values.repeat_interleave(step, dim).narrow(dim, 0, shape[dim])
            return values.float()

        if zero:
            self.expected = self.expected - spread(minus)
        self.expected = self.expected * spread(scale)
        if bias:
            self.expected = self.expected + spread(plus)
        others = {"zero": zero and in_memory(minus), "bias": bias and in_memory(plus)}
        others = {key: value for key, value in others.items() if value}
        self.value = affine(self.value, in_memory(scale), block, FLOAT32, **others, **self._packing)

    def with_lora(self, rank, alpha=0.5, dora=False):
        rows, columns = self.value.shape
        up, down = self._floats((rows, rank)).half(), self._floats((rank, columns))
        lengths = self._floats((rows,)).bfloat16()
        change = LowRank(in_memory(up), in_memory(down), alpha)
        change = replace(change, magnitude=in_memory(lengths)) if dora else change
        self._frozen = frozen, frozen_values = self._frozen or (self.value, self.expected)
        self.value = changed(self.value, change, frozen)
        product = alpha * up.double() @ down.double()
        merged = self.expected + product
        if dora:
            merged *= (lengths.double() / (frozen_values + product).norm(dim=1))[:, None]
        self.expected = merged.float()
        return self

    def piece(self, dtype, device="cpu", step=2):
        """Some of it, at a multiple of `step`, amid a margin. With the whole expected target."""
        value, expected = self.value, self.expected
        for dim in (-2, -1):
            start = self.random.randrange(0, value.shape[dim] // 2 + 1, step)
            length = self.random.randrange(step, value.shape[dim] - start + 1, step)
            value, expected = value.narrow(dim, start, length), expected.narrow(dim, start, length)
        shape = [size + 3 for size in expected.shape]
        whole = blank(shape, dtype)
        whole[tuple(slice(1, -2) for _ in shape)] = expected
        return Copy("matrix", value, blank(shape, dtype, device), (1,) * len(shape)), whole

    def _floats(self, shape):
        return torch.randn(shape, generator=self._generator) / 8

    def _codes(self, kind, shape):
        if hasattr(torch, kind):
            dtype = getattr(torch, kind)
            if dtype.itemsize > 1:
                codes = self._floats(shape).to(dtype)
            else:
                codes = torch.randint(256, shape, generator=self._generator, dtype=torch.uint8)
                codes[~(codes.view(dtype).float().abs() < 500)] = 3
            return in_memory(codes.view(dtype)), codes.view(dtype).float()
        width, signed = int(kind[-1]), kind.startswith("packed")
        codes = torch.randint(1 << width, shape, generator=self._generator)
        padded = torch.nn.functional.pad(codes, (0, -shape[-1] % (32 // width)))
        words = (padded.unflatten(-1, (-1, 32 // width)) << torch.arange(0, 32, width)).sum(-1)
        offset = signed << width - 1
        self._packing = {"coding": stream(width, offset=offset), "columns": shape[-1]}
        return in_memory(words.int()), (codes - offset).float()


def quantized_matrices(kind, shapes=((20, 50), (70, 2100)), blocks=((1, 32), (7, 12), (128, 128))):
    for seed, (shape, block) in enumerate((shape, block) for shape in shapes for block in blocks):
        yield Matrix(kind, shape, block, seed, zero=seed % 2, bias=seed % 3 == 1)
