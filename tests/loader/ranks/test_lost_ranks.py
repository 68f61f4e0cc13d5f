"""Real processes with no launcher, of which one dies, freezes, is slow or is started again."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import shardload
from rank_pool import TIMEOUT_SECONDS, forking_context
from shardload.loader.core.waiting import in_parallel, polling
from shardload.loader.ranks import heartbeat
from shardload.loader.ranks.agreement import Agreement
from support import assert_close, cli, our_logits, reference_logits

NAME = "someone/tiny"


def die():
    signal.raise_signal(signal.SIGKILL)


def die_before_the_load(rank, source):
    dist.init_process_group("gloo")
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)  # The others may still be in the barrier.
        die()
    return our_logits(None, source)


def stop_in_the_move(rank, source, number):
    progress = (lambda *_: signal.raise_signal(number)) if rank == 1 else None
    return our_logits(None, source, progress=progress)


@pytest.mark.parametrize(("size", "restarts"), [(3, 0), (2, 1)])
def test_a_rank_that_dies_before_the_load_is_named(job, llama, size, restarts):
    for message in job(size, die_before_the_load, llama, TORCHELASTIC_MAX_RESTARTS=restarts):
        assert message.startswith("rank 1 is gone: its process has ended")


def test_a_rank_that_dies_in_the_load_is_named(job, llama):
    for message in job(3, stop_in_the_move, llama, signal.SIGKILL):
        assert message.startswith("rank 1 is gone: its process has ended")


def test_a_rank_that_falls_silent_is_named(job, llama):
    (message,) = job(2, stop_in_the_move, llama, signal.SIGSTOP, SHARDLOAD_SILENCE_SECONDS=2)
    assert message.startswith("rank 1 is gone: it has given no sign of life for 2 s")


def hold_a_store(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    time.sleep(TIMEOUT_SECONDS)


def test_a_frozen_store_of_the_callers_is_named(monkeypatch):
    monkeypatch.setattr(heartbeat, "silence_seconds", lambda: 0.5)
    ours, theirs = multiprocessing.Pipe()
    (holder := forking_context().Process(target=hold_a_store, args=(theirs,))).start()
    try:
        second = SimpleNamespace(rank=1, size=2, store=dist.TCPStore("127.0.0.1", ours.recv()))
        with (
            pytest.raises(shardload.CheckpointError, match=r"store at '127\.0\.0\.1', so rank 0"),
            Agreement(second) as agreement,
        ):
            os.kill(holder.pid, signal.SIGSTOP)
            agreement.exchange()
        assert holder.is_alive()
    finally:
        holder.kill()
        holder.join()


def dawdle(rank, source):
    """Each pause is twice the silence that is allowed."""
    group = shardload.ParallelGroup.from_env("cpu")
    heartbeat.silence_seconds = lambda: 1
    time.sleep(2 * (rank == 1))
    pauses = [2 * (rank == 1)]
    return our_logits(group, source, progress=lambda *_: pauses and time.sleep(pauses.pop()))


def test_a_rank_that_is_late_and_slow_is_waited_for(job, llama, llama_reference):
    (logits,) = job(2, dawdle, llama)
    assert_close(torch.tensor(logits), reference_logits(llama_reference))


def hold_the_gil(rank, source, busy):
    """As native code does, for twice the silence that is allowed."""
    heartbeat.silence_seconds = lambda: 1
    pauses = [2] * (rank == busy)
    sleep = ctypes.PyDLL(None).sleep
    return our_logits(None, source, progress=lambda *_: pauses and sleep(pauses.pop()))


@pytest.mark.parametrize("busy", [0, 1])
def test_a_rank_that_holds_the_gil_is_waited_for(job, llama, llama_reference, busy):
    (logits,) = job(2, hold_the_gil, llama, busy)
    assert_close(torch.tensor(logits), reference_logits(llama_reference))


def load_from_the_hub(rank, url, cache, as_command):
    from huggingface_hub import constants

    constants.ENDPOINT, constants.HF_HUB_OFFLINE = url, False
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = str(cache / str(rank)), True
    if as_command:
        return cli("load", NAME, "--device=cpu").stderr.removeprefix("error: ")
    return our_logits(None, NAME)


@pytest.mark.parametrize("as_command", [False, True])
def test_a_download_does_not_delay_the_news_or_the_exit(
    job, hub, cache, llama_reference, tmp_path, as_command
):
    llama_reference.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    hub.push(NAME, tmp_path / "shards")
    over = threading.Event()

    def stall(name):
        if name.endswith(".safetensors"):
            job.processes[1].kill()
            over.wait(TIMEOUT_SECONDS)

    hub.before_download = stall
    try:
        (message,) = job(2, load_from_the_hub, hub.url, cache, as_command, no_proxy="127.0.0.1")
        job.processes[0].join(TIMEOUT_SECONDS)
        assert message.startswith("rank 1 is gone") and job.processes[0].exitcode == 0
        assert not list(cache.rglob("*.safetensors"))
    finally:
        over.set()


def test_an_interruption_begins_no_further_work():
    begun, over = [], threading.Event()

    def poll():
        if len(begun) == 2:
            raise KeyError

    with pytest.raises(KeyError), polling(poll):
        in_parallel(lambda item: (begun.append(item), over.wait()), range(9), 2)
    over.set()
    assert in_parallel(str, range(9), 2) == list("012345678") and sorted(begun) == [0, 1]


def load_plainly(rank, source):
    return our_logits(None, source)


def test_a_second_attempt_loads_though_machines_count_restarts_differently(
    job, llama, llama_reference
):
    job(2, die_in_second_load, llama, TORCHELASTIC_MAX_RESTARTS=1)
    (logits,) = job(2, load_plainly, llama, restarts=(0, 1), TORCHELASTIC_MAX_RESTARTS=1)
    assert_close(torch.tensor(logits), reference_logits(llama_reference))


def die_in_second_load(rank, source):
    our_logits(None, source)
    return stop_in_the_move(rank, source, signal.SIGKILL)


RESTARTED = """
import os, sys, shardload
dies = (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0")
shardload.from_pretrained(sys.argv[1], device="cpu", progress=lambda *_: dies and os._exit(1))
os.write(1, f"loaded in attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}\\n".encode())
"""


def test_torchrun_starts_the_ranks_again(llama, tmp_path):
    (tmp_path / "script.py").write_text(RESTARTED)
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *flags,
        f"--master-port={free_port()}",
    ]
    output = subprocess.check_output([*command, tmp_path / "script.py", llama], timeout=600)
    assert output.decode().splitlines() == ["loaded in attempt 1"] * 2


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def keys_after_reloads(group, source, broken):
    model, counts = shardload.from_pretrained(source, group=group, device="cpu"), []
    for _ in range(3):
        shardload.reload(model, source, force=True)
        with pytest.raises(shardload.CheckpointError):
            shardload.reload(model, broken if group.rank else source)
        group.all_reduce(torch.ones(1))
        counts.append(group.store.num_keys())
        group.all_reduce(torch.ones(1))
    return counts


def test_reloads_leave_no_keys_in_the_store(ranks, llama, tmp_path):
    for counts in ranks.run(2, keys_after_reloads, llama, tmp_path / "missing"):
        assert len(set(counts)) == 1


def leave_early(group):
    with Agreement(group) as agreed:
        if group.rank == 0:
            agreed.exchange()


def test_a_rank_that_makes_another_call_is_not_waited_for(ranks):
    first, second = ranks.attempt(2, leave_early)
    assert "all must make the same calls" in str(first) and second is None
