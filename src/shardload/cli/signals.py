"""Ending on a signal.

SIGTERM keeps its default action wherever it can, which ends the process even inside native code.
A handler would have to wait for that code to return.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_FROM_A_TERMINAL = 0x80  # SI_KERNEL. Such a signal has reached the whole process group.
_CLEAN_UP_SECONDS = 8.0  # Docker kills a container after 10.


def leave_pid_1() -> None:
    """The kernel gives PID 1 no default actions. So that stays as an init, and a child returns."""
    if os.getpid() != 1 or threading.active_count() > 1:
        return
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    while True:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo != signal.SIGCHLD and received.si_code != _FROM_A_TERMINAL:
            os.kill(child, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # Orphans come here too.
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)


class _Terminated(KeyboardInterrupt):
    """Code that cleans up after Ctrl-C does so after this."""


@contextmanager
def cleaning_up_first() -> Iterator[None]:
    """For a block that writes: SIGTERM and SIGHUP unwind it, and only then end the process."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers.clear()
    received: list[int] = []

    def restore() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    def unwind(number: int, _: object) -> None:
        restore()  # A second signal does not wait.
        received.append(number)
        threading.Timer(_CLEAN_UP_SECONDS, os.kill, (os.getpid(), number)).start()
        raise _Terminated

    try:
        for number in numbers:
            signal.signal(number, unwind)
        yield
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
