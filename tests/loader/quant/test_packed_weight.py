"""One packed weight: torch's operations on it, and the kernels beneath them."""

import copy
import io
from types import SimpleNamespace

import gguf
import pytest
import torch
from torch import nn
from torch.nn import functional

from gguf_files import random_blocks
from shardload import CheckpointError
from shardload.loader.core import views
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import element_of
from shardload.loader.core.files import InMemory
from shardload.loader.core.values import Stored, row_major_strides
from shardload.loader.plan.entries import find_entries
from shardload.loader.plan.planner import Target
from shardload.loader.quant import packed_parts
from shardload.loader.quant.gguf_blocks import BLOCK_TYPES
from shardload.loader.quant.recipe import affine, decoded
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.transfer.moving import move
from shardload.loader.transfer.packed import PackedParameters


def lazy(tensor):
    file = InMemory("a tensor", memoryview(tensor.contiguous().view(torch.uint8).numpy()).cast("B"))
    shape = tuple(tensor.shape)
    return Stored(file, 0, shape, row_major_strides(shape), element_of(tensor.dtype))


def pack(value, dtype=torch.float32):
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.empty(value.shape, dtype=dtype, device="meta"))
    entry = find_entries(layer).by_name["weight"]
    target = Target([entry], {}, [Copy.whole("weight", value, entry.tensor)])
    packing = PackedParameters([target], torch.device("cpu"))
    move(packing.reserve(torch.empty_like(need.like, device="cpu") for need in packing.needs))
    packing.check(ReadContext(), print)
    packing.commit()
    return layer


def in_gguf(kind, shape):
    """A lazy tensor, and its values as the gguf package has them."""
    data = random_blocks(kind, shape)
    values = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[kind])
    sources = [lazy(torch.from_numpy(data))]
    value = decoded(BLOCK_TYPES[kind].decoder, sources, shape, element_of(torch.float32))
    return value, torch.from_numpy(values)


def by_row(dtype, shape):
    generator = torch.Generator().manual_seed(0)
    codes = (torch.randn(shape, generator=generator) * 30).clamp(-127, 127).to(dtype)
    scale = torch.rand(shape[0], 1, generator=generator) / 100
    value = affine(lazy(codes), lazy(scale), (1, shape[1]), element_of(torch.float32))
    return value, codes.float() * scale


def kinds_in(weight):
    return {type(block) for held in weight.matrices.parts() for _, block in held.blocks}


def assert_near(found, expected):
    assert (found.float() - expected).norm() < expected.norm() / 100


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setitem(packed_parts.RUN_ELEMENTS, "cpu", 2000)


USES = {
    "linear": lambda w: functional.linear(torch.ones(2, 3, 70).cumsum(2), w[1], torch.ones(50)),
    "no tokens": lambda w: functional.linear(torch.ones(0, 70), w[0]),
    "matmul": lambda w: torch.ones(4, 50).cumsum(1) @ w[torch.tensor(2)],
    "transposed": lambda w: torch.ones(70).cumsum(0) @ w.mT[-1],
    "addmm": lambda w: torch.addmm(torch.ones(50), torch.ones(4, 70).cumsum(1), w[0].T),
    "bmm": lambda w: torch.bmm(torch.ones(3, 2, 70), w.transpose(1, 2)),
    "slices": lambda w: w[1:, 5:9].t() if w.dim() == 2 else w[1:, 5:9] * 2,
    "view": lambda w: w.data.view(-1, 35).sum(0),
    "copy": lambda w: copy.deepcopy(w).detach().double(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("stored_transposed", [False, True])
@pytest.mark.parametrize("inference", [False, True])
def test_operations_give_what_they_give_on_the_floats(use, stored_transposed, inference):
    value, values = in_gguf("Q5_0", (3, 96, 128))
    if stored_transposed:
        value, values = views.transpose(value), values.mT
    weight = pack(value.crop((0, 7, 20), (3, 50, 70))).weight
    with torch.inference_mode(inference):
        torch.testing.assert_close(
            USES[use](weight), USES[use](values[:, 7:57, 20:90].contiguous()), atol=1e-3, rtol=1e-4
        )


def test_a_product_expands_a_bounded_block_at_a_time(monkeypatch):
    weight, expanded = pack(in_gguf("Q6_K", (100, 256))[0]).weight, []
    rows = packed_parts.Codes.rows
    monkeypatch.setattr(packed_parts.Codes, "rows", lambda *a: expanded.append(a[2]) or rows(*a))
    functional.linear(torch.ones(1, 256), weight)
    assert sum(expanded) == 100 and max(expanded) * 256 <= packed_parts.RUN_ELEMENTS["cpu"]


def test_lookups():
    value, values = in_gguf("Q8_0", (300, 64))
    weight, ids = pack(value).weight, torch.tensor([[299, 0, 5], [5, 140, 31]])
    torch.testing.assert_close(functional.embedding(ids, weight), values[ids], atol=0, rtol=0)
    with pytest.raises(IndexError):
        functional.embedding(torch.tensor([300]), weight)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.zero_(),
        lambda layer: layer.weight.__setitem__(0, 1),
        lambda layer: layer.half(),
        lambda layer: layer.weight.float().mul_(2),
        lambda layer: layer.weight.data_ptr(),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_what_would_change_it_is_refused(change, inference):
    value, values = in_gguf("Q4_1", (8, 64))
    layer = pack(value).to("cpu", torch.float32)
    with pytest.raises(CheckpointError, match="dequantize"), torch.inference_mode(inference):
        change(layer)
    torch.save(layer.state_dict(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"], values)


@pytest.mark.parametrize(
    ("make", "columns", "kind"),
    [
        (lambda: in_gguf("Q4_0", (203, 512)), range(64, 448), packed_parts.Int4),
        (lambda: in_gguf("Q4_1", (203, 512)), range(512), packed_parts.Int4),
        (lambda: in_gguf("Q4_K", (203, 512)), range(256, 512), packed_parts.Int4),
        (lambda: by_row(torch.int8, (203, 512)), range(40, 296), packed_parts.Int8),
        (lambda: in_gguf("Q4_0", (203, 512)), range(8, 264), packed_parts.Codes),
        (lambda: in_gguf("IQ4_NL", (203, 512)), range(512), packed_parts.Codes),
        (lambda: in_gguf("Q8_0", (203, 512)), range(512), packed_parts.Codes),
    ],
)
def test_torch_s_kernels_take_the_layouts_that_fit(make, columns, kind, monkeypatch):
    monkeypatch.setitem(packed_parts.RUN_ELEMENTS, "cpu", 40_000)
    value, values = make()
    values = values[3:, columns.start : columns.stop]
    weight = pack(value.crop((3, columns.start), tuple(values.shape)), torch.bfloat16).weight
    loaded = weight.matrices.nbytes
    inputs = torch.randn(5, len(columns), generator=torch.Generator().manual_seed(1)).bfloat16()
    assert_near(functional.linear(inputs, weight), inputs.float() @ values.T)
    assert kinds_in(weight) == {kind}
    assert weight.matrices.nbytes <= 1.15 * loaded * 208 / 200  # Its rows are padded.
    assert_near(weight.clone(), values)


@pytest.mark.parametrize(
    "stay",
    [
        lambda layer: layer.to("cpu"),
        lambda layer: layer.to(torch.empty(0), non_blocking=True),
        lambda layer: layer.cpu(),
        lambda layer: layer.float(),
        lambda layer: layer.type(torch.float32),
    ],
)
@pytest.mark.parametrize("made_in_inference", [False, True])
def test_a_move_to_where_it_is_does_nothing(stay, made_in_inference, monkeypatch):
    with torch.inference_mode(made_in_inference):
        layer = pack(in_gguf("Q4_1", (8, 64))[0])
    weight = layer.weight
    monkeypatch.delattr(type(weight), "expanded")
    for inference in (False, True):
        with torch.inference_mode(inference):
            assert stay(layer).weight is weight


@pytest.mark.parametrize(
    ("device", "codes", "kind"),
    [
        ("cpu", torch.int8, packed_parts.Int8),
        ("cuda", torch.int8, None),
        ("cpu", torch.float8_e4m3fn, None),
        ("cuda", torch.float8_e4m3fn, packed_parts.Fp8),
    ],
)
def test_a_kernel_that_works_but_is_slow_is_not_used(monkeypatch, device, codes, kind):
    monkeypatch.setattr(packed_parts, "works", lambda *_: True)
    [held] = pack(by_row(codes, (32, 64))[0], torch.bfloat16).weight.matrices.parts()
    block = held.blocks[0][1]
    block.stored = [SimpleNamespace(device=torch.device(device))]
    assert packed_parts.product_for(block, torch.bfloat16) == (kind and (kind, 64))


@pytest.mark.parametrize("size", [(4096, 4096), (14336, 4096), (4096, 14336)])
def test_a_gpu_takes_a_matrix_of_llama_3_8b_in_one_run(size):
    assert list(packed_parts.row_runs(size, torch.device("cuda"))) == [(0, size[0])]


def test_the_int8_product_takes_inputs_at_any_address():
    value, values = by_row(torch.int8, (20, 64))
    inputs = torch.linspace(-1, 1, 65).bfloat16()[1:]
    weight = pack(value, torch.bfloat16).weight
    assert_near(functional.linear(inputs, weight), values @ inputs.float())


def test_the_fp8_product_keeps_the_precision_of_its_inputs():
    assert packed_parts.works(packed_parts.Fp8, torch.device("cpu"))
    value, values = by_row(torch.float8_e4m3fn, (40, 256))
    [held] = pack(value, torch.bfloat16).weight.matrices.parts()
    product = packed_parts.arranged(held.blocks[0][1], 0, 40, packed_parts.Fp8, 256)
    inputs = torch.randn(5, 256, generator=torch.Generator().manual_seed(1)).bfloat16()
    inputs[1], inputs[2] = inputs[1] * 1e4, 0
    for found, row in zip(product.linear(inputs), inputs, strict=True):
        expected = values @ row.float()
        assert (found - expected).norm() <= expected.norm() / 200


def test_a_kernel_that_computes_something_else_is_not_used(monkeypatch):
    kernel = torch._weight_int8pack_mm
    monkeypatch.setattr(torch, "_weight_int8pack_mm", lambda *a: kernel(*a).flip(1))
    monkeypatch.setattr(packed_parts, "works", packed_parts.works.__wrapped__)
    value, values = by_row(torch.int8, (32, 64))
    weight = pack(value, torch.bfloat16).weight
    assert_near(functional.linear(torch.ones(1, 64).bfloat16(), weight)[0], values.sum(1))
    assert kinds_in(weight) == {packed_parts.Codes}
