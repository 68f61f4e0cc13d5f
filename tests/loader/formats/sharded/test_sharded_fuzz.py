"""Any bytes in a trainer's files give a checkpoint or a `CheckpointError`."""

import json
import random
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from mutations import ROUNDS, SEED, opens, with_bytes_changed, with_opcodes_changed
from torch_files import with_pickle
from trainer_saves import save_state
from zero_saves import save_zero


def save_rank_file(group, folder):
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    mesh = DeviceMesh.from_group(group.process_group, "cpu")
    state = {"w": distribute_tensor(torch.ones(3, 2), mesh, [Shard(0)]), "n": torch.tensor(1)}
    torch.save(state, folder / f"model_world_size_2_rank_{group.rank}.pt")


def write(kind, folder, ranks):
    layer = torch.nn.BatchNorm1d(3)
    layer.matrix = layer.tied = torch.nn.Parameter(torch.ones(3, 3))
    layer.frozen = torch.nn.Parameter(torch.ones(3))
    if kind == "dcp":
        save_state(folder, {"model": {"a": torch.ones(2, 3), "b": torch.ones(2, 3)}, "step": 1})
    elif kind == "verl":
        ranks.run(2, save_rank_file, folder)
    elif kind == "safetensors":
        for rank in range(2):
            offsets = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [2 * rank, 0]}})}
            name = f"shard-0000{rank + 1}-model-00001-of-00001.safetensors"
            save_file({"w": torch.ones(2, 30)}, folder / name, offsets)
    else:
        save_zero(layer, folder, int(kind[-1]), 2, ["frozen"], paddings=True)


@pytest.mark.parametrize(
    ("kind", "pattern", "mutate"),
    [
        ("dcp", ".metadata", with_bytes_changed),
        ("dcp", ".metadata", with_opcodes_changed),
        ("dcp", "*.distcp", with_bytes_changed),
        ("safetensors", "shard-00002*", with_bytes_changed),
        ("verl", "*rank_0.pt", with_opcodes_changed),
        ("zero 2", "*/*model_states.pt", with_opcodes_changed),
        ("zero 2", "*/*optim_states.pt", with_opcodes_changed),
        ("zero 3", "*/*model_states.pt", with_opcodes_changed),
        ("zero 3", "*/*optim_states.pt", with_opcodes_changed),
    ],
)
def test_mutated_saves(kind, pattern, mutate, ranks, tmp_path):
    write(kind, tmp_path, ranks)
    path, generator = min(tmp_path.glob(pattern)), random.Random(f"{kind} {pattern} {SEED}")
    original, opened = path.read_bytes(), 0
    assert opens(tmp_path)
    if zipped := path.suffix == ".pt":  # Within a sound zip, or its checksum would stop them all.
        with zipfile.ZipFile(path) as archive:
            original = archive.read(f"{path.stem}/data.pkl")
    for _ in range(ROUNDS // 2):
        data = mutate(original, generator)
        with_pickle(path, data) if zipped else path.write_bytes(data)
        opened += opens(tmp_path)
    assert 0 < opened < ROUNDS // 2
