"""What a team's own stack has: torch's groups and meshes, and tensors outside any module."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardload
from adapter_support import saved
from shardload import CheckpointError
from shardload.loader.core.errors import UsageError
from shardload.parallel import QKVParallelLinear
from shardload.parallel.models import swap
from support import TOKENS, assert_close, reference_logits, tiny_model

HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


def use_torchs(group, kind, first, second):
    own = group.process_group
    own = DeviceMesh.from_group(own, "cpu") if kind == "mesh" else own
    model = shardload.from_pretrained(first, group=own, device="cpu")
    wrapped = shardload.from_pretrained(first, group=group, device="cpu")
    assert_close(model.state_dict(), wrapped.state_dict())
    logits = []
    for call, source in (shardload.reload, second), (shardload.load_model, first):
        assert call(model, source, group=own).ranks == 2
        logits.append(model(torch.tensor(TOKENS)))
    plain = torch.nn.Sequential(torch.nn.Linear(4, 4, device="meta"))
    swapped = swap.swap_layers(plain, {"0": swap.column()}, own)
    assert (
        QKVParallelLinear(8, 2, 4, group=own).parallel_group == swapped[0].parallel_group == group
    )
    return logits


@pytest.mark.parametrize("kind", ["process group", "mesh"])
def test_torchs_groups_stand_for_ours(ranks, llama, llama_reference, tmp_path, kind):
    other = tiny_model(seed=1)
    for logits in ranks.run(2, use_torchs, kind, llama, saved(other, tmp_path / "other")):
        assert_close(logits, [reference_logits(other), reference_logits(llama_reference)])


def use_a_grid(group, source):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    with pytest.raises(UsageError, match=r'mesh\["tp"\]'):
        shardload.from_pretrained(source, group=mesh)
    for pair in DeviceMesh("cpu", [0, 1]), dist.new_group([0, 1]):
        if group.rank > 1:
            with pytest.raises(UsageError, match="not in the given group"):
                shardload.load_model({}, source, group=pair)
    model = shardload.from_pretrained(source, group=mesh["dp"], device="cpu")
    assert (model.parallel_group.rank, model.parallel_group.size) == (group.rank // 2, 2)

    stored = load_file(source / "model.safetensors")
    pieces = {
        name: distribute_tensor(0 * value, mesh["tp"], [Shard(0)], src_data_rank=None)
        for name, value in stored.items()
    }
    shardload.load_model(pieces, source)
    assert_close({name: piece.full_tensor() for name, piece in pieces.items()}, stored)
    return model(torch.tensor(TOKENS))


def test_one_dimension_of_a_grid(ranks, llama, llama_reference):
    for logits in ranks.run(4, use_a_grid, llama):
        assert_close(logits, reference_logits(llama_reference))


def test_what_is_no_group_or_no_model_is_named(llama):
    with pytest.raises(UsageError, match="a list is no group"):
        shardload.from_pretrained(llama, group=[0, 1])
    with pytest.raises(UsageError, match="a list cannot be loaded"):
        shardload.load_model([torch.ones(1)], llama)


def test_a_mapping_is_filled_in_place(llama):
    stored = load_file(llama / "model.safetensors")
    buffer = torch.zeros(sum(map(torch.numel, stored.values())), dtype=torch.bfloat16)
    parts = buffer.split([value.numel() for value in stored.values()])
    views = {name: part.view(stored[name].shape) for name, part in zip(stored, parts, strict=True)}
    with pytest.raises(CheckpointError, match=r"'model\.more' is missing"):
        shardload.load_model(views | {"model.more": torch.zeros(2)}, llama)
    with pytest.raises(CheckpointError, match="share memory"):
        shardload.load_model(views | {HEAD: views[TABLE]}, llama)
    with pytest.raises(UsageError, match=r"lm_head\.weight.*meta"):
        shardload.load_model(views | {HEAD: views[HEAD].to("meta")}, llama)
    assert not buffer.any()
    shardload.load_model(views, llama)
    assert torch.equal(buffer, torch.cat([value.flatten() for value in stored.values()]).bfloat16())


def test_the_state_dict_of_a_tied_model_fills_the_model(tmp_path):
    model, reference = (tiny_model(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    shardload.load_model(model.state_dict(), saved(reference, tmp_path))
    assert_close(model.state_dict(), reference.state_dict())
