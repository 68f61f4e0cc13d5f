"""Torch files give the tensors that were saved, and nothing in them runs."""

import argparse
import collections
import json
import os
import pathlib
import pickle
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import shardload
from shardload import CheckpointError, open_checkpoint
from shardload.loader.formats.torch_file.archive import CompressedMember
from shardload.loader.storage.local import LocalFile
from support import assert_close, cli, our_logits, reference_logits
from torch_files import assert_holds, rezip, save, uninstalled_classes, views

WEIGHTS = {"a.weight": torch.arange(6.0).reshape(2, 3), "a.bias": torch.tensor([7.0, 8.0])}
OTHER = {name: value + 100 for name, value in WEIGHTS.items()}


def as_finder_zips_it(path):
    rezip(path, zipfile.ZIP_DEFLATED, lambda name: f"outer/{name}")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("outer/", b"")
        archive.writestr("__MACOSX/outer/w/._data.pkl", b"attributes")
        archive.comment = b"zipped again"
    return path


CONTAINERS = {
    "zip": save,
    "protocol 4": lambda c, p: save(c, p, pickle_protocol=4),
    "protocol 5": lambda c, p: save(c, p, pickle_protocol=5),
    "legacy": lambda c, p: save(c, p, legacy=True),
    "legacy protocol 1": lambda c, p: save(c, p, legacy=True, pickle_protocol=1),
    "legacy protocol 4": lambda c, p: save(c, p, legacy=True, pickle_protocol=4),
    "stored again": lambda c, p: rezip(save(c, p)),
    "deflate": lambda c, p: rezip(save(c, p), zipfile.ZIP_DEFLATED),
    "bzip2": lambda c, p: rezip(save(c, p), zipfile.ZIP_BZIP2),
    "lzma": lambda c, p: rezip(save(c, p), zipfile.ZIP_LZMA),
    "no top folder": lambda c, p: rezip(save(c, p), rename=lambda n: n.partition("/")[2]),
    "backslashes": lambda c, p: rezip(save(c, p), rename=lambda n: n.replace("/", "\\")),
    "macOS": lambda c, p: as_finder_zips_it(save(c, p)),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_views_and_their_slices(container, tmp_path):
    expected = views()
    checkpoint = open_checkpoint(CONTAINERS[container](expected, tmp_path / "w.pt"))
    assert_holds(checkpoint, expected)
    for name, tensor in expected.items():
        for dim in (dim for dim, size in enumerate(tensor.shape) if size > 2):
            assert torch.equal(checkpoint[name].narrow(dim, 1, 2).read(), tensor.narrow(dim, 1, 2))


@pytest.mark.parametrize("legacy", [False, True])
def test_dtypes(legacy, tmp_path):
    names = ["float16", "bfloat16", "float64", "int8", "uint8", "int16", "int32", "complex64"]
    names += ["uint16", "uint32", "float8_e4m3fn", "float8_e5m2"]
    expected = {name: torch.arange(12).to(getattr(torch, name))[3:] for name in names}
    assert_holds(open_checkpoint(save(expected, tmp_path / "w.pt", legacy=legacy)), expected)


@pytest.mark.parametrize("name", ["w.pth", "w.bin", "w.ckpt", "w.tar", "w.safetensors", "w"])
def test_the_content_tells_the_format(name, tmp_path):
    assert_holds(open_checkpoint(save(WEIGHTS, tmp_path / "w.pt").rename(tmp_path / name)), WEIGHTS)


def test_a_safetensors_length_that_spells_a_pickle(tmp_path):
    header = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(0x0280)
    (tmp_path / "w.bin").write_bytes(len(header).to_bytes(8, "little") + header + b"\x07")
    assert open_checkpoint(tmp_path)["a"].read().tolist() == [7]


def test_a_zip_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = save(WEIGHTS, tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_holds(open_checkpoint(path), WEIGHTS)


def test_a_legacy_pickle_longer_than_the_first_read(tmp_path):
    content = {"model": WEIGHTS, "log": "x" * 1_500_000}
    assert_holds(open_checkpoint(save(content, tmp_path / "w.pt", legacy=True)), WEIGHTS)


@pytest.mark.parametrize("container", ["zip", "legacy", "deflate"])
def test_a_model_on_two_ranks(container, llama, llama_reference, ranks):
    (llama / "model.safetensors").unlink()
    CONTAINERS[container](llama_reference.state_dict(), llama / "pytorch_model.bin")
    for logits in ranks.run(2, our_logits, str(llama)):
        assert_close(logits, reference_logits(llama_reference))
    descriptors = [path.resolve() for path in pathlib.Path("/proc/self/fd").iterdir()]
    report = shardload.from_pretrained(llama, group=shardload.ParallelGroup(1, 3)).load_report
    assert report.bytes_read < 0.4 * sum(p.nbytes for p in llama_reference.parameters())
    assert len(os.listdir("/proc/self/fd")) == len(descriptors)


def test_a_large_compressed_tensor_is_unpacked_once_for_all_its_blocks(tmp_path, monkeypatch):
    tensor = (torch.arange(3_000_000) % 251).half().reshape(1000, 3000).T
    path = CONTAINERS["deflate"]({"w": tensor}, tmp_path / "w.pt")
    value, unpacked = open_checkpoint(path)["w"], []
    unpack = CompressedMember._unpacked
    monkeypatch.setattr(CompressedMember, "_unpacked", lambda m: unpacked.append(m) or unpack(m))
    for row in (0, 1000, 2000):
        assert torch.equal(value.narrow(0, row, 1000).read(), tensor[row : row + 1000])
    assert len(unpacked) == 1
    save(WEIGHTS, path)
    with pytest.raises(CheckpointError, match="changed after"):
        value.read()


def optimizer_state():
    layer = nn.Linear(40, 50)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(40)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    "content",
    [
        {**WEIGHTS, "epoch": 3, "step": 100},
        {"state_dict": WEIGHTS, "loss": torch.tensor(0.5), "rng_state": torch.get_rng_state()},
        {"model": WEIGHTS, "optimizer": optimizer_state(), "config": {"a": [1]}},
        {"module": WEIGHTS, "lr_scheduler": {"last": torch.tensor(1.0)}},
        {"model": {"state_dict": WEIGHTS}},
        {"model": WEIGHTS, "state_dict": WEIGHTS},
        {"model": WEIGHTS, "criterion": {"class_weights": torch.ones(2)}},
        {"model": WEIGHTS, "confusion": {(0, 1): torch.ones(1), (1, 0): torch.ones(1)}},
        {"generator": WEIGHTS, "opt_g": optimizer_state(), "best_loss": torch.tensor(1.0)},
        {"net": WEIGHTS, "opt": collections.OrderedDict(optimizer_state())},
        [WEIGHTS, optimizer_state(), 7],
    ],
)
def test_the_weights_are_found(content, tmp_path):
    assert_holds(open_checkpoint(save(content, tmp_path / "w.pt")), WEIGHTS)


@pytest.mark.parametrize(
    "keys", [("state_dict", "model"), ("model", "model_ema"), ("generator", "discriminator")]
)
def test_rivals_are_listed_and_a_key_decides(keys, tmp_path):
    path = save({keys[0]: WEIGHTS, keys[1]: OTHER, "optimizer": optimizer_state()}, tmp_path / "w")
    with pytest.raises(CheckpointError, match=f"under '{keys[0]}', '{keys[1]}'; choose one"):
        open_checkpoint(path)
    chosen = open_checkpoint(path, key=keys[1])
    assert_holds(chosen, OTHER)
    assert {note.name for note in chosen.notes} == {keys[0], "optimizer"}
    assert len(open_checkpoint(path, key=".")) == 4
    assert cli("inspect", path, "--key", keys[0]).returncode == 0
    with pytest.raises(CheckpointError, match=f"the keys are '{keys[0]}', '{keys[1]}'"):
        open_checkpoint(path, key="weights")


def test_nested_keys(tmp_path):
    path = save({"model": {"encoder": WEIGHTS, "decoder": OTHER}}, tmp_path / "w.pt")
    with pytest.raises(CheckpointError, match=r"'model\.encoder', 'model\.decoder'"):
        open_checkpoint(path)
    assert_holds(open_checkpoint(path, key="model.decoder"), OTHER)
    assert_holds(open_checkpoint(path, key="model", prefix="encoder"), WEIGHTS)


def test_a_key_takes_an_entry_that_is_named_like_trainer_state(tmp_path):
    content = {"model": WEIGHTS, "feature_scaler": OTHER, "optimizer": optimizer_state()}
    path = save(content, tmp_path / "w.pt")
    assert_holds(open_checkpoint(path), WEIGHTS)
    assert_holds(open_checkpoint(path, key="feature_scaler"), OTHER)
    with pytest.raises(CheckpointError, match="no weights under the key 'optimizer'"):
        open_checkpoint(path, key="optimizer")


def test_weights_beside_a_wrapper_are_not_dropped(tmp_path):
    path = save({"model": WEIGHTS, "head.weight": torch.ones(2)}, tmp_path / "w.pt")
    with pytest.raises(CheckpointError, match="and beside them"):
        open_checkpoint(path)


@pytest.mark.parametrize("container", ["zip", "protocol 4", "legacy"])
def test_a_trainer_file_with_classes_that_are_not_installed(container, tmp_path):
    with uninstalled_classes() as lab:
        settings = lab.Settings()
        settings.itself, cycle = settings, {}
        cycle["cycle"] = cycle
        content = {
            "state_dict": lab.EasyDict(WEIGHTS),
            "hyper_parameters": OmegaConf.create({"lr": 0.1, "betas": [0.9, 0.95]}),
            "data": {"mean": np.ones(3), "best": np.float32(2), ("a", 1): {1, 2}, None: b"\xff"},
            "options": argparse.Namespace(path=pathlib.Path("runs"), device=torch.device("cpu")),
            "counts": collections.defaultdict(list, a=[1]),
            "history": lab.History([settings, cycle, 2**80, frozenset("a")]),
            "optimizer_states": [optimizer_state()],
        }
        path = CONTAINERS[container](content, tmp_path / "w.ckpt")
    checkpoint = open_checkpoint(path)
    assert_holds(checkpoint, WEIGHTS)
    assert {note.name for note in checkpoint.notes} == content.keys() - {"state_dict"}


@pytest.mark.parametrize("legacy", [False, True])
def test_a_module_pickled_whole(legacy, tmp_path):
    model = nn.ModuleDict({"model": nn.Linear(2, 3, bias=False), "scaler": nn.BatchNorm1d(3)})
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model["model"].weight.note = "a parameter with attributes"
    assert_holds(open_checkpoint(save(model, tmp_path / "w.pt", legacy=legacy)), model.state_dict())


@pytest.mark.parametrize("legacy", [False, True])
def test_no_code_runs_and_torch_is_not_imported(legacy, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = {**WEIGHTS, "hook": MakesFolder(), "config": OmegaConf.create({})}
    path = save(content, tmp_path / "w.pt", legacy=legacy)
    script = (
        "import shardload, sys; names = list(shardload.open_checkpoint(sys.argv[1]));"
        "print(names, {'torch', 'omegaconf'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.strip() == f"{list(WEIGHTS)} set()"
    assert not (tmp_path / "ran").exists()


def test_optimizer_state_is_never_read(tmp_path, monkeypatch):
    state = {"state": {0: {"exp_avg": torch.ones(100_000)}}, "param_groups": []}
    path = save({"optimizer": state, "model": WEIGHTS}, tmp_path / "w.pt")
    lengths, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda f, at, n: lengths.append(n) or read(f, at, n))
    model = nn.ModuleDict({"a": nn.Linear(3, 2)})
    assert shardload.load_model(model, path).bytes_read == 32
    assert sum(lengths) < 10_000
    rezip(path, change=lambda name, data: None if name.endswith("data/0") else data)
    assert_holds(open_checkpoint(path), WEIGHTS)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "is sparse"),
        (lambda: torch.empty(2, device="meta"), "has no values"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(2, dtype=torch.complex128), "ComplexDoubleStorage"),
        (lambda: torch.ones(1).expand(2**40), "expands past the limit"),
    ],
)
def test_tensors_that_are_not_plain_are_refused_by_name(tensor, cause, tmp_path):
    with pytest.raises(CheckpointError, match=f"'odd' .*{cause}"):
        open_checkpoint(save({**WEIGHTS, "odd": tensor()}, tmp_path / "w.pt"))
    outside = save({"model": WEIGHTS, "extra": {"odd": tensor()}}, tmp_path / "w.pt")
    assert_holds(open_checkpoint(outside), WEIGHTS)


def test_a_tensor_that_is_not_plain_can_be_left_out(tmp_path):
    weights = {**WEIGHTS, "graph.w": torch.ones(1), "graph.edges": torch.eye(2).to_sparse()}
    save(weights, tmp_path / "shard.bin")
    index = {"weight_map": dict.fromkeys(weights, "shard.bin")}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_holds(open_checkpoint(tmp_path, ignore="graph"), WEIGHTS)
    assert list(open_checkpoint(tmp_path, prefix="a.")) == ["weight", "bias"]
    with pytest.raises(CheckpointError, match=r"(?s)--ignore.*'graph\.edges' is sparse"):
        open_checkpoint(tmp_path, prefix="graph", ignore="w")
    flags = ["--prefix", "graph", "--ignore", "edges"]
    result = cli("convert", tmp_path, "--output", tmp_path / "out", *flags)
    assert "graph.edges" in result.stdout and not result.stderr
    assert_holds(open_checkpoint(tmp_path / "out"), {"w": torch.ones(1)})


def changing(suffix, change):
    return lambda path: rezip(path, change=lambda n, d: change(d) if n.endswith(suffix) else d)


def packed(path, opener, mode):
    inner = path.rename(path.with_name("inner.pt"))
    with opener(path, mode) as archive:
        (archive.add if opener is tarfile.open else archive.write)(inner, inner.name)


def with_member(path, name):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, b"")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (
            lambda path: path.write_bytes(save(WEIGHTS, path, legacy=True).read_bytes()[:-1]),
            "trunc",
        ),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"a.bias", b"a.bigs")),
            "checksum",
        ),
        (changing("data/0", lambda data: None), "'a.weight' .* is missing"),
        (changing("data/0", lambda data: data[:-4]), "has 20 bytes, not 24"),
        (changing(".pkl", lambda data: data.replace(b"QK\x00", b"QK\x01")), "reaches past"),
        (changing("byteorder", lambda data: b"big"), "big-endian"),
        (lambda path: with_member(path, "w/constants.pkl"), "TorchScript"),
        (lambda path: packed(path, zipfile.ZipFile, "w"), "a zip of 'inner.pt'"),
        (lambda path: packed(path, tarfile.open, "w"), "a tar archive; unpack it"),
        (lambda path: packed(path, tarfile.open, "w:gz"), "a gzip archive; unpack it"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "a plain pickle"),
        (lambda path: save({("a", 1): torch.ones(2)}, path), "no usable name"),
        (lambda path: save(torch.ones(2), path), "no named tensors"),
        (lambda path: save({"optimizer": optimizer_state()}, path), "no named tensors"),
    ],
)
def test_damage_is_named(damage, cause, tmp_path):
    damage(save(WEIGHTS, tmp_path / "w.pt"))
    with pytest.raises(CheckpointError, match=cause) as error:
        open_checkpoint(tmp_path / "w.pt")
    assert "w.pt" in str(error.value)


def test_a_damaged_compressed_tensor_is_refused(tmp_path):
    noise = torch.randint(256, (4000,), dtype=torch.uint8, generator=torch.manual_seed(0))
    path = CONTAINERS["deflate"]({"w": noise}, tmp_path / "w.pt")
    path.write_bytes(path.read_bytes().replace(noise[100:108].numpy().tobytes(), bytes(8)))
    with pytest.raises(CheckpointError, match=r"data/0' in .* is damaged"):
        open_checkpoint(path)["w"].read()
