"""Readers that take one tensor after another, and know nothing of each other."""

import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save

import shardload
from forks import in_children
from shardload.loader.core.waiting import wait_until
from shardload.loader.storage import fetch_buffer, fetcher
from shardload.loader.storage.read_ahead import reading_ahead

SHAPES = [(64, 1024), (1024,), (256, 1024), (16, 1024)] * 12 + [(3500, 1024)]
VALUES = {}
"""30 MB, which is more than all slots. So is the last tensor alone."""


@pytest.fixture
def address(store, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_FETCH_MB", "16")
    monkeypatch.setattr(fetch_buffer, "GRACE_SECONDS", 120)
    generator = torch.Generator().manual_seed(0)
    VALUES.update({f"{n:02}": torch.rand(s, generator=generator) for n, s in enumerate(SHAPES)})
    store.put("m/model.safetensors", save(VALUES))
    yield store.address("http", "m/model.safetensors")
    VALUES.clear()


def times_fetched(store):
    return store.bytes_sent() / len(store.objects["m/model.safetensors"])


def read_slices(address, rank=0, size=1, expected=None, before=lambda name: None):
    """Rows of one tensor, and columns of the next."""
    checkpoint = shardload.open_checkpoint(address)
    torch.set_num_threads(1) if multiprocessing.parent_process() else None
    with reading_ahead([checkpoint[name] for name in VALUES], expected or size):
        for number, (name, values) in enumerate(VALUES.items()):
            before(name)
            dim = number // 2 % values.dim()
            cut = dim, rank * (length := values.shape[dim] // size), length
            got = checkpoint[name].narrow(*cut).read()
            assert (got.numpy() == values.narrow(*cut).numpy()).all()


def test_requests_are_large_and_made_ahead(store, address):
    together = threading.Barrier(8, timeout=30)
    store.fault = lambda r: together.wait() * 0 if 0 < r.range[0] < 8 << 20 else None
    read_slices(address)
    assert sum(r.key == "m/model.safetensors" for r in store.requests) < 35
    assert 0.99 < times_fetched(store) < 1.01


def read_unevenly(address, rank, size):
    rng = random.Random(rank)
    time.sleep(0.3 * (rank == 1))
    read_slices(address, rank, size, before=lambda _: time.sleep(0.05 * (rng.random() < 0.1)))


def test_ranks_that_start_late_and_drift_fetch_each_byte_once(store, address):
    in_children(read_unevenly, *((address, rank, 4) for rank in range(4)))
    assert 0.99 < times_fetched(store) < 1.03


def test_a_rank_that_has_finished_keeps_its_spans_for_one_that_is_late(store, address, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_FETCH_MB", "128")
    for rank in 0, 1:
        read_slices(address, rank, 2)
    assert times_fetched(store) < 1.03
    assert wait_until(lambda: "@shardload-" not in own_sockets(), 60)


def own_sockets():
    links = [entry.path for entry in os.scandir("/proc/self/fd")]
    inodes = {str(os.stat(link).st_ino) for link in links if os.path.exists(link)}
    with open("/proc/net/unix") as table:
        return "".join(line for line in table if line.split()[6] in inodes)


def test_a_rank_that_never_comes_is_not_waited_for_long(store, address, monkeypatch):
    monkeypatch.setattr(fetch_buffer, "GRACE_SECONDS", 0.1)
    read_slices(address, expected=2)
    assert times_fetched(store) < 1.01


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_dies_or_freezes_holds_nobody_for_good(store, address, monkeypatch, how):
    monkeypatch.setattr(fetcher, "PATIENCE_SECONDS", 0.2 if how == signal.SIGSTOP else 600)
    context = multiprocessing.get_context("fork")
    began = context.Event()

    def pause(name):
        if name == "03":
            began.set()
            time.sleep(600)

    other = context.Process(target=read_slices, args=(address, 1, 2, 2, pause))
    other.start()
    try:
        assert began.wait(120)
        read_slices(address, 0, 2, before=lambda name: name == "01" and os.kill(other.pid, how))
    finally:
        other.kill()
        other.join()


@pytest.mark.parametrize("threads", [1, 3])
def test_any_order_gives_the_right_values(store, address, threads):
    checkpoint, names = shardload.open_checkpoint(address), list(VALUES)
    order = random.Random(threads).choices(names, k=40)
    with (
        reading_ahead([checkpoint[name] for name in names[:30] + names[40:]]),
        ThreadPoolExecutor(threads) as pool,
    ):
        for name, got in zip(order, pool.map(lambda n: checkpoint[n].read(), order), strict=True):
            assert torch.equal(got, VALUES[name])


def test_an_order_unlike_the_files_fetches_little_twice(store, address):
    checkpoint, names = shardload.open_checkpoint(address), list(VALUES)
    random.Random(0).shuffle(names)
    with reading_ahead([checkpoint[name] for name in names]):
        for name in names:
            assert torch.equal(checkpoint[name].read(), VALUES[name])
    assert times_fetched(store) < 1.15


def test_it_fills_and_uses_the_disk_cache(store, address, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_CACHE", str(tmp_path))
    in_children(read_slices, (address, 0, 2), (address, 1, 2))
    read_slices(address, 2, 4, expected=1)
    assert times_fetched(store) < 1.03
