"""Work that blocks, such as a download, and that a failure elsewhere must be able to cut short."""

import contextvars
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

REQUESTS_AT_ONCE = 32
"""For headers and other small requests, whose time goes to waiting for the first byte."""

_POLL_SECONDS = 0.1

_poll: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "poll", default=None
)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextmanager
def polling(poll: Callable[[], None]) -> Iterator[None]:
    """Within this block, the waits below call `poll`, and end when it raises."""
    before = _poll.set(poll)
    try:
        yield
    finally:
        _poll.reset(before)


def current_poll() -> Callable[[], None] | None:
    return _poll.get()


def interruptibly(work: Callable[[], _Result]) -> _Result:
    return in_parallel(lambda _: work(), [None], 1)[0]


def stoppable(work: Callable[[], _Result], watch: Callable[[], None] = lambda: None) -> _Result:
    """`interruptibly` for native code, which is deaf to Ctrl-C. `watch` ends it by raising."""
    outer = _poll.get()

    def poll() -> None:
        if outer:
            outer()
        watch()

    with polling(poll):
        return interruptibly(work)


def in_parallel(
    work: Callable[[_Item], _Result], items: Sequence[_Item], threads: int
) -> list[_Result]:
    """The results in order. After an error or an interruption, no further item is begun.

    An interruption abandons the items under way. Their threads do not keep the process alive,
    as those of an executor would.
    """
    poll = _poll.get()
    if poll is None and len(items) == 1:
        return [work(items[0])]
    todo: queue.SimpleQueue[int] = queue.SimpleQueue()
    for index in range(len(items)):
        todo.put(index)
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []
    stop, abandoned = threading.Event(), threading.Event()

    def unless_abandoned() -> None:
        if abandoned.is_set():
            raise InterruptedError

    def run() -> None:
        _poll.set(unless_abandoned)  # For waits within the work: `poll` is for the caller's thread.
        with suppress(queue.Empty):
            while not stop.is_set():
                index = todo.get_nowait()
                try:
                    results[index] = work(items[index])
                except BaseException as error:
                    errors.append(error)
                    stop.set()

    workers = []
    try:
        with suppress(RuntimeError):  # At the limit on threads, those that started do it all.
            for _ in range(min(threads, len(items))):
                worker = threading.Thread(target=contextvars.copy_context().run, args=(run,))
                worker.daemon = True
                worker.start()
                workers.append(worker)
        if not workers:
            return [work(item) for item in items]
        for worker in workers:
            while worker.is_alive():
                worker.join(_POLL_SECONDS)
                if poll:
                    poll()
    finally:
        stop.set()
        abandoned.set()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]


def wait_until(done: Callable[[], bool], seconds: float) -> bool:
    """Ask often at first, then ten times a second. False if the time runs out."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(0.0005 + waited / 20, _POLL_SECONDS))
    return True
