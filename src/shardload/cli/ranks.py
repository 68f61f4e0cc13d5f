"""Starting the ranks of a verb, and ending them with one message."""

import logging
import os
import signal
import sys
from contextlib import suppress
from datetime import timedelta

import typer

from shardload.cli import output
from shardload.loader.errors import CheckpointError, UsageError
from shardload.loader.launch import local_rank

_MESSAGE_WAIT = timedelta(seconds=10)


def start_ranks(tp: int | None) -> None:
    """Return in a process that is one of `tp` ranks. In any other, run them and exit."""
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        if tp is not None and str(tp) != os.environ["WORLD_SIZE"]:
            raise UsageError(
                f"--tp is {tp}, but torchrun started {os.environ['WORLD_SIZE']} ranks; drop --tp"
            )
    elif tp is not None and tp > 1:
        raise typer.Exit(_run_torchrun(tp))


def _run_torchrun(tp: int) -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.CRITICAL)  # The ranks report their own errors.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // tp)))
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        # Without the `--`, torchrun takes some of our flags for abbreviations of its own.
        run.main([*rendezvous, f"--nproc-per-node={tp}", "-m", "--", "shardload", *sys.argv[1:]])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            output.log(f"error: rank {rank} was killed by {failure.signal_name()}")
        return max(failure.exitcode, 1)
    except SignalException as stop:
        return 128 + stop.sigval
    return 0


def report_once(error: CheckpointError) -> None:
    """Print one message for the whole job, though every rank has an error."""
    message = f"error: {error}"
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        # Before the ranks meet, only arguments have been read, and those are the same for all.
        if not local_rank():
            output.log(message)
        else:
            _outlive_first_rank()
        return
    store = dist.group.WORLD.get_group_store()
    with suppress(dist.DistError):
        if store.add("shardload/errors", 1) > 1:
            # torchrun ends all ranks when one exits, perhaps before the message is out.
            store.wait(["shardload/reported"], _MESSAGE_WAIT)
            return
    output.log(message)
    with suppress(dist.DistError):
        store.set("shardload/reported", "")


def _outlive_first_rank() -> None:
    """torchrun's SIGTERM ends this wait, once the rank that prints the message has exited."""
    signal.sigtimedwait([], _MESSAGE_WAIT.total_seconds())
