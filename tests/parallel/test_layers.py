"""Sharded layers: their slices, their forward passes, and their use in other people's loops."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import shardload
from shardload import CheckpointError, ParallelGroup
from shardload.parallel import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ParallelLMHead,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from shardload.parallel.splits import split_heads
from support import TOKENS, assert_close, reference_logits

FLOATS = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


class EveryLayer(nn.Module):
    def __init__(self, hidden, width, head, heads, kv_heads, **placement):
        super().__init__()
        self.embed = VocabParallelEmbedding(width, hidden, **placement)
        self.head = ParallelLMHead(width, hidden, True, **placement)
        self.whole = ReplicatedLinear(hidden, width, True, **placement)
        self.column = ColumnParallelLinear(hidden, width, True, **placement)
        self.row = RowParallelLinear(width, hidden, True, **placement)
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden, [width, width + 1], True, **placement
        )
        self.qkv_proj = QKVParallelLinear(hidden, head, heads, kv_heads, True, **placement)


def every_tensor(hidden, width, head, heads, kv_heads, dtype=torch.float32):
    rows = dict.fromkeys(["head", "whole", "column", "gate_proj"], width) | {"up_proj": width + 1}
    rows |= {"q_proj": heads * head, "k_proj": kv_heads * head, "v_proj": kv_heads * head}
    shapes = {"embed.weight": (width, hidden), "row.weight": (hidden, width), "row.bias": (hidden,)}
    for name, count in rows.items():
        shapes |= {f"{name}.weight": (count, hidden), f"{name}.bias": (count,)}
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()
    }


@settings(max_examples=80)
@given(data=st.data(), stored=FLOATS, held=FLOATS, fused=st.booleans())
def test_slices_reassemble_into_the_source(tmp_path, data, stored, held, fused):
    hidden, width, head, group, kv_heads = (
        data.draw(st.integers(1, most)) for most in (7, 33, 3, 4, 4)
    )
    sizes = hidden, width, head, group * kv_heads, kv_heads
    size = data.draw(st.integers(1, group * kv_heads))
    tensors = every_tensor(*sizes, stored)
    saved = dict(tensors)
    for kind in ("weight", "bias") if fused else ():
        for name, parts in [("qkv", "qkv"), ("gate_up", ["gate", "up"])]:
            saved[f"{name}_proj.{kind}"] = torch.cat([saved.pop(f"{p}_proj.{kind}") for p in parts])
    save_file(saved, tmp_path / "model.safetensors")
    models = [
        EveryLayer(*sizes, group=ParallelGroup(rank, size), dtype=held, device="meta")
        for rank in range(size)
    ]
    for model in models:
        shardload.load_model(model, tmp_path, device="cpu")

    def check(name, slices, dim=0):
        assert torch.equal(torch.cat(slices, dim), tensors[name].to(held)), name

    for name in ("embed.weight", "head.weight", "head.bias", "column.weight", "column.bias"):
        check(name, [model.get_parameter(name) for model in models])
    check("row.weight", [model.row.weight for model in models], dim=1)
    for model in models:
        for name in ("whole.weight", "whole.bias", "row.bias"):
            check(name, [model.get_parameter(name)])
    for kind in ("weight", "bias"):
        mlps = [getattr(m.gate_up_proj, kind).split(m.gate_up_proj.local_sizes) for m in models]
        check(f"gate_proj.{kind}", [gate for gate, _ in mlps])
        check(f"up_proj.{kind}", [up for _, up in mlps])
        qkvs = [getattr(m.qkv_proj, kind).split(m.qkv_proj.local_sizes) for m in models]
        check(f"q_proj.{kind}", [query for query, _, _ in qkvs])
        # Query head h attends with KV head h // group, on whichever rank it is.
        for part, name in [(1, "k_proj"), (2, "v_proj")]:
            paired = [
                qkv[part].unflatten(0, (-1, head)).repeat_interleave(len(qkv[0]) // len(qkv[1]), 0)
                for qkv in qkvs
            ]
            whole = tensors[f"{name}.{kind}"].to(held).unflatten(0, (-1, head))
            assert torch.equal(torch.cat(paired), whole.repeat_interleave(group, 0))


def test_nine_heads_on_two_ranks_split_six_and_three():
    assert [tuple(split_heads(9, 3, 2, rank)) for rank in range(2)] == [
        (range(6), range(2)),
        (range(6, 9), range(2, 3)),
    ]


def forward_passes(group, folder, width):
    model = EveryLayer(6, width, 2, 4, 2, group=group, device="cpu")
    shardload.load_model(model, folder)
    embedded = model.embed(torch.arange(width))
    return embedded, model.head(embedded), model.row(model.column(embedded))


@pytest.mark.parametrize(("size", "width"), [(2, 33), (3, 33), (4, 33), (4, 3)])
def test_forward_passes_equal_unsharded_ones(ranks, tmp_path, size, width):
    tensors = every_tensor(6, width, 2, 4, 2)
    save_file(tensors, tmp_path / "model.safetensors")

    def linear(name, inputs):
        return functional.linear(inputs, tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    table = tensors["embed.weight"]
    for outputs in ranks.run(size, forward_passes, tmp_path, width):
        assert_close(
            outputs, (table, linear("head", table), linear("row", linear("column", table)))
        )


def embed_unknown_token(group):
    VocabParallelEmbedding(5, 2, group=group, device="cpu")(torch.tensor([5]))


def test_a_token_outside_the_vocabulary_is_no_row_of_zeros(ranks):
    assert all("vocabulary" in str(error) for error in ranks.attempt(2, embed_unknown_token))


def load_as_an_engine_does(model, tensors):
    packed = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "gate_proj": 0, "up_proj": 1}
    for name, tensor in tensors.items():
        module, kind = name.split(".")
        shard = packed.get(module)
        module = {str: "qkv_proj", int: "gate_up_proj"}.get(type(shard), module)
        param = model.get_parameter(f"{module}.{kind}")
        param.weight_loader(param, tensor, shard)


@pytest.mark.parametrize(
    "remake",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.to("meta").to_empty(device="cpu"),
    ],
    ids=["as built", "copied", "unpickled", "to_empty"],
)
def test_loaders_called_directly_copy_at_once(tmp_path, remake):
    sizes, group = (6, 11, 2, 6, 2), ParallelGroup(1, 3)
    tensors = every_tensor(*sizes)
    save_file(tensors, tmp_path / "model.safetensors")
    planned = EveryLayer(*sizes, group=group, device="cpu")
    shardload.load_model(planned, tmp_path)
    for source in (tensors, shardload.open_checkpoint(tmp_path)):
        direct = remake(EveryLayer(*sizes, group=group, device="cpu"))
        load_as_an_engine_does(direct, source)
        torch.testing.assert_close(direct.state_dict(), planned.state_dict(), atol=0, rtol=0)


def test_a_loader_called_directly_never_crops():
    layer = ColumnParallelLinear(4, 6, group=ParallelGroup(0, 2))
    with pytest.raises(CheckpointError, match=r"\[8, 4\].*\[6, 4\]"):
        layer.weight_loader(layer.weight, torch.zeros(8, 4))


def test_a_rank_without_processes_loads_but_does_not_run(llama):
    model = shardload.from_pretrained(llama, group=ParallelGroup(1, 2), device="cpu")
    assert model.load_report.bytes_read < (llama / "model.safetensors").stat().st_size / 1.8
    with pytest.raises(CheckpointError, match="no process group"):
        model(torch.tensor(TOKENS))


def test_a_dropped_model_is_freed_without_the_cycle_collector(llama):
    gc.disable()
    try:
        model = shardload.from_pretrained(llama, device="cpu")
        storage = weakref.ref(model.lm_head.weight)
        del model
        assert storage() is None
    finally:
        gc.enable()


def test_large_parameters_outlive_their_neighbours_and_can_be_saved(tmp_path):
    tensors = {f"{n}.weight": torch.randn(101, 103) for n in range(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    model = nn.Sequential(*(nn.Linear(103, 101, bias=False, device="meta") for _ in range(3)))
    shardload.load_model(model, tmp_path, device="cpu")
    save_file(model.state_dict(), tmp_path / "again")
    torch.testing.assert_close(load_file(tmp_path / "again"), tensors, atol=0, rtol=0)
    kept = model[1].weight.detach()[5:]
    del model
    gc.collect()
    assert torch.equal(kept, tensors["1.weight"][5:])


def test_a_copy_of_a_model_runs(llama, llama_reference):
    model = copy.deepcopy(shardload.from_pretrained(llama, device="cpu"))
    assert_close(model(torch.tensor(TOKENS)), reference_logits(llama_reference))
