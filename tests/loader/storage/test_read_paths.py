"""Which path reads a range, and that every path gives the same values."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import shardload
from fake_cuda import FakeCuda
from rank_pool import TIMEOUT_SECONDS
from shardload import CheckpointError, ParallelGroup, _engine
from shardload.loader.core import trace
from shardload.loader.core.copies import Copy
from shardload.loader.core.files import READ_PATH_VARIABLE
from shardload.loader.core.waiting import wait_until
from shardload.loader.storage import prefetch, read_context
from shardload.loader.storage.prefetch import Prefetch
from shardload.loader.transfer.moving import move, read_tensor
from shardload.parallel import RowParallelLinear

ROWS, COLUMNS = 4096, 2048


def whole():
    return torch.arange(ROWS * COLUMNS).float().view(ROWS, COLUMNS)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("paths") / "model.safetensors"
    save_file({"weight": whole()}, path)
    return path


def read_path(group, path):
    layer = RowParallelLinear(COLUMNS, ROWS, group=group, device="cpu")
    report = shardload.load_model(layer, path)
    assert torch.equal(layer.weight, whole().chunk(group.size, dim=1)[group.rank])
    return report.backends["read path"]


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        size = path.stat().st_size
        if _engine.is_cached(file.fileno(), size, size // 2):
            pytest.skip("this file system keeps its files in memory")


def test_a_cold_start_warms_the_cache(weights):
    evict(weights)
    assert "direct" not in read_path(ParallelGroup(), weights)
    assert read_path(ParallelGroup(), weights) == "cached 100%"


def too_large_for_the_cache(path):
    with mock.patch.object(prefetch, "available_bytes", return_value=path.stat().st_size):
        return read_path(ParallelGroup(), path)


def one_rank_of_four(path):
    return read_path(ParallelGroup(0, 4), path)


def to_a_ring(path):
    target, alone = torch.empty(ROWS, COLUMNS), read_context.ReadContext(alone=True)
    with FakeCuda(size=64 << 20):
        move(
            [Copy.whole("weight", shardload.open_checkpoint(path)["weight"], target)], reading=alone
        )
    assert torch.equal(target, whole())
    return alone.summary()


@pytest.mark.parametrize("load", [too_large_for_the_cache, one_rank_of_four, to_a_ring])
def test_a_cold_start_reads_directly_and_restarts_warm_the_cache(weights, load):
    evict(weights)
    first, second, third = (load(weights) for _ in range(3))
    assert first.startswith("direct")
    assert "map" in second and "direct" not in second
    assert third == "cached 100%"


def bytes_from_the_disk():
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])


def count_reads(group, path):
    before = bytes_from_the_disk()
    return read_path(group, path), bytes_from_the_disk() - before


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_on_one_machine_read_each_byte_once(ranks, weights, size):
    ranks.run(size, read_path, weights)  # The imports.
    evict(weights)
    paths, counts = zip(*ranks.run(size, count_reads, weights), strict=True)
    assert not any("direct" in path for path in paths)
    assert sum(counts) == pytest.approx(weights.stat().st_size, rel=0.05)
    assert read_path(ParallelGroup(), weights) == "cached 100%"


def test_the_disk_works_while_the_plan_is_made(weights):
    def adapt_checkpoint(checkpoint):
        assert wait_until(lambda: cached_share(weights) == 1, TIMEOUT_SECONDS)
        return checkpoint

    layer = RowParallelLinear(COLUMNS, ROWS, group=ParallelGroup(), device="cpu")
    layer.adapt_checkpoint = adapt_checkpoint
    evict(weights)
    assert shardload.load_model(layer, weights).backends["read path"] == "cached 100%"
    assert torch.equal(layer.weight, whole())


@pytest.mark.parametrize(("has_spare", "is_fuse"), [(False, False), (True, False), (False, True)])
def test_the_prefetch_stops_where_it_would_read_in_vain(tmp_path, monkeypatch, has_spare, is_fuse):
    if is_fuse:
        monkeypatch.setattr(_engine, "has_slow_faults", lambda _: True)
    tensors = {"weight": torch.ones(512, 512), "spare": torch.ones(512 * has_spare, 512)}
    save_file(tensors, path := tmp_path / "model.safetensors")
    layer, stopped = torch.nn.Linear(512, 512, bias=False), []
    layer.adapt_checkpoint = lambda checkpoint: checkpoint.ignore("spare")
    evict(path)
    with mock.patch.object(Prefetch, "stop", autospec=True, side_effect=Prefetch.stop) as stop:
        shardload.load_model(layer, path, progress=lambda *_: stopped.append(stop.called))
    assert set(stopped) == {has_spare or is_fuse} and stop.called


def test_threads_that_wait_for_the_disk_leave_cached_bytes_to_the_others(weights):
    evict(weights)
    with open(weights, "rb") as file:
        file.read(weights.stat().st_size // 2)
    value, one_core = (
        shardload.open_checkpoint(weights)["weight"],
        read_context.ReadContext(threads=1),
    )
    with trace.recording() as events:
        assert torch.equal(read_tensor(value, reading=one_core), whole())
    copies = sorted((start, end) for name, _, start, end in events if name == "read (cached)")
    assert len(copies) >= 4 and "map" in one_core.summary()
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(copies))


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
    environment = {
        "LD_PRELOAD": str(shim),
        "SHIM_LOG": str(log),
        "PYTHONPATH": os.pathsep.join([str(tests), *sys.path]),
    }
    command = [sys.executable, "-c", UNDER_THE_SHIM, weights, *cases]
    evict(weights)
    paths, cached = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert {paths[case] for case in cases if case != "short direct"} == {"read 100%"}
    # The slice is 4,096 runs of 2 KiB across 32 MiB: eight spans, and a few reads of the header.
    requests = log.read_text().split()
    assert 8 <= requests.count("read") <= 16
    assert requests.count("map") <= 1  # To look for the mark of an earlier load; it is not read.
    assert cached == 1 and Path(f"{log}-ahead").read_text().count("read") <= 16


def cached_share(path):
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        offsets = range(0, size, 1 << 16)
        cached = sum(_engine.is_cached(file.fileno(), size, at) for at in offsets)
    return cached / len(offsets)


def read_ahead(path):
    """How much of the file is cached afterwards."""
    with Prefetch().add_checkpoint(shardload.open_checkpoint(path)) as ahead:
        if ahead._job:
            ahead._job.wait()
    # The shim would slow the count to over a second, in which the kernel may drop idle pages.
    os.environ.pop("SHIM_MODE", None)
    return cached_share(path)


def test_reading_ahead_fills_the_cache_unless_a_path_is_forced(weights, monkeypatch):
    evict(weights)
    with monkeypatch.context() as forced:
        forced.setenv(READ_PATH_VARIABLE, "direct")
        assert read_ahead(weights) < 0.5
    assert read_ahead(weights) == 1


@pytest.mark.parametrize("is_running", [False, True])
def test_a_prefetch_leaves_errors_to_the_load(weights, tmp_path, is_running):
    evict(path := shutil.copy(weights, tmp_path / "model.safetensors"))
    value = shardload.open_checkpoint(path)["weight"]
    with Prefetch() as ahead:
        if is_running:
            ahead.add_following(value.narrow(0, 0, 1))
        os.truncate(path, 4096)
        for rows in (1, ROWS // 2):
            ahead.add_following(value.narrow(0, 0, rows))
    with pytest.raises(CheckpointError, match="changed"):
        read_tensor(value)
