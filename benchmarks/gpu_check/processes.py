"""Running a command so that nothing of it outlives its time."""

import ctypes
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

PASSED, FAILED, OUT_OF_TIME = "passed", "failed", "out of time"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.05
_TRACEBACK_SECONDS = 0.5
_DYING_SECONDS = 5  # A process that is stuck in a driver never dies.
_prctl = ctypes.CDLL(None).prctl


def run(
    command: Sequence[str], environment: Mapping[str, str], log: Path, is_late: Callable[[], bool]
) -> tuple[str, str]:
    """The outcome and the output, which also goes to `log` and to our own as it comes."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Ranks leave the process group, but not us.
    output = ""
    with log.open("a") as sink, log.open(errors="replace") as follower:
        follower.seek(0, os.SEEK_END)

        def echo() -> str:
            print(text := follower.read(), end="", flush=True)
            return text

        process = subprocess.Popen(
            command,
            env={**environment, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
            preexec_fn=_prepare_child,
        )
        try:
            while (status := process.poll()) is None and not is_late():
                output += echo()
                time.sleep(_POLL_SECONDS)
            if status is None:
                os.killpg(process.pid, signal.SIGABRT)  # Each Python prints its threads' stacks.
                time.sleep(_TRACEBACK_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_DYING_SECONDS)
            _kill_orphans()
        output += echo()
    return OUT_OF_TIME if status is None else FAILED if status else PASSED, output


def _prepare_child() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _kill_orphans() -> None:
    """They would hold GPU memory during the later steps."""
    end = time.monotonic() + _DYING_SECONDS
    while (orphans := _children()) and time.monotonic() < end:
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
        time.sleep(_POLL_SECONDS)


def _children() -> list[int]:
    children = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # It has ended meanwhile.
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(path.parent.name))
    return children
