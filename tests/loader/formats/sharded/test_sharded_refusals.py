"""Saves that are not whole are refused, with the tensor and the file."""

import dataclasses
import itertools
import json
import os
import pickle
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import MetadataIndex
from transformers import AutoConfig, AutoModelForCausalLM

from adapter_support import train
from shardload import CheckpointError, load_model, open_checkpoint
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.core.files import InMemory
from shardload.loader.core.values import Stored
from shardload.loader.formats.sharded.pieces import Pieces, SavedPiece, joined
from support import cli, tiny_model
from trainer_saves import assert_same_tensors, save_state

EMBED = "app.model.model.embed_tokens.weight"
SHARD = "shard-0000{}-model-00001-of-00001.safetensors"
RANK = "model_world_size_3_rank_{}.pt"


def refused(folder, cause, **options):
    with pytest.raises(CheckpointError, match=f"(?s){cause}"):
        open_checkpoint(folder, **options)


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def middle_chunk(metadata):
    return next(c for c in metadata.state_dict_metadata[EMBED].chunks if c.offsets[0] == 13)


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        ("dcp", "__2_0.distcp", r"'__2_0.distcp' is missing, with a piece of '\w+\."),
        ("dcp", ".metadata", "no .metadata, which is written last"),
        ("safetensors", SHARD.format(1), r"shard-00001-model.* is missing.*'model\."),
        ("safetensors", SHARD.format(2), r"shard-00002-model.* is missing.*'model\."),
        ("safetensors", SHARD.format(3), "embed_tokens.weight' has 26 of.* 37 rows.*shard-00003"),
        ("verl", RANK.format(0), r"rank_0.pt' is missing.*'model\."),
        ("verl", RANK.format(2), r"rank_2.pt' is missing.*'model\."),
    ],
)
def test_a_missing_file(saved, name, file, cause):
    folder = saved(name)
    (folder / file).unlink()
    refused(folder, cause)


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        ("dcp", "__1_0.distcp", r"unfinished.*'__1_0.distcp' has .* bytes.*a piece of '\w+\."),
        ("dcp", ".metadata", r"\.metadata is damaged"),
        ("safetensors", SHARD.format(2), "shard-00002.* is truncated"),
        ("verl", RANK.format(1), "rank_1.pt is damaged.*let the save finish"),
    ],
)
def test_a_short_file(saved, name, file, cause):
    path = saved(name) / file
    os.truncate(path, path.stat().st_size - 100)
    refused(path.parent, cause)


def test_a_save_over_an_older_one_that_has_not_ended(saved):
    folder = saved("dcp")
    (folder / ".metadata.tmp").touch()
    refused(folder, "unfinished save")


def test_the_metadata_of_another_save(tmp_path):
    save_state(tmp_path / "old", {"w": torch.ones(2, 6)})
    save_state(tmp_path / "new", {"w": torch.ones(6, 2)})
    (tmp_path / "old/.metadata").replace(tmp_path / "new/.metadata")
    refused(tmp_path / "new", r"'w' in .*__0_0.distcp is damaged.*\[6, 2\], but .* \[2, 6\]")


def test_a_file_of_a_later_step(saved, trained):
    folder = saved("dcp")
    shutil.copy(trained().root / "later/__2_0.distcp", folder)
    refused(folder, r"__2_0.distcp.* of different steps: 'app.optim.state.\*.step' is . and .")


def save_with_counters(group, folder, optimizers):
    """Each rank has a weight of its own, and its own counters of each optimizer."""
    state = {"model": {f"w{group.rank}": torch.ones(2)}}
    for name, by_rank in optimizers.items():
        steps = enumerate(map(torch.tensor, by_rank[group.rank]))
        state[name] = {"state": {f"p{group.rank}{n}": {"step": step} for n, step in steps}}
    dcp.save(state, process_group=group.process_group, checkpoint_id=folder)


@pytest.mark.parametrize(
    "optimizers",
    [
        {"optim": [[5.0, 3.0], [3.0, 3.0]]},
        {"optim": [[5.0, 5.0], [3.0]]},
        {"g_optim": [[5.0, 5.0], []], "d_optim": [[], [3.0, 3.0]]},
    ],
)
def test_counters_that_lag_are_no_other_step(ranks, tmp_path, optimizers):
    ranks.run(2, save_with_counters, tmp_path, optimizers)
    assert sorted(open_checkpoint(tmp_path)) == ["w0", "w1"]


def test_a_file_that_is_longer_than_the_metadata_says(saved):
    path = saved("dcp") / "__1_0.distcp"
    os.truncate(path, path.stat().st_size + 100)
    refused(path.parent, "disagree.*'__1_0.distcp' has .* bytes, but .metadata says")


def test_no_wrong_place_of_a_chunk_gives_other_values(tmp_path):
    state = {name: torch.randn(4, 4) for name in "abcde"}
    index, data = (
        MetadataIndex("b", (0, 0)),
        (save_state(tmp_path, state) / ".metadata").read_bytes(),
    )
    place = pickle.loads(data).storage_data[index]
    changes = [{"length": place.length ^ 1 << bit} for bit in range(14)]
    changes += [{"length": 2 * place.length}, {"offset": place.offset + place.length}]
    for change in changes:
        metadata = pickle.loads(data)
        metadata.storage_data[index] = dataclasses.replace(place, **change)
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
        refused(tmp_path, "damaged|unfinished")


def test_a_gap(saved):
    folder = saved("dcp")
    edit_metadata(folder, lambda m: m.state_dict_metadata[EMBED].chunks.remove(middle_chunk(m)))
    refused(folder, "embed_tokens.weight' has a gap at 13:26 of dimension 0.*__2_0.distcp")


def test_an_overlap(saved):
    def shift(metadata):
        chunk = middle_chunk(metadata)
        place = metadata.storage_data.pop(MetadataIndex(EMBED, chunk.offsets))
        chunk.offsets = torch.Size([12, 0])
        metadata.storage_data[MetadataIndex(EMBED, chunk.offsets)] = place

    edit_metadata(folder := saved("dcp"), shift)
    refused(folder, "embed_tokens.weight' has pieces that overlap.*__0_0.distcp and .*__1_0.distcp")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"relative_path": "../dcp/__0_0.distcp"}, "points outside its checkpoint"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "compressed"),
        ({"offset": 1}, "embed_tokens.weight' in .* is not where .metadata puts it"),
    ],
)
def test_a_chunk_that_cannot_be_read(saved, change, cause):
    def edit(metadata):
        index = MetadataIndex(EMBED, middle_chunk(metadata).offsets)
        metadata.storage_data[index] = dataclasses.replace(metadata.storage_data[index], **change)

    edit_metadata(folder := saved("dcp"), edit)
    refused(folder, cause)


def test_safetensors_within_distcp_files(tmp_path):
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    save_state(tmp_path, {"w": torch.ones(9)}, serialization_format=SerializationFormat.SAFETENSORS)
    refused(tmp_path, "serialization_format")


def test_no_code_from_the_metadata_runs(saved, trained, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edit_metadata(folder := saved("dcp"), lambda m: setattr(m, "storage_meta", MakesAFolder()))
    assert_same_tensors(open_checkpoint(folder), trained().weights)
    assert not (tmp_path / "ran").exists()


def test_verify_checks_every_chunk_against_its_checksum(saved):
    folder = saved("dcp")
    piece = next(open_checkpoint(folder)["model.norm.weight"].stored_parts())
    with open(str(piece.file), "r+b") as file:
        file.seek(piece.offset)
        file.write(torch.tensor([0.5]).numpy().tobytes())
    done = cli("verify", folder)
    assert done.returncode == 1 and "CRC-32" in done.stderr and "__0_0.distcp" in done.stderr


def test_one_safetensors_shard_is_no_whole_model(saved):
    folder = saved("safetensors")
    (folder / SHARD.format(3)).unlink()
    (folder / SHARD.format(2)).rename(folder.parent / "model.safetensors")
    refused(folder / SHARD.format(1), "shard-00002-model")
    refused(folder.parent / "model.safetensors", "only one rank's piece of")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    (folder / "config.json").unlink()
    with pytest.raises(CheckpointError, match="has the shape"):
        load_model(model, folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["", SHARD.format(1)])
def test_the_safetensors_shard_of_a_lone_process_loads_without_a_config(tmp_path, name):
    trained, model = torch.nn.Linear(4, 5), torch.nn.Linear(4, 5)
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    dcp.save(trained.state_dict(), storage_writer=writer, no_dist=True)
    with pytest.warns(Warning, match="shard-00002"):
        load_model(model, tmp_path / name)
    assert torch.equal(model.weight, trained.weight)


def test_a_whole_embedding_does_not_hide_that_a_replica_s_file_is_missing(tmp_path):
    """As HSDP shares the saving: the fourth rank has the second half of the other tensor."""
    table = "embed_tokens.weight"
    (tmp_path / "config.json").write_text('{"vocab_size": 4}')
    for rank, (name, start) in enumerate([(table, 0), (table, 2), ("w", 0), ("w", 2)], 1):
        info = {"DCP_SHARDING_INFO": json.dumps({name: {"saved_offsets": [start, 0]}})}
        save_file({name: torch.ones(2, 3)}, tmp_path / SHARD.format(rank), info)
    assert not open_checkpoint(tmp_path).notes
    (tmp_path / SHARD.format(4)).unlink()
    [note] = open_checkpoint(tmp_path).notes
    assert note.kind == "warning" and note.name.startswith("shard-00004")


def test_safetensors_shards_without_a_config_are_in_doubt(saved):
    folder = saved("safetensors")
    (folder / "config.json").unlink()
    [note] = open_checkpoint(folder).notes
    assert note.kind == "warning" and note.name.startswith("shard-00004")


def test_tensors_that_may_be_parts_are_not_written(saved, trained, tmp_path):
    folder, output = saved("safetensors"), tmp_path / "out"
    config = (folder / "config.json").rename(tmp_path / "config.json")
    assert (
        cli("convert", folder, "--config", config, "--output", tmp_path / "whole").returncode == 0
    )
    (folder / SHARD.format(3)).unlink()
    done = cli("convert", folder, "--output", output)
    assert done.returncode == 1 and "--config" in done.stderr
    with pytest.raises(CheckpointError, match="shard-00003"):
        open_checkpoint(folder).select("model").save(output)
    assert not output.exists()


@pytest.mark.parametrize("lost", [False, True])
def test_only_the_model_shows_tensors_whole_where_the_embedding_is_not_split(tmp_path, lost):
    model, name = tiny_model(), "model.layers.0.mlp.up_proj.weight"
    model.config.save_pretrained(tmp_path)
    first, second = model.state_dict()[name].split([30, model.config.intermediate_size - 30])
    files = [({**model.state_dict(), name: first}, 0), ({name: second}, 30)]
    for rank, (tensors, row) in enumerate(files[: 2 - lost], 1):
        starts = {n: {"saved_offsets": [row, 0][: value.dim()]} for n, value in tensors.items()}
        save_file(tensors, tmp_path / SHARD.format(rank), {"DCP_SHARDING_INFO": json.dumps(starts)})
    done = cli("convert", tmp_path, "--output", tmp_path / "out")
    assert done.returncode == lost, done.stderr
    if not lost:
        assert_same_tensors(open_checkpoint(tmp_path / "out"), model.state_dict())
        return
    train(model, lora := tmp_path / "lora", target_modules=["q_proj"])
    done = cli("merge", tmp_path, "--adapter", lora, "--output", tmp_path / "out")
    assert done.returncode == 1 and "shard-00002-model-*.safetensors may be missing" in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_rank_file_in_the_place_of_another(saved):
    folder = saved("verl")
    (folder / RANK.format(1)).write_bytes((folder / RANK.format(0)).read_bytes())
    refused(folder, "embed_tokens.weight' has a gap at 13:26.*rank_2.pt")


def test_rank_files_of_two_runs(saved, trained):
    folder, other = saved("verl"), trained("hsdp").root / "verl/global_step_1/actor"
    data = (other / "model_world_size_4_rank_1.pt").read_bytes()
    (folder / "model_world_size_4_rank_1.pt").write_bytes(data)
    refused(folder, "holds saves of 3, 4 ranks")
    (folder / "model_world_size_4_rank_1.pt").replace(folder / RANK.format(1))
    refused(folder, "k_proj.bias' is in only one of.*rank_1.pt")


def save_partial_sums(group, folder):
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial

    mesh = DeviceMesh.from_group(group.process_group, "cpu")
    state = {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}
    torch.save(state, folder / RANK.format(group.rank))


def test_a_placement_that_is_no_shard(ranks, tmp_path):
    ranks.run(3, save_partial_sums, tmp_path)
    refused(tmp_path, "'w' in .*rank_0.pt has the placement 'Partial'")


def test_rank_files_with_plain_tensors_are_each_a_model(tmp_path):
    for rank in range(3):
        torch.save({"w": torch.full((2,), rank)}, tmp_path / RANK.format(rank))
    refused(tmp_path, "give the path of one")
    assert open_checkpoint(tmp_path / RANK.format(2))["w"].read().tolist() == [2, 2]


def test_pieces_are_joined_exactly_if_they_cover_each_element_once():
    generator, whole = random.Random(0), torch.arange(30.0).view(5, 6)
    stored = Stored(InMemory("memory", whole.numpy().data), 0, (5, 6), (6, 1), FLOAT32)

    def ranges(size):
        cuts = sorted([0, size, *(generator.randint(0, size) for _ in range(2))])
        return [(a, b - a) for a, b in itertools.pairwise(cuts)]

    outcomes = set()
    for _ in range(200):
        boxes = [(rows, columns) for columns in ranges(6) for rows in ranges(5)]
        if generator.random() < 0.7:
            boxes[generator.randrange(9)] = generator.choice(ranges(5)), generator.choice(ranges(6))
        counts, pieces = torch.zeros(5, 6), []
        for box in generator.sample(boxes, 9):
            start, shape = zip(*box, strict=True)
            counts.narrow(0, *box[0]).narrow(1, *box[1]).add_(1)
            pieces.append(SavedPiece(start, stored.crop(start, shape)))
        outcomes.add(covers := bool((counts == 1).all()))
        if covers:
            assert torch.equal(joined({"w": Pieces((5, 6), pieces)}, "a folder")["w"].read(), whole)
        else:
            with pytest.raises(CheckpointError, match=r"gap|overlap"):
                joined({"w": Pieces((5, 6), pieces)}, "a folder")
    assert outcomes == {True, False}
