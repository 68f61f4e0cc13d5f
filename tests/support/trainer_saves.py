"""Checkpoints that real FSDP2 and DCP write on the shared ranks, after a step of training."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support import TOKENS, tiny_model

# FSDP2 over tensor parallelism needs even splits.
EVEN = {"intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}


def train_and_save(group, root, layout):
    """Write one model in every format into folders of `root`. Returns its weights and logits.

    `layout` is "fsdp" on any number of ranks, or else "hsdp" or "fsdp+tp" on a 2 x 2 mesh.
    """
    model = _sharded_model(group, layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    tokens = torch.tensor([TOKENS])
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    with torch.no_grad():
        logits = model(tokens).logits[0]
    weights, moments = get_state_dict(model, optimizer)

    def save(state, **where):
        dcp.save(state, process_group=group.process_group, **where)

    save({"app": {"model": weights, "optim": moments}, "step": 1}, checkpoint_id=root / "dcp")
    writer = dcp.HuggingFaceStorageWriter(str(root / "safetensors"), save_distributed=True)
    tied = {"lm_head.weight"} if model.config.tie_word_embeddings else set()  # It refuses ties.
    save({name: weights[name] for name in weights if name not in tied}, storage_writer=writer)
    actor = root / "verl" / "global_step_1" / "actor"
    actor.mkdir(parents=True, exist_ok=True)
    for kind, state in {"model": model.state_dict(), "optim": optimizer.state_dict()}.items():
        torch.save(state, actor / f"{kind}_world_size_{group.size}_rank_{group.rank}.pt")
    if group.rank == 0:
        (root / "verl" / "latest_checkpointed_iteration.txt").write_text("1")
        for folder in (root / "dcp", root / "safetensors", actor / "huggingface"):
            model.config.save_pretrained(folder)
    wholes = {name: _whole(value).clone() for name, value in weights.items()}
    if layout == "fsdp":
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        save({"app": {"model": weights, "optim": moments}, "step": 2}, checkpoint_id=root / "later")
    dist.barrier(group.process_group)
    return wholes, logits


def _sharded_model(group, layout):
    if layout == "fsdp":
        # With 4 rows, the third of three ranks has an empty shard of every k_proj and v_proj.
        model = tiny_model("qwen2", num_key_value_heads=1, head_dim=4, tie_word_embeddings=True)
        mesh = DeviceMesh.from_group(group.process_group, "cpu")
    else:
        model = tiny_model(**EVEN)
        mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("outer", "inner"))
    if layout == "fsdp+tp":
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
        for layer in model.model.layers:
            parallelize_module(layer.mlp, mesh["inner"], {**plan, "down_proj": RowwiseParallel()})
        mesh = mesh["outer"]
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def _whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def assert_same_tensors(checkpoint, expected):
    assert sorted(checkpoint) == sorted(expected)
    for name, value in expected.items():
        torch.testing.assert_close(checkpoint[name].read(), value, rtol=0, atol=0, msg=name)


def save_state(folder, state, **options):
    """A DCP folder, from this process alone."""
    with warnings.catch_warnings(action="ignore"):  # Of saving without other ranks.
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return folder
