"""Which path reads a range, and that every path gives the same values."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import shardload
from shardload import CheckpointError, ParallelGroup
from shardload.loader.core.files import READ_PATH_VARIABLE
from shardload.loader.engine.prefetch import reading_ahead
from shardload.parallel import RowParallelLinear

ROWS, COLUMNS = 4096, 2048


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("paths") / "model.safetensors"
    save_file({"weight": torch.arange(ROWS * COLUMNS).float().view(ROWS, COLUMNS)}, path)
    return path


def read_path(group, path):
    layer = RowParallelLinear(COLUMNS, ROWS, group=group, device="cpu")
    report = shardload.load_model(layer, path)
    whole = torch.arange(ROWS * COLUMNS).float().view(ROWS, COLUMNS)
    assert torch.equal(layer.weight, whole.chunk(group.size, dim=1)[group.rank])
    return report.backends["read path"]


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        size = path.stat().st_size
        if shardload._engine.is_cached(file.fileno(), size, size // 2):
            pytest.skip("this file system keeps its files in memory")


def test_a_cold_start_reads_directly_and_restarts_warm_the_cache(weights):
    evict(weights)
    first, second, third = (read_path(ParallelGroup(), weights) for _ in range(3))
    assert first.startswith("direct")
    assert second.startswith("map")
    assert third == "cached 100%"


def test_ranks_on_one_machine_share_the_page_cache(ranks, weights):
    evict(weights)
    assert not any("direct" in path for path in ranks.run(2, read_path, weights))
    assert read_path(ParallelGroup(), weights) == "cached 100%"


@pytest.mark.parametrize("path", ["map", "read"])
def test_the_override_is_obeyed_and_reported(weights, monkeypatch, path):
    monkeypatch.setenv(READ_PATH_VARIABLE, path.upper())
    assert read_path(ParallelGroup(1, 2), weights) == f"{path} 100%"


def test_an_unknown_override_is_refused(weights, monkeypatch):
    monkeypatch.setenv(READ_PATH_VARIABLE, "fast")
    with pytest.raises(CheckpointError, match="map, read, direct"):
        read_path(ParallelGroup(), weights)


UNDER_THE_SHIM = """
import json, os, sys
from pathlib import Path
from shardload import ParallelGroup
from test_read_paths import READ_PATH_VARIABLE, evict, read_ahead, read_path

paths = {}
for case in sys.argv[2:]:
    os.environ["SHIM_MODE"], os.environ[READ_PATH_VARIABLE] = case.split()
    paths[case] = read_path(ParallelGroup(1, 4), sys.argv[1])
os.environ["SHIM_LOG"] += "-ahead"
evict(Path(sys.argv[1]))
print(json.dumps([paths, read_ahead(sys.argv[1])]))
"""


def test_file_systems_that_are_slow_limited_or_give_short_reads(weights, tmp_path):
    tests, shim, log = Path(__file__).parent, tmp_path / "shim.so", tmp_path / "requests"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, tests / "io_shim.c", "-ldl"], check=True)
    cases = ["short read", "short direct", "limited auto", "limited direct", "remote auto"]
    environment = {"LD_PRELOAD": str(shim), "SHIM_LOG": str(log), "PYTHONPATH": str(tests)}
    command = [sys.executable, "-c", UNDER_THE_SHIM, weights, *cases]
    evict(weights)
    paths, cached = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert {paths[case] for case in cases if case != "short direct"} == {"read 100%"}
    # The slice is 4,096 runs of 2 KiB across 32 MiB: eight spans, and a few reads of the header.
    requests = log.read_text().split()
    assert 8 <= requests.count("read") <= 16
    assert requests.count("map") <= 1  # To look for the mark of an earlier load; it is not read.
    assert cached == 1 and Path(f"{log}-ahead").read_text().count("read") <= 16


def read_ahead(path):
    """How much of the file is cached afterwards."""
    checkpoint, threads = shardload.open_checkpoint(path), set(threading.enumerate())
    with reading_ahead(checkpoint, 0, 1):
        for reader in set(threading.enumerate()) - threads:
            reader.join()
    # The shim would slow the count to over a second, in which the kernel may drop idle pages.
    os.environ.pop("SHIM_MODE", None)
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        offsets = range(0, size, 1 << 16)
        cached = sum(shardload._engine.is_cached(file.fileno(), size, at) for at in offsets)
    return cached / len(offsets)


def test_reading_ahead_fills_the_cache_unless_a_path_is_forced(weights, monkeypatch):
    evict(weights)
    with monkeypatch.context() as forced:
        forced.setenv(READ_PATH_VARIABLE, "direct")
        assert read_ahead(weights) < 0.5
    assert read_ahead(weights) == 1
