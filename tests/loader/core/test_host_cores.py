"""Thread counts under a container's quota, and beside other ranks."""

import os

import pytest

from shardload.loader.core import host
from shardload.loader.storage.read_context import reader_threads

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Of 64 cores, with these cgroup files."""

    def build(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(host, "_quota", host._quota.__wrapped__)
    monkeypatch.setattr(host, "_container_cores", host._container_cores.__wrapped__)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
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
    assert host.usable_cores() == cores


def test_the_ranks_of_a_machine_share_its_quota(machine, monkeypatch):
    machine("0::/\n", {"cpu.max": "2400000 100000\n"})
    assert [reader_threads(ranks) for ranks in (1, 4, 32)] == [16, 6, 1]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert reader_threads() == 3


@pytest.mark.parametrize(
    ("own", "files", "bound_to", "threads"),
    [
        ("0::/\n", {}, 8, 8),
        ("0::/\n", {}, 3, 3),
        ("0::/\n", {}, 32, 8),  # Four ranks on each socket.
        ("0::/\n", {"cpu.max": "1600000 100000\n"}, 8, 2),
        ("0::/a\n", {"a/cpuset.cpus.effective": "0-14,16,32-47\n"}, 32, 4),
        ("3:cpuset:/\n", {"cpuset/cpuset.effective_cpus": "0-15\n"}, 16, 2),
    ],
)
def test_a_rank_that_is_bound_keeps_its_cores(machine, monkeypatch, own, files, bound_to, threads):
    machine(own, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(bound_to)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert reader_threads() == threads
