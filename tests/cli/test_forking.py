"""The launcher of `--tp`."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

# Stands between the command line and its ranks, and reports on both.
SPY = """
import json, os, sys
from shardload import cli
from shardload.loader.storage.prefetch import Prefetch

def report(**facts):
    os.write(1, json.dumps(facts).encode() + b"\\n")

def profile(frame, event, _):
    name = frame.f_code.co_name
    if name in ("is_available", "_lazy_init") and frame.f_globals["__name__"] == "torch.cuda":
        report(cuda=name)

def add_checkpoint(*arguments, original=Prefetch.add_checkpoint):
    report(read_ahead_before_torch="torch" not in sys.modules)
    return original(*arguments)

def rank():
    import torch
    report(threads=torch.get_num_threads())

Prefetch.add_checkpoint, main, cli.main = add_checkpoint, cli.main, rank
os.sched_getaffinity = lambda _: {0}
os.register_at_fork(
    after_in_parent=lambda: report(threads_at_fork=len(os.listdir("/proc/self/task"))),
    after_in_child=lambda: sys.setprofile(None),
)
sys.setprofile(profile)
main()
"""

# Runs one job for each line of its input, which saves importing torch for each.
JOBS = """
import os, signal, sys, time
from shardload.cli.forking import run_forked

def rank():
    if os.environ["RANK"] == "1":
        exec(line)
    time.sleep(300)

for line in sys.stdin:
    print(run_forked(rank, 2), flush=True)
"""


# Rank 1 is killed once it has loaded, while the others are in a collective with it.
# The machine has no room for temporary files or semaphores.
KILLED = """
import _multiprocessing, errno, signal, tempfile
from shardload import cli
from shardload.parallel.group import ParallelGroup

def all_reduce(group, tensor, original=ParallelGroup.all_reduce):
    if group.rank == 1:
        signal.raise_signal(signal.SIGKILL)
    return original(group, tensor)

class FullSemLock(_multiprocessing.SemLock):
    def __new__(cls, *arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

ParallelGroup.all_reduce, _multiprocessing.SemLock = all_reduce, FullSemLock
tempfile.tempdir, tempfile._candidate_tempdir_list = None, list
cli.main()
"""


def test_a_killed_rank_gives_one_message(llama):
    command = [sys.executable, "-c", KILLED, "generate", llama, "--tp", "3", "--token-ids", "1,2"]
    result = subprocess.run([*command, "--device=cpu"], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (1, "error: rank 1 was killed by SIGKILL\n")


def test_the_launcher_reads_ahead_and_forks_with_one_thread_and_no_cuda(llama):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", SPY, "load", llama, "--tp", "2"]
    lines = subprocess.check_output(command, env=environment, timeout=300).splitlines()
    assert sorted(fact for line in lines for fact in json.loads(line).items()) == [
        ("read_ahead_before_torch", True),
        *[("threads", 1)] * 2,
        *[("threads_at_fork", 1)] * 2,
    ]


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    log = tmp_path_factory.mktemp("launcher") / "log"
    command, pipe = [sys.executable, "-c", JOBS], subprocess.PIPE
    with (
        log.open("a") as errors,
        psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, bufsize=1) as job,
    ):
        job.log = log
        yield job


def start(launcher, code):
    launcher.log.write_text("")
    print(code, file=launcher.stdin)


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("sys.exit(3)", 3, ""),
        ("1 / 0", 1, "ZeroDivisionError: division by zero"),
        ("signal.raise_signal(signal.SIGKILL)", 1, "error: rank 1 was killed by SIGKILL"),
    ],
)
def test_one_failing_rank_ends_the_job(launcher, code, status, message):
    start(launcher, code)
    assert int(launcher.stdout.readline()) == status
    assert launcher.log.read_text().splitlines()[-1:] == message.splitlines()
    assert not launcher.children()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_store_is_on_loopback_and_a_signal_ends_the_job_quietly(launcher, number):
    start(launcher, "print('running', flush=True)")
    assert launcher.stdout.readline() == "running\n"
    sockets = launcher.net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    launcher.send_signal(number)
    assert int(launcher.stdout.readline()) == 128 + number
    assert not launcher.log.read_text() and not launcher.children()


WAITS_FOR_THE_STORE = """
import torch.distributed as dist
from shardload.loader.ranks.connections import answered_within
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
print("connected", flush=True)
while "stopped" not in open(f"/proc/{os.getppid()}/status").read(): time.sleep(0.01)
with answered_within(0.5, store): print("asks", flush=True); store.add("key", 1)
sys.exit(7)
"""


def test_ranks_wait_for_a_launcher_that_ctrl_z_has_stopped(launcher):
    start(launcher, f"exec({WAITS_FOR_THE_STORE!r})")
    assert launcher.stdout.readline() == "connected\n"
    launcher.suspend()
    try:
        assert launcher.stdout.readline() == "asks\n"
        time.sleep(1)
    finally:
        launcher.resume()
    assert int(launcher.stdout.readline()) == 7


def test_a_second_signal_kills_ranks_that_drain(launcher):
    start(launcher, "signal.signal(15, lambda *_: print('drains', flush=True)); print(flush=True)")
    launcher.stdout.readline()
    launcher.terminate()
    assert launcher.stdout.readline() == "drains\n"
    launcher.terminate()
    assert int(launcher.stdout.readline()) == 128 + signal.SIGTERM and not launcher.children()
