"""Loads from a bucket, with the requests and their bytes counted at the server."""

import itertools
import os
import signal
import threading
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from benchmarks import checkpoints
from safetensors.torch import load_file, save_file

import shardload
from fake_cuda import FakeCuda
from foreign_engine import Engine, expected_shard
from mock_store import BUCKET, Fault, with_environment
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import FLOAT32
from shardload.loader.core.values import Stored
from shardload.loader.storage import fetch_budget, fetch_buffer
from shardload.loader.storage.fetch_budget import FETCH_VARIABLE, FetchBudget
from shardload.loader.storage.read_context import ReadContext
from shardload.loader.storage.remote_file import BLOCK_BYTES
from shardload.loader.transfer.cpu import CpuTransfer
from shardload.loader.transfer.moving import move, move_fetched
from support import cli, tiny_model

CONFIG = checkpoints.DENSE | {"vocab_size": 2048, "hidden_size": 512, "intermediate_size": 1024}
CONFIG |= {"num_attention_heads": 8, "head_dim": 128, "num_hidden_layers": 3}
SMALL = {FETCH_VARIABLE: "16"}
"""The model has 26 MB, so every slot is used more than once."""
BUDGET = FetchBudget.of(16_000_000)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("fetched")
    checkpoints.write_checkpoint(root / "dense", CONFIG)
    checkpoints.write_checkpoint(root / "next", CONFIG, seed=1)
    checkpoints.write_checkpoint(root / "fp8", CONFIG | checkpoints.FP8)
    checkpoints.write_lora(root / "lora", CONFIG)
    return root


@pytest.fixture
def push(store, folders, monkeypatch):
    monkeypatch.setenv(FETCH_VARIABLE, SMALL[FETCH_VARIABLE])
    return lambda name: store.push(name, folders / name)


def for_weights(request):
    return (
        request.key.endswith(".safetensors") and request.range is not None and request.range[0] > 0
    )


def times_fetched(store):
    """Of the weights. Every rank also reads the first block of each file, for its header."""
    size = sum(len(data) for key, data in store.objects.items() if key.endswith(".safetensors"))
    return sum(request.sent for request in store.requests if for_weights(request)) / size


def shared_memory():
    links = [path.readlink() for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
    lines = *map(str, links), *Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "shardload-spans" in line]


def assert_same(model, expected):
    tokens = torch.arange(0, 2048, 128)
    assert torch.equal(model(tokens), expected(tokens))
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert type(ours) is not torch.nn.Parameter or torch.equal(ours, theirs)


def load_both(group, folders, name, adapters=(), patches=None, slow=None, **options):
    """Compares the bucket with the folder, and says what this rank fetched."""
    rank = group.rank if group else 0
    options |= {"group": group, "device": "cpu"}
    with ExitStack() as stack:
        for target, values in (patches or {}).items():
            if values[rank]:
                stack.enter_context(mock.patch(target, side_effect=values[rank]))
        model = shardload.from_pretrained(
            f"s3://{BUCKET}/{name}",
            adapters=[f"s3://{BUCKET}/{adapter}" for adapter in adapters],
            progress=lambda *_: time.sleep(0.02 * (rank == slow)),
            **options,
        )
    assert not shared_memory()
    adapters = [folders / adapter for adapter in adapters]
    assert_same(model, shardload.from_pretrained(folders / name, adapters=adapters, **options))
    return model.load_report.backends["fetched"]


def on_ranks(ranks, size, store, function, *args, **kwargs):
    environment = store.environment() | SMALL
    return ranks.run(size, with_environment, environment, function, *args, **kwargs)


def test_one_rank_fetches_in_large_ranges_that_span_tensors(store, folders, push, monkeypatch):
    push("dense")
    monkeypatch.delenv(FETCH_VARIABLE)
    load_both(None, folders, "dense")
    sizes = sorted(request.sent for request in store.requests if for_weights(request))
    assert (
        sizes[1:] == [(8 << 20) - BLOCK_BYTES, 8 << 20, 8 << 20]
        and 0.99 < times_fetched(store) <= 1
    )


def test_every_slot_is_fetched_at_once_and_none_before_it_is_free(store, folders, push):
    address, first = push("dense"), threading.Barrier(BUDGET.slots, timeout=120)
    asked, seen = [], []

    def hold_the_first(request):
        if for_weights(request):
            asked.append(request)
            if request.range[0] < BUDGET.slots * BUDGET.span_bytes:
                first.wait()

    def progress(done, total):
        seen.append(sum(stop - start for start, stop in (r.range for r in asked)) - done)

    store.fault = hold_the_first
    shardload.from_pretrained(address, device="cpu", progress=progress)
    assert not first.broken and max(seen) <= BUDGET.slots * BUDGET.span_bytes


@pytest.mark.parametrize(
    ("size", "name", "options"),
    [
        (4, "dense", {"slow": 2}),
        (3, "dense", {"adapters": ["lora"], "dtype": torch.float32}),
        (4, "fp8", {"adapters": ["lora"]}),
        (2, "fp8", {"quantized": "packed"}),
    ],
)
def test_the_ranks_of_a_host_fetch_each_byte_once(ranks, store, folders, push, size, name, options):
    for each in name, *options.get("adapters", ()):
        push(each)
    for summary in on_ranks(ranks, size, store, load_both, folders, name, **options):
        assert summary.endswith(f"shared among {size} ranks")
    assert 0.99 < times_fetched(store) < 1.1


def load_as_rank(rank, folders):
    return load_both(shardload.ParallelGroup.from_env("cpu"), folders, "dense")


def test_eight_ranks_fetch_each_byte_once(job, store, folders, push):
    push("dense")
    for summary in job(8, load_as_rank, folders, **store.environment(), **SMALL):
        assert summary.endswith("shared among 8 ranks")
    assert 0.99 < times_fetched(store) < 1.1


@pytest.mark.parametrize(
    ("patches", "shared"),
    [
        ({f"{fetch_buffer.__name__}._join": [None, TimeoutError, None]}, [True, False, True]),
        ({f"{fetch_buffer.__name__}._require_same_user": [PermissionError] * 3}, [False] * 3),
        ({f"{fetch_buffer.__name__}.memory_file": [PermissionError] * 3}, [False] * 3),
    ],
)
def test_ranks_that_cannot_share_fetch_their_own(ranks, store, folders, push, patches, shared):
    push("dense")
    environment = store.environment() | {FETCH_VARIABLE: "64"}
    found = ranks.run(3, with_environment, environment, load_both, folders, "dense", (), patches)
    assert ["shared" in summary for summary in found] == shared


def reload_next(group, folders):
    options = {"group": group, "device": "cpu"}
    model = shardload.from_pretrained(folders / "dense", **options)
    shardload.reload(model, f"s3://{BUCKET}/next")
    assert_same(model, shardload.from_pretrained(folders / "next", **options))


def test_a_reload_shares_too(ranks, store, folders, push):
    push("next")
    on_ranks(ranks, 4, store, reload_next, folders)
    assert 0.99 < times_fetched(store) < 1.1


def load_from_either(group, folders):
    sources = [f"s3://{BUCKET}/dense", folders / "dense"]
    with mock.patch("shardload.loader.ranks.checks.fingerprint", return_value=""):
        models = [
            shardload.from_pretrained(source, group=group, device="cpu")
            for source in (sources[group.rank == 0], sources[1])
        ]
    assert_same(*models)


def test_a_rank_that_needs_nothing_remote_holds_nobody_up(ranks, store, folders, push):
    push("dense")
    on_ranks(ranks, 3, store, load_from_either, folders)
    assert times_fetched(store) < 1


@pytest.mark.parametrize("name", ["dense", "fp8"])
def test_through_the_ring(store, folders, push, name):
    options = {"device": "cpu", "dtype": torch.float32}
    with FakeCuda(1 << 20):
        model = shardload.from_pretrained(push(name), **options)
    assert "ring" in model.load_report.backends["transfer"] and times_fetched(store) < 1.1
    assert_same(model, shardload.from_pretrained(folders / name, **options))


@pytest.fixture
def matrix(store, tmp_path, push):
    """Larger than all slots together."""
    values = torch.arange(2048 * 2048, dtype=torch.float32).view(2048, 2048)
    save_file({"m": values}, tmp_path / "model.safetensors")
    return values, shardload.open_checkpoint(store.push("matrix", tmp_path))["m"]


def test_a_large_transposed_view_is_cut_along_the_file(store, matrix):
    values, lazy = matrix
    assert torch.equal(lazy.permute((1, 0)).narrow(0, 5, 1000).read(), values.T[5:1005])
    assert times_fetched(store) <= 1


def test_what_no_slot_can_take_is_fetched_by_the_engine(store, matrix, monkeypatch):
    values, lazy = matrix
    monkeypatch.setattr(fetch_budget, "_MOST_SLOTS", 1)
    rows = [Stored(lazy.file, lazy.offset + 4 * n, (256,), (2048,), FLOAT32) for n in range(3)]
    target = torch.empty(3, 256)
    monkeypatch.setattr("shardload.loader.transfer.moving._cut", lambda part, _: [part])
    move([Copy("m", row, target, (n, 0)) for n, row in enumerate(rows)])
    assert torch.equal(target, values[:256, :3].T)


def fail_to_load(group, interrupted=None):
    def progress(*_):
        if group.rank == interrupted and shared_memory():
            signal.raise_signal(signal.SIGINT)

    try:
        shardload.from_pretrained(f"s3://{BUCKET}/dense", group=group, progress=progress)
    except (KeyboardInterrupt, shardload.CheckpointError) as error:
        left = [thread.name for thread in threading.enumerate() if thread.name.startswith("fetch")]
        return repr(error), shared_memory() + left


def stall(request):
    return Fault(stall_after=BLOCK_BYTES) if for_weights(request) else None


def test_ctrl_c_ends_stalled_fetches_on_all_ranks(ranks, store, push):
    push("dense")
    store.fault = stall
    for message, left in on_ranks(ranks, 3, store, fail_to_load, interrupted=1):
        assert "KeyboardInterrupt" in message and not left


def test_the_failure_of_one_fetch_reaches_all_ranks(ranks, store, push):
    push("dense")
    store.fault = lambda r: Fault(412) if for_weights(r) and r.range[0] > 20e6 else None
    for message, left in on_ranks(ranks, 3, store, fail_to_load):
        assert "was replaced or deleted" in message and not left


def die_while_fetching(rank):
    def progress(*_):
        if rank == 1 and shared_memory():
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(shardload.CheckpointError) as caught:
        shardload.from_pretrained(f"s3://{BUCKET}/dense", device="cpu", progress=progress)
    return str(caught.value), shared_memory()


def test_a_killed_rank_ends_the_load_and_leaves_no_shared_memory(job, store, push):
    push("dense")
    for message, left in job(3, die_while_fetching, **store.environment(), **SMALL):
        assert message.startswith("rank 1 is gone") and not left


def meeting_of(count, store):
    """Holds requests back until `count` are in flight. Reading one after another breaks it."""
    barrier, arrivals = threading.Barrier(count, timeout=30), itertools.count()

    def wait(request):
        is_span = for_weights(request) and len(range(*request.range)) > BUDGET.span_bytes // 2
        if is_span and next(arrivals) < count:
            barrier.wait()

    store.fault = wait
    return barrier


@pytest.mark.parametrize("verb", ["convert", "merge"])
def test_writing_fetches_ahead(store, folders, push, tmp_path, verb):
    address, barrier = push("dense"), meeting_of(8, store)
    adapter = ["--adapter", folders / "lora"] if verb == "merge" else []
    for source, output in (address, tmp_path / "ours"), (folders / "dense", tmp_path / "local"):
        assert cli(verb, source, *adapter, "--output", output).returncode == 0
    assert not barrier.broken and times_fetched(store) < (2.2 if adapter else 1.1)
    (ours,), (local,) = (tmp_path.glob(f"{name}/*.safetensors") for name in ("ours", "local"))
    assert ours.read_bytes() == local.read_bytes()


def test_other_loaders_fetch_ahead(store, push, tmp_path):
    settings = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 1}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
    reference = tiny_model("qwen2", **settings, head_dim=64, tie_word_embeddings=False)
    reference.save_pretrained(tmp_path)
    model, barrier = Engine(reference.config, 1, 2), meeting_of(8, store)
    shardload.load_model(model, store.push("run", tmp_path))
    for name, expected in expected_shard(reference.state_dict(), 1, 2).items():
        assert torch.equal(model.state_dict()[name], expected)
    assert not barrier.broken and times_fetched(store) < 1.1


def load_unrelated(group, folder, config):
    """The ranks of the pool serve as two plain processes."""
    model, alone = Engine(config, group.rank, 2), shardload.ParallelGroup()
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"),
        mock.patch.object(fetch_buffer, "GRACE_SECONDS", 120),
    ):
        shardload.load_model(model, f"s3://{BUCKET}/run", group=alone)
    weights = load_file(folder / "model.safetensors")
    for name, expected in expected_shard(weights, group.rank, 2).items():
        assert torch.equal(model.state_dict()[name], expected)


def test_other_loaders_share_with_no_group(ranks, store, tmp_path):
    settings = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64}
    reference = tiny_model("qwen2", **settings, head_dim=64, tie_word_embeddings=False)
    reference.save_pretrained(tmp_path)
    store.push("run", tmp_path)
    on_ranks(ranks, 2, store, load_unrelated, tmp_path, reference.config)
    assert 0.99 < times_fetched(store) < 1.1


def test_an_interrupted_job_reads_no_memory_that_is_gone(matrix):
    values, lazy = matrix
    reading, target = ReadContext(), torch.empty_like(values)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(RuntimeError, match="has stopped"), CpuTransfer(reading, int) as lasting:
        with mock.patch.object(lasting, "wait", interrupt), pytest.raises(KeyboardInterrupt):
            move_fetched(
                [Copy.whole("m", lazy, target)], lambda _: nullcontext(lasting), reading, int
            )
        lasting.start([Copy.whole("m", lazy, target)])


def test_verify_fetches_ahead(store, push):
    address, barrier = push("dense"), meeting_of(8, store)
    assert cli("verify", address).returncode == 0
    assert not barrier.broken and 0.99 < times_fetched(store) < 1.1
