"""The disk cache, with the bytes counted at the server and the values compared with the files'."""

import errno
import json
import logging
import multiprocessing
import os
import random
import shutil
import signal
import stat

import numpy as np
import pytest
import torch
from benchmarks import checkpoints
from safetensors.torch import load_file, save

import shardload
from mock_store import BUCKET, Fault, with_environment
from shardload import _engine
from shardload.loader.core.waiting import wait_until
from shardload.loader.storage import cache, fetcher, remote_file
from shardload.loader.storage.remote_file import BLOCK_BYTES
from support import cli

CONFIG = checkpoints.DENSE | {"vocab_size": 2048, "hidden_size": 512, "intermediate_size": 1024}
CONFIG |= {"num_attention_heads": 8, "head_dim": 128, "num_hidden_layers": 2}
ROWS, KEY = 512, "m/model.safetensors"
MATRIX_BYTES = ROWS * 2048 * 4


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_CACHE", str(tmp_path / "kept"))
    monkeypatch.setenv("SHARDLOAD_FETCH_MB", "16")
    cache._warn_once.cache_clear()
    return tmp_path / "kept"


def put(store, key=KEY, seed=0):
    """Every seed gives the same first block, so that only the ETag tells them apart."""
    values = torch.rand(ROWS, 2048, generator=torch.Generator().manual_seed(seed))
    values[:16] = 1
    store.put(key, save({"m": values}))
    return values


def read(store, key=KEY, scheme="s3", rows=(0, ROWS)):
    """The values, and the share of them that was fetched beside the first block."""
    before = store.bytes_sent()
    values = shardload.open_checkpoint(store.address(scheme, key))["m"].narrow(0, *rows).read()
    return values, max(0, store.bytes_sent() - before - BLOCK_BYTES) / MATRIX_BYTES


def assert_reads(store, expected, share, *args, **kwargs):
    values, fetched = read(store, *args, **kwargs)
    assert torch.equal(values, expected)
    assert share is None or fetched == pytest.approx(share, abs=0.035)


def entries(folder):
    return sorted(folder.glob("*/*.blocks"))


def space(folder):
    return sum(path.stat().st_blocks * 512 for path in entries(folder))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    checkpoints.write_checkpoint(path := tmp_path_factory.mktemp("cached") / "dense", CONFIG)
    return path


def times_fetched(store):
    return store.bytes_sent() / sum(map(len, store.objects.values()))


def load(group, model, alone=False):
    options = {"group": shardload.ParallelGroup() if alone else group, "device": "cpu"}
    ours, local = (shardload.from_pretrained(s, **options) for s in (f"s3://{BUCKET}/m", model))
    for got, expected in zip(ours.parameters(), local.parameters(), strict=True):
        assert torch.equal(got, expected)


def test_replicas_share_it_and_another_tp_size_reuses_it(ranks, store, folder, model):
    store.push("m", model)
    variables = store.environment() | {"SHARDLOAD_CACHE": str(folder)}
    ranks.run(2, with_environment, variables, load, model, alone=True)
    assert 0.99 < times_fetched(store) < 1.03
    store.requests.clear()
    ranks.run(3, with_environment, variables, load, model)
    assert times_fetched(store) < 0.02


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_only_the_ranges_that_were_needed_are_kept_and_fetched(store, folder, scheme):
    values = put(store)
    assert_reads(store, values[128:256], 0.25, scheme=scheme, rows=(128, 128))
    assert space(folder) < 0.3 * MATRIX_BYTES
    assert_reads(store, values, 0.75, scheme=scheme)
    assert_reads(store, values, 0, scheme=scheme)


def test_it_is_off_unless_set(store, folder, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_CACHE", "")
    for values in [put(store)] * 2:
        assert_reads(store, values, 1)


def test_a_replaced_object_gives_its_new_values(store, folder):
    for seed, share in (0, 1), (1, 1), (0, 0):
        assert_reads(store, put(store, seed=seed), share)


def test_an_etag_of_date_and_size_is_not_enough(store, folder):
    for seed in 0, 1:
        values = put(store, seed=seed)
        store.etags[KEY] = f'"65920080-{len(store.objects[KEY]):x}"'
        assert_reads(store, values, None, scheme="http")
    assert read(store, scheme="http")[1] < 0.07


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_gateway_may_give_every_file_the_same_etag(store, folder, scheme):
    values = put(store)
    for hour in 1, 2:
        values[17, 0] = hour  # In neither the first block nor a sample.
        store.put(KEY, save({"m": values}))
        store.etags[KEY] = f'"{32 * "0"}-1"'
        store.date = f"Mon, 01 Jan 2024 0{hour}:00:00 GMT"
        assert_reads(store, values, None, scheme=scheme)
    assert read(store, scheme=scheme)[1] < 0.07


def test_a_new_signature_finds_the_same_entry(store, folder):
    values = put(store)
    for signature in "ab":
        address = f"{store.address('http', KEY)}?signature={signature}"
        assert torch.equal(shardload.open_checkpoint(address)["m"].read(), values)
    assert times_fetched(store) < 1.05


def test_nothing_is_kept_without_an_etag(store, folder):
    store.gives_etags = False
    for seed in 0, 1:
        assert_reads(store, put(store, seed=seed), 1, scheme="http")
    assert not entries(folder)


def test_a_caller_without_access_gets_nothing(store, folder):
    assert_reads(store, put(store), 1)
    store.fault = lambda request: Fault(403, "AccessDenied")
    with pytest.raises(shardload.CheckpointError, match="denied"):
        read(store)


def overwrite(path, offset, data):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


DAMAGE = {
    "a bit": lambda p: overwrite(p, 3_000_001, bytes([p.read_bytes()[3_000_001] ^ 1])),
    "a page of zeros": lambda p: overwrite(p, 1 << 20, bytes(4096)),
    "a block in another's place": lambda p: overwrite(
        p, 1 << 20, p.read_bytes()[2 << 20 :][:65536]
    ),
    "a checksum": lambda p: overwrite(p, -100, b"damaged"),
    "all of it": lambda p: p.write_bytes(random.Random(0).randbytes(p.stat().st_size)),
    "cut in half": lambda p: os.truncate(p, p.stat().st_size // 2),
    "cut by a little": lambda p: os.truncate(p, p.stat().st_size - 11),
    "deleted": lambda p: shutil.rmtree(p.parents[1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_fetched_again_and_mended(store, folder, damage):
    assert_reads(store, values := put(store), 1)
    DAMAGE[damage](*entries(folder))
    got, fetched = read(store)
    assert torch.equal(got, values) and fetched > 0.0002
    assert_reads(store, values, 0)


def test_an_entry_of_another_layout_or_version_is_not_believed(store, folder, monkeypatch):
    with monkeypatch.context() as other:
        other.setattr(cache, "_LAYOUT", 0)
        assert_reads(store, put(store), 1)
    (old,) = entries(folder)
    assert_reads(store, put(store), 1)
    assert_reads(store, values := put(store, seed=1), 1)
    for path in set(entries(folder)) - {old}:
        shutil.copyfile(old, path)
    assert_reads(store, values, 1)


def test_a_checksum_notices_any_bit_and_any_swap():
    rng = random.Random(0)
    for size in 1, 31, 32, 33, 4099, BLOCK_BYTES:
        data = np.frombuffer(rng.randbytes(size), np.uint8)
        variants = {data.tobytes(), bytes(size)}
        for _ in range(200):
            flipped, swapped, (a, b) = data.copy(), data.copy(), rng.choices(range(size), k=2)
            flipped[a] ^= 1 << rng.randrange(8)
            swapped[[a, b]] = data[[b, a]]
            variants |= {flipped.tobytes(), swapped.tobytes()}
        addresses = [np.frombuffer(each, np.uint8).ctypes.data for each in variants]
        sums = {_engine.checksums((at, size), seed)[0] for at in addresses for seed in (0, 1)}
        assert len(sums) == 2 * len(variants)


@pytest.mark.parametrize("chunk_bytes", [1000, BLOCK_BYTES + 1])
def test_chunks_and_retries_need_not_end_at_blocks(store, folder, monkeypatch, chunk_bytes):
    monkeypatch.setattr(remote_file, "CHUNK_BYTES", chunk_bytes)
    store.fault = lambda request: Fault(cut_after=300_001) if request.range[0] % 2 == 0 else None
    assert_reads(store, values := put(store), 1, scheme="http")
    assert_reads(store, values, 0, scheme="http")


def test_it_can_be_deleted_during_a_load(store, folder):
    def delete(request):
        if request.range and request.range[0] > 2 << 20:
            shutil.rmtree(folder, ignore_errors=True)

    store.fault = delete
    assert_reads(store, put(store), 1)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_process_that_dies_or_freezes_while_it_fetches(store, folder, monkeypatch, how):
    values = put(store)
    monkeypatch.setattr(remote_file, "CHUNK_BYTES", 50_000)
    monkeypatch.setattr(fetcher, "PATIENCE_SECONDS", 0.1 if how == signal.SIGSTOP else 600)
    store.fault = lambda request: Fault(stall_after=200_000) if request.range[0] else None
    other = multiprocessing.get_context("fork").Process(target=read, args=(store, KEY, "http"))
    other.start()

    def has_written():
        return any(any(path.read_bytes()[-400:]) for path in entries(folder))

    try:
        assert wait_until(lambda: has_written() or not other.is_alive(), 120) and other.is_alive()
        os.kill(other.pid, how)
        store.fault = lambda request: None
        assert_reads(store, values, None, scheme="http")
    finally:
        other.kill()
        other.join()
    assert_reads(store, values, 0, scheme="http")


@pytest.mark.parametrize("call", ["posix_fallocate", "pwrite"])
def test_a_full_disk_costs_only_the_cache(store, folder, monkeypatch, caplog, call):
    real, values = getattr(os, call), put(store)

    def full(descriptor, *arguments):
        if str(folder) in os.readlink(f"/proc/self/fd/{descriptor}") and arguments[1] > 2 << 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, *arguments)

    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "shardload"):
        patch.setattr(os, call, full)
        assert_reads(store, values, None)
    assert caplog.text.count("No space left") == 1
    assert_reads(store, values, None)
    assert_reads(store, values, 0)


def test_the_least_recently_used_goes_first(store, folder, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_CACHE_GB", str(2.5 * MATRIX_BYTES / 1e9))
    values = {name: put(store, f"{name}/model.safetensors", ord(name)) for name in "abc"}
    for name, share in zip("abacab", (1, 1, 0, 1, 0, 1), strict=True):
        assert_reads(store, values[name], share, f"{name}/model.safetensors")
        assert space(folder) <= 2.5 * MATRIX_BYTES


def test_what_cannot_fit_drops_nothing(store, folder, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_CACHE_GB", str(0.5 * MATRIX_BYTES / 1e9))
    small, large = put(store)[128:256], put(store, "n/model.safetensors", 1)
    for share in 0.25, 0:
        assert_reads(store, small, share, rows=(128, 128))
        assert_reads(store, large, 1, "n/model.safetensors")
    done = cli("fetch", store.address("s3", "n"))
    assert done.returncode == 1 and "cannot take all" in done.stderr


def test_a_bad_limit_is_named(store, folder, monkeypatch):
    monkeypatch.setenv("SHARDLOAD_CACHE_GB", "lots")
    put(store)
    with pytest.raises(shardload.CheckpointError, match="SHARDLOAD_CACHE_GB is 'lots'"):
        read(store)


def test_it_is_private_in_a_folder_that_is_not(store, folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert_reads(store, put(store), 1)
    assert [path for path in folder.rglob("*") if path.stat().st_mode & 0o077] == []
    assert stat.S_IMODE(folder.stat().st_mode) == 0o777


@pytest.mark.parametrize("kind", ["file", "link"])
def test_a_folder_that_cannot_be_used_is_a_warning(store, folder, tmp_path, caplog, kind):
    if kind == "file":
        folder.touch()
    else:
        folder.mkdir()
        (folder / f"shardload-{os.geteuid()}").symlink_to(tmp_path)
    with caplog.at_level(logging.WARNING, "shardload"):
        assert_reads(store, put(store), 1)
    assert f"cache at {folder}" in caplog.text and not list(tmp_path.glob("*.blocks"))


def test_after_fetch_no_verb_needs_the_weights_or_the_tokenizer(
    store, folder, model, tmp_path, monkeypatch
):
    address, flag = store.push("m", model), ("--cache", folder)
    store.put("m/vocab.txt", words := random.Random(0).randbytes(1_000_000))
    monkeypatch.setenv("SHARDLOAD_CACHE", "")
    assert "give --cache" in cli("fetch", address).stderr
    assert "needs no cache" in cli("fetch", model, *flag).stderr
    first, second = (json.loads(cli("fetch", address, "--json", *flag).stdout) for _ in range(2))
    assert first["bytes_fetched"] == first["bytes"] == second["bytes"] > 19e6
    assert second["bytes_fetched"] == 0
    for verb in ["load", "--device", "cpu"], ["verify"], ["convert", "--output", tmp_path / "out"]:
        store.requests.clear()
        os.environ["SHARDLOAD_CACHE"] = ""
        assert cli(*verb, address, *flag).returncode == 0 and times_fetched(store) < 0.02
    assert (tmp_path / "out/vocab.txt").read_bytes() == words
    (ours,), (theirs,) = (
        map(load_file, p.glob("*.safetensors")) for p in (tmp_path / "out", model)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
