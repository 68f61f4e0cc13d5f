"""Any bytes give a checkpoint or a `CheckpointError`, in bounded work and memory."""

import random
import struct
import tracemalloc
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from mutations import ROUNDS, SEED, opens, with_bytes_changed, with_opcodes_changed
from shardload import CheckpointError, open_checkpoint
from torch_files import rezip, save, views, with_pickle


def trainer_file():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    fp8 = torch.ones(3).to(torch.float8_e4m3fn)
    return {"model": {**views(), "fp8": fp8}, "module_copy": module, "epoch": [1, {2: 3.0}]}


@pytest.mark.parametrize(
    "kind", ["zip", "deflate", "bzip2", "lzma", "legacy", "pickle", "opcodes", "safetensors"]
)
def test_mutated_files(kind, tmp_path):
    path, generator = tmp_path / "w.pt", random.Random(f"{kind} {SEED}")
    methods = {
        "deflate": zipfile.ZIP_DEFLATED,
        "bzip2": zipfile.ZIP_BZIP2,
        "lzma": zipfile.ZIP_LZMA,
    }
    if kind == "safetensors":
        save_file({"a": torch.ones(2, 3), "b": torch.ones(2, 3), "c": torch.ones(0)}, path)
    elif kind in methods:
        rezip(save({"a": torch.arange(60.0), "b": torch.ones(2, 3).T}, path), methods[kind])
    else:
        save(trainer_file(), path, legacy=kind == "legacy")
    original, opened = path.read_bytes(), 0
    assert opens(path)
    if kind in ("pickle", "opcodes"):  # Within a sound zip, or its checksum would stop them all.
        with zipfile.ZipFile(path) as archive:
            original = archive.read("w/data.pkl")
    for _ in range(ROUNDS):
        mutate = with_opcodes_changed if kind == "opcodes" else with_bytes_changed
        data = mutate(original, generator)
        with_pickle(path, data) if kind in ("pickle", "opcodes") else path.write_bytes(data)
        opened += opens(path)
    assert 0 < opened < ROUNDS


def doubling(levels):
    """A list that holds the one before it twice, so that walking it takes 2**levels steps."""
    return b"]q\x000" + b"(h\x00h\x00lq\x000" * levels + b"h\x00"


LONG_KEY = b"X" + struct.pack("<I", 10_000_000) + b"k" * 10_000_000
COSTLY_PICKLES = {
    "a memo index of four billion": (b"}r\xff\xff\xff\xff.", "no named tensors"),
    "a string longer than the file": (b"\x8d" + struct.pack("<Q", 2**62) + b"a.", "invalid"),
    "a deep tuple as a key": (b"})" + b"\x85" * 200_000 + b"Ns.", "no named tensors"),
    "deep lists": (b"]" * 50_000 + b"a" * 49_999 + b".", "nests deeper"),
    "shared lists": (doubling(60) + b".", "steps"),
    "a shared tuple as a key": (b"})" + b"2\x86" * 200 + b"Ns.", "no named tensors"),
    "long keys, compared again and again": (
        b"}" + LONG_KEY + b"Ns" + LONG_KEY + b"q\x00Ns" + b"h\x00Ns" * 30_000 + b".",
        "no named tensors",
    ),
    "millions of opcodes": (b"N" + b"20" * 4_000_000 + b".", "steps"),
}


@pytest.mark.parametrize("name", COSTLY_PICKLES)
def test_small_files_that_would_cost_much(name, tmp_path):
    data, cause = COSTLY_PICKLES[name]
    path = with_pickle(save({}, tmp_path / "w.pt"), data, zipfile.ZIP_DEFLATED)
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_member_that_unpacks_to_more_than_it_declares(method, tmp_path):
    path = tmp_path / "w.pt"
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("w/data.pkl", bytes(40_000_000))
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 40_000_000), struct.pack("<I", 9)))
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match="damaged"):
            open_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
