"""Thread counts under a container's quota, and beside other ranks."""

import os

import pytest

from shardload.loader.engine.reading import reader_threads
from shardload.loader.system import host_cores, host_memory

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Of 64 cores, with these cgroup files."""

    def build(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(host_cores, "_quota", host_cores._quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    return build


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/\n", {}, 64),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "max 100000\n"}, 4),
        ("4:cpu,cpuacct:/docker/1\n", V1 | {"cpu/cpu.cfs_quota_us": "600000\n"}, 6),
        ("4:cpu,cpuacct:/\n", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_quotas(machine, own, files, cores):
    machine(own, files)
    assert host_cores.usable_cores() == cores


def test_the_ranks_of_a_machine_share_its_quota(machine, monkeypatch):
    machine("0::/\n", {"cpu.max": "2400000 100000\n"})
    assert [reader_threads(ranks) for ranks in (1, 4, 32)] == [16, 6, 1]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert reader_threads() == 3
