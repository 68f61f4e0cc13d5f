"""The folder that an engine gets in place of a model in an object store."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from shardload import CheckpointError
from shardload.serving.plugins import metadata_cache

WEIGHTS = save({"weight": torch.ones(1 << 20)})
MODULES = [{"type": "models.Transformer", "path": ""}, {"type": "models.Dense", "path": "2_Dense"}]
WHOLE = {
    "config.json": b"{}",
    "tokenizer.model": b"pieces",
    "modules.json": json.dumps(MODULES).encode(),
    "2_Dense/model.safetensors": save({"linear.weight": torch.ones(2)}),
}
OTHERS = {"model.safetensors": WEIGHTS, "optimizer.pt": b"state", "logs/run.json": b"{}"}


@pytest.fixture
def address(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, content in (WHOLE | OTHERS).items():
        (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / name).write_bytes(content)
    return store.push("run", tmp_path / "model")


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_it_has_the_small_files_and_nothing_that_passes_for_weights(store, address):
    cached = metadata_cache.cache_metadata(address)
    stubs = {"model.safetensors": WEIGHTS[: -4 << 20], "optimizer.pt": b""}
    assert files_in(cached) == WHOLE | stubs
    assert store.bytes_sent() < len(WEIGHTS) / 2
    with pytest.raises(SafetensorError):
        safe_open(f"{cached}/model.safetensors", "pt")


def test_only_other_files_get_another_folder(store, address):
    first = metadata_cache.cache_metadata(address)
    assert metadata_cache.cache_metadata(f"{address}/") == first
    store.put("run/config.json", b'{"new": 1}')
    assert files_in(metadata_cache.cache_metadata(address))["config.json"] == b'{"new": 1}'
    assert files_in(first)["config.json"] == b"{}"


def test_refusals(address, tmp_path, monkeypatch):
    with pytest.raises(CheckpointError, match="is a file; give the folder"):
        metadata_cache.cache_metadata(f"{address}/model.safetensors")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "model/config.json"))
    with pytest.raises(CheckpointError, match="set XDG_CACHE_HOME"):
        metadata_cache.cache_metadata(address)
    monkeypatch.setattr(metadata_cache, "MAX_FILE_BYTES", 70)
    with pytest.raises(CheckpointError, match="the limit is 70"):
        metadata_cache.cache_metadata(address)


def test_mutated_lists_of_modules_write_only_inside_the_outline(store, address, tmp_path):
    generator, original = random.Random(0), WHOLE["modules.json"]
    mutants = [original.replace(b"2_Dense", path) for path in (b"../run", b"/tmp", b"a/../..")]
    for _ in range(15):
        at = generator.randrange(len(original))
        mutants.append(original[:at] + bytes([generator.choice(b'./"[{0\\')]) + original[at + 1 :])
    for mutant in mutants:
        store.put("run/modules.json", mutant)
        assert files_in(metadata_cache.cache_metadata(address)).keys() <= {*WHOLE, *OTHERS}
    assert all(path.name.startswith("run-") for path in tmp_path.glob("cache/*/*/*"))
