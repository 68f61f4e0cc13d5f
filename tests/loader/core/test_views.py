"""Lazy views against torch's."""

import math
import random

import pytest
import torch
from safetensors.torch import save_file

import shardload
from shardload.loader.core import views
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.core.formulas import formula_of
from shardload.loader.core.values import Computed, Joined, Stored
from shardload.loader.quant.recipe import affine


@pytest.fixture
def stored(tmp_path):
    def store(**tensors):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors"
        save_file(tensors, path)
        return shardload.open_checkpoint(path)

    return store


class Negated:
    def __init__(self, source):
        self.source = source

    def inputs(self, start, shape):
        return [self.source.crop(start, shape)]

    def compute(self, start, shape, inputs, device):
        return inputs[0].neg_()


def random_shape(rng, numel):
    shape = []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([n for n in range(1, numel + 1) if numel % n == 0]))
        numel //= shape[-1]
    return rng.sample([*shape, numel], len(shape) + 1)


def random_view(rng, lazy, real):
    if not real.dim():
        return views.unsqueeze(lazy, 0), real.unsqueeze(0)
    dim = rng.randrange(-real.dim(), real.dim())
    size = real.shape[dim]
    start = rng.randrange(size)
    match rng.choice(["permute", "reshape", "reshape", "narrow", "select", "strided", "stack"]):
        case "permute":
            order = rng.sample(range(real.dim()), real.dim())
            return views.permute(lazy, order), real.permute(order)
        case "reshape":
            shape = random_shape(rng, real.numel())
            return views.reshape(lazy, shape), real.reshape(shape)
        case "narrow":
            length = rng.randint(1, size - start)
            return lazy.narrow(dim, start, length), real.narrow(dim, start, length)
        case "select":
            return views.select(lazy, dim, start), real.select(dim, start)
        case "strided":
            start, step = start // 2, rng.randint(1, 3)
            indices = torch.arange(start, size, step)
            return views.strided(lazy, dim, start, step), real.index_select(dim, indices)
    order = rng.sample(range(size), size)
    parts = [views.select(lazy, dim, index) for index in order]
    return views.stack(parts, dim), real.index_select(dim, torch.tensor(order))


@pytest.mark.parametrize("gap", [0, 1 << 14])
@pytest.mark.parametrize("kind", ["stored", "joined", "computed"])
def test_chains_of_views_equal_torch_and_read_only_their_slice(stored, monkeypatch, kind, gap):
    monkeypatch.setattr(views, "_LONGEST_GAP", gap)
    monkeypatch.setattr(views, "_cover", views._cover.__wrapped__)
    whole = torch.arange(4 * 6 * 10, dtype=torch.float32).view(4, 6, 10)
    half = whole[:, 2:].half().contiguous()
    file = stored(whole=whole, half=half, negated=-whole)
    start = {
        "stored": file["whole"],
        "joined": views.concatenate([file["whole"].narrow(1, 0, 2), file["half"]], 1),
        "computed": Computed.whole(Negated(file["negated"]), tuple(whole.shape), FLOAT32),
    }[kind]
    for seed in range(120):
        rng, lazy, real = random.Random(seed), start, whole
        for _ in range(rng.randint(1, 6)):
            lazy, real = random_view(rng, lazy, real)
        result = lazy.read()
        assert result.dtype == real.dtype and torch.equal(result, real), seed
        if gap == 0:
            assert sum(part.numel() for part in lazy.stored_parts()) == real.numel(), seed


def leaves(value):
    parts = value.parts if isinstance(value, Joined) else None
    return [leaf for part in parts for leaf in leaves(part)] if parts else [value]


def test_stacked_and_reordered_rows_stay_plain_copies(stored):
    real = {f"{n}": torch.randn(40 * 8, 64) for n in range(3)}
    stack = views.stack(list(stored(**real).values()))
    lazy = views.regroup(stack, 1, (40, -1, 2), (0, 2, 1)).narrow(1, 12, 100).narrow(2, 0, 32)
    expected = torch.stack(list(real.values())).view(3, 40, 4, 2, 64).transpose(2, 3)
    assert torch.equal(lazy.read(), expected.reshape(3, 320, 64)[:, 12:112, :32])
    assert all(isinstance(leaf, Stored) for leaf in leaves(lazy))
    assert lazy.stored_bytes() == lazy.nbytes


def test_a_dequantized_matrix_is_still_known_beneath_its_views(stored):
    codes = torch.randint(-100, 100, (16, 32), dtype=torch.int8)
    file = stored(codes=codes, scale=torch.rand(16, 1))
    matrix = affine(file["codes"], file["scale"], (1, 32), FLOAT32)
    stack = views.stack([matrix, matrix]).narrow(1, 4, 8)
    assert formula_of(stack.parts[1]) == formula_of(matrix.narrow(0, 4, 8)) is not None
    assert views.select(stack, 0, 1) == matrix.narrow(0, 4, 8)
    turned = views.select(views.transpose(stack).narrow(1, 0, 16), 0, 1)
    assert views.transpose(turned) == matrix.crop((4, 0), (8, 16))
    assert torch.equal(turned.read(), matrix.read()[4:12, :16].T)
    assert turned.key() == views.transpose(matrix.crop((4, 0), (8, 16))).key()


def test_empty_tensors_and_impossible_views(stored):
    file = stored(empty=torch.zeros(0, 6), full=torch.zeros(2, 6), ints=torch.zeros(2, 6).int())
    assert views.transpose(views.reshape(file["empty"], (3, 0, 2))).read().shape == (3, 2, 0)
    assert math.prod(views.strided(file["full"], 0, 2, 2).shape) == 0
    with pytest.raises(ValueError, match="cannot become"):
        views.reshape(file["full"], (5, -1))
    with pytest.raises(ValueError, match="no order"):
        views.permute(file["full"], (0, 0))
    with pytest.raises(ValueError, match="shapes"):
        views.concatenate([file["full"], file["empty"]], 1)
    with pytest.raises(ValueError, match="dtypes"):
        views.stack([file["full"], file["ints"]])
