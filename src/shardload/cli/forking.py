"""Ranks as forks of this process, which has imported torch for all of them.

torch's elastic launcher starts and stops them, but without the agent that torchrun puts around it.
That agent asks CUDA for its devices and starts the store's thread, both before it would fork.
"""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torch._C._distributed_c10d import TCPStore  # Where its annotations are.
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from torch.distributed.elastic.multiprocessing.api import PContext, SignalException

from shardload.cli import output

_HOST = "127.0.0.1"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def run_forked(program: Callable[[], object], count: int) -> int:
    """Run `program` on `count` ranks, with torchrun's variables. Returns the job's exit status."""
    # The ranks can connect to it before the store's thread exists.
    listener = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    # Signals wait until each process has its own handlers, and this one can pass them on.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def rank() -> None:
        listener.close()
        os.setsid()  # Ctrl-C reaches a rank once, through the launcher.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        logging.disable(logging.NOTSET)
        _run_and_exit(program)

    logging.disable(logging.CRITICAL)  # The ranks report their own errors.
    ranks = start_processes(
        "rank",
        rank,
        args=dict.fromkeys(range(count), ()),
        envs={number: _variables(number, count, port) for number in range(count)},
        logs_specs=DefaultLogsSpecs(os.devnull),
        start_method="fork",
    )
    stop_with = signal.SIGTERM
    try:
        # Given no socket, the store would listen on every address.
        _store = TCPStore(
            _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return _exit_status(ranks)
    except SignalException as stop:
        stop_with = stop.sigval
        return 128 + stop.sigval
    finally:
        _stop(ranks, stop_with)


def _variables(rank: int, count: int, port: int) -> dict[str, str]:
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": os.getpid(),
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    return {name: str(value) for name, value in variables.items()}


def _run_and_exit(program: Callable[[], object]) -> NoReturn:
    """Like any fork of multiprocessing, a rank ends without shutting Python down.

    It does not return to the launcher, which would hide a traceback, and would hold this rank
    until all others have returned too.
    """
    status = 1
    try:
        program()
        status = 0
    except SystemExit as stop:
        status = int(stop.code or 0)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, AttributeError):  # A closed pipe, or no stream at all.
                stream.flush()
        os._exit(status)


def _exit_status(ranks: PContext) -> int:
    """Wait until all ranks have ended, or one has failed."""
    while True:
        # In this order, so that no rank can end unseen between the two.
        running = multiprocessing.active_children()
        if result := ranks.wait(0):
            rank, failure = next(iter(result.failures.items()))
            if failure.exitcode < 0:
                output.log(f"error: rank {rank} was killed by {failure.signal_name()}")
            return max(failure.exitcode, 1)
        if not running:
            return 0
        multiprocessing.connection.wait([process.sentinel for process in running])


def _stop(ranks: PContext, number: signal.Signals) -> None:
    try:
        ranks.close(number, int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")))
    except SignalException:  # A second signal: the user will not wait for a drain.
        ranks.close(signal.SIGKILL)
