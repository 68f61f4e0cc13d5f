"""One packed weight: torch's operations on it, and the kernels beneath them."""

import copy
import io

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
from shardload.loader.transfer.cpu import FUSED_TOKENS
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


def assert_near(found, expected):
    assert (found.float() - expected).norm() < expected.norm() / 100


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setitem(packed_parts.RUN_ELEMENTS, "cpu", 2000)


USES = {
    "linear": lambda w: functional.linear(torch.ones(2, 3, 70).cumsum(2), w[1], torch.ones(50)),
    "many tokens": lambda w: functional.linear(torch.ones(40, 70).cumsum(0) / 9, w[1]),
    "many, turned": lambda w: torch.ones(40, 50).cumsum(0) / 9 @ w[1],
    "a slice's values": lambda w: torch.tensor(w[1][3].tolist()) + torch.tensor(w[0, 2].numpy()),
    "a changed copy of a slice": lambda w: w[1][2:5].clone().mul_(2),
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


def test_only_a_large_batch_expands_it_a_bounded_block_at_a_time(monkeypatch):
    weight, expanded = pack(in_gguf("Q6_K", (100, 256))[0]).weight, []
    rows = packed_parts.Codes.rows
    monkeypatch.setattr(packed_parts.Codes, "rows", lambda *a: expanded.append(a[2]) or rows(*a))
    functional.linear(torch.ones(FUSED_TOKENS, 256), weight)
    assert not expanded
    functional.linear(torch.ones(FUSED_TOKENS + 1, 256), weight)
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
        lambda layer: layer.weight[2:4].zero_(),
        lambda layer: layer.weight.data[2].copy_(torch.ones(64)),
        lambda layer: layer.weight.data[2:4].__setitem__(0, 1),
        lambda layer: layer.weight.narrow(1, 0, 8).T.view(8, 2, 4).mul_(2),
        lambda layer: layer.weight.chunk(2)[1].fill_(1),
        lambda layer: torch.ones(64, out=layer.weight.view(-1)[:64]),
        lambda layer: nn.init.normal_(layer.weight[:2]),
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (lambda: in_gguf("Q4_K", (203, 512)), range(256, 512)),
        (lambda: in_gguf("Q4_0", (203, 512)), range(8, 264)),
        (lambda: by_row(torch.int8, (203, 512)), range(40, 296)),
        (lambda: by_row(torch.float8_e4m3fn, (203, 512)), range(512)),
    ],
)
def test_products_leave_it_as_it_was_loaded(make, columns, dtype):
    value, values = make()
    values = values[3:, columns.start : columns.stop]
    weight = pack(value.crop((3, columns.start), tuple(values.shape)), dtype).weight
    loaded, generator = weight.matrices.nbytes, torch.Generator().manual_seed(1)
    inputs = torch.randn(40, len(columns) + 1, generator=generator).to(dtype)[:, 1:]
    for some in (inputs[0], inputs[:5], inputs):
        assert_near(functional.linear(some, weight), some.float() @ values.T)
    assert weight.matrices.nbytes == loaded
    assert torch.equal(weight.clone(), values.to(dtype))


def test_gradients_reach_the_inputs():
    value, values = in_gguf("Q4_0", (8, 64))
    inputs = torch.ones(1, 64, requires_grad=True)
    functional.linear(inputs, pack(value).weight).sum().backward()
    torch.testing.assert_close(inputs.grad[0], values.sum(0))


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


@pytest.mark.parametrize("size", [(4096, 4096), (14336, 4096), (4096, 14336)])
def test_a_gpu_takes_a_matrix_of_llama_3_8b_in_one_run(size):
    assert list(packed_parts.row_runs(size, torch.device("cuda"))) == [(0, size[0])]
