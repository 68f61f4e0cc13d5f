"""Folders and safetensors files, whole and damaged."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import shardload
from shardload import CheckpointError, open_checkpoint
from shardload.loader.core import errors
from shardload.loader.core.files import READ_PATH_VARIABLE
from support import assert_close, edit_json, our_logits, reference_logits

INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def sharded(llama_reference, tmp_path):
    llama_reference.save_pretrained(tmp_path / "sharded", max_shard_size="30kB")
    return tmp_path / "sharded"


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
        (lambda path: os.truncate(path, path.stat().st_size + 1), "after its last tensor"),
        (lambda path: path.write_bytes(POINTER), "git lfs pull"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("<!DOCTYPE html><html>"), "web page"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a regular file"),
    ],
)
@pytest.mark.parametrize("indexed", [True, False])
def test_a_damaged_shard_is_named(sharded, damage, message, indexed):
    if not indexed:
        (sharded / INDEX).unlink()
    damage(victim := shards(sharded)[1])
    with pytest.raises(CheckpointError, match=f"{victim.name}.*{message}"):
        open_checkpoint(sharded)


def test_several_damaged_shards_are_listed_together(sharded):
    first, second, *_ = shards(sharded)
    first.unlink(), second.write_bytes(POINTER)
    with pytest.raises(CheckpointError, match=f"(?s){first.name}.*{second.name}"):
        open_checkpoint(sharded)


def test_a_source_without_weights_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="no files"):
        open_checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match="does not exist"):
        open_checkpoint(tmp_path / "absent")


def test_the_index_decides_and_other_files_are_reported(sharded, llama_reference):
    others = ["consolidated.safetensors", "adapter_model.safetensors", "pytorch_model.bin"]
    others.append("model-00001-of-00009.safetensors")
    for name in others:
        save_file({"lm_head.weight": torch.zeros(37, 27)}, sharded / name)
    assert_close(our_logits(None, sharded), reference_logits(llama_reference))
    assert set(shardload.from_pretrained(sharded).load_report.ignored_files) == set(others)


def test_shards_beside_a_whole_file_are_ambiguous(sharded, llama):
    shutil.copy(llama / "model.safetensors", sharded)
    with pytest.raises(CheckpointError, match="give the path of one"):
        open_checkpoint(sharded)
    assert len(open_checkpoint(sharded / "model.safetensors").files) == 1
    assert len(open_checkpoint(sharded / INDEX).files) == len(shards(sharded))


def test_one_name_in_two_files(sharded, llama_reference):
    name = "model.norm.weight"
    other = next(path for path in shards(sharded) if name not in load_file(path))
    save_file({k: v.clone() for k, v in load_file(other).items()} | {name: torch.zeros(27)}, other)
    assert_close(our_logits(None, sharded), reference_logits(llama_reference))
    assert other.name in shardload.from_pretrained(sharded).load_report.skipped[name]
    (sharded / INDEX).unlink()
    with pytest.raises(CheckpointError, match=f"{name}' is in both"):
        open_checkpoint(sharded)


@pytest.mark.parametrize("entry", ["../llama/{}", "{outside}/{}", "link/{}", "..\\llama\\{}"])
def test_an_index_cannot_point_outside(sharded, llama, entry):
    (sharded / "link").symlink_to(llama)
    entry = entry.format("model.safetensors", outside=llama)
    edit_json(sharded / INDEX, weight_map={"lm_head.weight": entry})
    with pytest.raises(CheckpointError, match="points outside"):
        open_checkpoint(sharded)


def test_links_as_in_the_hub_cache_work(sharded, tmp_path, llama_reference):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, path in enumerate(list(sharded.iterdir())):
        path.rename(sharded / str(number))
        (snapshot / path.name).symlink_to(f"../sharded/{number}")
    assert_close(our_logits(None, snapshot), reference_logits(llama_reference))


@pytest.mark.parametrize("path", ["map", "read", "direct"])
def test_misaligned_empty_and_scalar_tensors(tmp_path, monkeypatch, path):
    monkeypatch.setenv(READ_PATH_VARIABLE, path)
    tensors = {
        "flag": ("BOOL", torch.tensor([True])),
        "scalar": ("F64", torch.tensor(2.5, dtype=torch.float64)),
        "empty": ("F32", torch.zeros(0, 3)),
        "matrix": ("F32", torch.randn(5, 3)),
    }
    header, data = {"__metadata__": None}, b""
    for name, (code, tensor) in tensors.items():
        offsets = [len(data), len(data := data + tensor.numpy().tobytes())]
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
    checkpoint = open_checkpoint(write_raw(tmp_path / "model.safetensors", header, data))
    for name, (_, tensor) in tensors.items():
        torch.testing.assert_close(checkpoint[name].read(), tensor, atol=0, rtol=0)
    assert torch.equal(checkpoint["matrix"].narrow(1, 1, 2).read(), tensors["matrix"][1][:, 1:])


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("// edited\n" + text.rstrip().removesuffix("}").rstrip() + ",}").encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "comment and trailing comma"],
)
def test_json_as_editors_leave_it(sharded, llama_reference, save):
    for path in sharded.glob("*.json"):
        path.write_bytes(save(path.read_text()))
    assert_close(our_logits(None, sharded), reference_logits(llama_reference))


@pytest.mark.parametrize(
    "typed", ["{}/", " '{}'\r\n", "file://{}", "~/my modèle", "{}/config.json"]
)
def test_paths_as_people_type_them(llama, tmp_path, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = llama.rename(tmp_path / "my modèle")
    assert "lm_head.weight" in open_checkpoint(typed.format(folder))


@pytest.mark.parametrize("change", ["shrink", "replace"])
def test_a_file_that_changes_during_the_load_is_an_error(llama, change):
    path = llama / "model.safetensors"

    def interfere(done, total):
        if change == "shrink":
            os.truncate(path, 100)
        else:
            os.replace(shutil.copy(path, llama / "new"), path)

    checkpoint = open_checkpoint(llama)
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        shardload.from_pretrained(checkpoint, progress=interfere)
    with pytest.raises(CheckpointError, match="changed after its header was read"):
        shardload.from_pretrained(checkpoint)


def test_after_a_load_no_file_is_open_or_mapped(llama, llama_reference):
    model = shardload.from_pretrained(llama, device="cpu")
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert str(llama) not in Path("/proc/self/maps").read_text() + "".join(opened)
    with open(llama / "model.safetensors", "r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    assert torch.equal(model.lm_head.weight, llama_reference.lm_head.weight)


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(), "b": entry()}, "overlaps"),
        ({"a": entry(offsets=(4, 8))}, "gap"),
        ({"a": entry(shape=(2,))}, "does not fill"),
        ({"a": entry(shape=(-1, -1))}, "shape"),
        ({"a": entry(shape=(2**62, 2**62, 0), offsets=(0, 0))}, "shape"),
        ({"a": entry(dtype="F33")}, "F33"),
        ({"a": 1}, "not an object"),
        (b'{"a":' + b"[" * 100_000, "nests deeper"),
        (b'{"a":{"dtype":"F32","dtype":"I32"}}', "two values"),
        (b'{"\xff":1}', "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_header_is_refused(tmp_path, header, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(write_raw(tmp_path / "model.safetensors", header, bytes(8)))


def test_input_past_the_limits_is_refused_unread(llama):
    path = llama / "model.safetensors"
    path.write_bytes((errors.MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{")
    with pytest.raises(CheckpointError, match="the limit is 100,000,000"):
        open_checkpoint(llama)
    (llama / INDEX).touch()
    os.truncate(llama / INDEX, errors.MAX_INDEX_BYTES + 1)
    with pytest.raises(CheckpointError, match="the limit is 256,000,000"):
        open_checkpoint(llama)
    (llama / INDEX).write_bytes(b'{"a":[' + b"[]," * errors.MAX_JSON_CONTAINERS + b"0]}")
    with pytest.raises(CheckpointError, match="limit of 2,000,000"):
        open_checkpoint(llama)


@settings(max_examples=300)
@given(edits=st.dictionaries(st.integers(0, 130), st.sampled_from(b'\0\xff"[]{},:-0129e. ')))
def test_any_damage_gives_the_library_s_values_or_an_error(tmp_path, edits):
    path = tmp_path / "model.safetensors"
    save_file({"a": torch.arange(6.0).view(2, 3), "b": torch.arange(4)}, path)
    data = bytearray(path.read_bytes())
    for position, byte in list(edits.items())[:2]:
        data[position] = byte
    path.write_bytes(data)
    try:
        ours = {name: value.read() for name, value in open_checkpoint(path).items()}
    except CheckpointError:
        return
    torch.testing.assert_close(ours, load_file(path), atol=0, rtol=0, equal_nan=True)
