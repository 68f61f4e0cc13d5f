"""Users' scripts that end in different ways, each on two real ranks.

`python exit_scripts.py MODEL FOLDER` imports torch once, forks the ranks of every script, and
prints their exit statuses. A rank leaves through Python's whole shutdown, as a script does.
"""

import atexit
import gc
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

MODEL, FOLDER = sys.argv[1], Path(sys.argv[2])
facts = {}
kept = []
"""The script's globals."""


def gloo_workers():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    return names.count("pt_gloo_runloop\n")


@atexit.register  # Before shardload is imported, so it runs after its hooks.
def record_facts():
    if "RANK" in os.environ:
        facts["workers"] = gloo_workers()
        (FOLDER / f"{script.__name__}-{os.environ['RANK']}").write_text(json.dumps(facts))


import shardload.parallel.pretrained  # noqa: E402


def answer():
    kept.append(model := shardload.from_pretrained(MODEL, device="cpu"))
    shardload.generate(model, [1, 2, 3], max_tokens=2)
    facts["workers before"] = gloo_workers()
    return model.parallel_group


def keep_a_worker_in_python(group):
    """Stretch the moment in which a worker still needs the GIL, though its collective is done."""

    def busy(_):
        facts["worker"] = "busy"
        until = time.monotonic() + 0.3
        while time.monotonic() < until:
            pass
        facts["worker"] = "done"

    if group.rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().add_done_callback(busy)
        group.store.set("queued", "")
        while "worker" not in facts:
            time.sleep(0.001)
    else:
        group.store.wait(["queued"])
        dist.all_reduce(torch.ones(1))


def no_clean_up():
    keep_a_worker_in_python(answer())


def destroys_our_world():
    answer()
    dist.destroy_process_group()


def keeps_our_world():
    group = answer()
    kept.append(dist.group.WORLD)
    keep_a_worker_in_python(group)


def starts_its_own_world():
    dist.init_process_group("gloo")
    keep_a_worker_in_python(answer())


def starts_and_destroys_its_own_world():
    starts_its_own_world()
    dist.destroy_process_group()


def fail_alone(fail):
    """As on NCCL, destroying the group would wait for rank 0, which waits for this rank's end."""
    group = answer()
    dist.ProcessGroup.shutdown = lambda _: signal.pause()
    if group.rank == 1:
        fail()
    group.all_reduce(torch.ones(1))


def one_raises():
    fail_alone(lambda: 1 / 0)


def one_exits():
    fail_alone(lambda: sys.exit(3))


def one_has_bad_input():
    from shardload.cli.ranks import exit_with

    fail_alone(lambda: exit_with(shardload.CheckpointError("bad input")))


def one_is_late():
    from datetime import timedelta

    from shardload.parallel import world

    world.COLLECTIVE_TIMEOUT = timedelta(milliseconds=50)
    group = shardload.ParallelGroup.from_env("cpu")
    if group.rank == 1:
        group.store.wait(["gave up"])
        time.sleep(0.2)
    else:
        try:
            group.all_reduce(torch.ones(1))
        except RuntimeError as error:
            facts["collective"] = str(error)
        group.store.set("gave up", "")
    shardload.from_pretrained(MODEL, device="cpu")


SCRIPTS = [
    no_clean_up,
    destroys_our_world,
    keeps_our_world,
    starts_its_own_world,
    starts_and_destroys_its_own_world,
    one_raises,
    one_exits,
    one_has_bad_input,
    one_is_late,
]
gc.freeze()  # Spares each rank most of the time of its shutdown.
statuses = {}
for script in SCRIPTS:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    pids = []
    for rank in "01":
        if not (pid := os.fork()):
            signal.alarm(60)  # A rank that hangs fails its test.
            os.environ.update(RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
            script()
            sys.exit()
        pids.append(pid)
    statuses[script.__name__] = [os.waitstatus_to_exitcode(os.waitpid(p, 0)[1]) for p in pids]
print(json.dumps(statuses))
