"""Ranks as forks of this process, which has imported torch for all of them.

torch's launchers do not fit. torchrun asks CUDA for its devices and starts the store's thread, both
before it would fork. `start_processes` needs room in /dev/shm, and a temporary folder.
"""

import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import NoReturn

import torch.multiprocessing
from torch._C._distributed_c10d import TCPStore  # Where its annotations are.

from shardload.cli import output
from shardload.loader.core.errors import CheckpointError

_HOST = "127.0.0.1"


def run_forked(program: Callable[[], object], count: int) -> int:
    """Run `program` on `count` ranks, with torchrun's variables. Returns the job's exit status."""
    # The ranks can connect to it before the store's thread exists.
    listener = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    awaited = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        awaited.add(signal.SIGHUP)
    # The launcher takes its signals one by one, and a rank's wait until it has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def rank(variables: dict[str, str]) -> None:
        listener.close()
        os.environ.update(variables)
        os.setsid()  # Ctrl-C reaches a rank once, through the launcher.
        torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGINT)  # type: ignore[attr-defined]
        for number in awaited:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _run_and_exit(program)

    ranks: list[BaseProcess] = []
    stop_with = signal.SIGTERM
    try:
        for number in range(count):
            ranks.append(_started(rank, _variables(number, count, port)))
        # Given no socket, the store would listen on every address.
        _store = TCPStore(
            _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        while (status := _exit_status(ranks)) is None:
            if (received := signal.Signals(signal.sigwait(awaited))) != signal.SIGCHLD:
                stop_with = received
                return 128 + received
        return status
    finally:
        _stop(ranks, stop_with, awaited)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _started(rank: Callable[[dict[str, str]], None], variables: dict[str, str]) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=rank, args=(variables,))
    try:
        process.start()
    except OSError as error:
        raise CheckpointError(
            f"rank {variables['RANK']} cannot be started: {error.strerror}; "
            "lower --tp, or raise the limits that `ulimit -a` shows"
        ) from None
    return process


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
    """Like any fork of multiprocessing, a rank ends without shutting Python down."""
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


def _exit_status(ranks: Sequence[BaseProcess]) -> int | None:
    """None until all ranks have ended, or one has failed."""
    codes = [process.exitcode for process in ranks]
    if not (failures := [(code, rank) for rank, code in enumerate(codes) if code]):
        return None if None in codes else 0
    code, rank = min(failures)  # A rank that was killed is the cause of the others' errors.
    if code < 0:
        names = {number.value: number.name for number in signal.Signals}
        output.log(f"error: rank {rank} was killed by {names.get(-code, f'signal {-code}')}")
    return max(code, 1)


def _stop(ranks: Sequence[BaseProcess], number: int, awaited: set[signal.Signals]) -> None:
    deadline = time.monotonic() + int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"))
    for process in ranks:
        if process.pid and process.is_alive():
            os.kill(process.pid, number)
    while any(process.is_alive() for process in ranks):
        received = signal.sigtimedwait(awaited, max(0, deadline - time.monotonic()))
        if not received or received.si_signo != signal.SIGCHLD:
            break  # After a second signal, the user will not wait for a drain.
    for process in ranks:
        process.kill()
        process.join()
