"""One reload of a server: its state, its deadline, and the threads that work for it."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

from shardload.serving.server.protocol import ApiError
from shardload.serving.server.settings import Weights

Result = TypeVar("Result")

Phase = Literal["staging", "draining"]
Outcome = Literal["committed", "refused", "cancelled", "timed_out", "failed"]

_THREAD_NAME = "reload"


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """On a thread of its own. In a pool, a read that never returns would hold up later work."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    except RuntimeError as error:  # The limit on threads.
        future.set_exception(error)
    return future


def has_background_work() -> bool:
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


class Stopped(ApiError):
    """Why a reload was given up."""

    def __init__(self, outcome: Outcome, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.outcome = outcome


class Reload:
    """It belongs to the event loop's thread."""

    def __init__(self, weights: Weights, timeout: float) -> None:
        self.weights = weights
        self.state: Phase | Outcome = "staging"
        self.progress = [0, 0]
        """The bytes that rank 0 has read, and those that it has to read."""
        self.error: ApiError | None = None
        self.result: dict[str, Any] = {}
        self.over = asyncio.Event()
        self._started, self._ended = time.monotonic(), 0.0
        loop = asyncio.get_running_loop()
        self.stopped: asyncio.Future[Stopped] = loop.create_future()
        message = f"the reload took over {timeout:g} s; raise timeout or --reload-timeout"
        late = Stopped("timed_out", 504, "reload_timed_out", message)
        self._deadline = loop.call_later(timeout, self.stop, late)

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._started

    @property
    def status(self) -> dict[str, Any]:
        done, total = self.progress
        return {
            "state": self.state,
            **self.weights.shown,
            "seconds": round(self.seconds, 3),
            "bytes_done": done,
            "bytes_total": total,
            "reason": self.error and str(self.error),
            **self.result,
        }

    def cancel(self, why: str) -> None:
        self.stop(Stopped("cancelled", 409, "reload_cancelled", f"the reload was cancelled: {why}"))

    def stop(self, reason: Stopped) -> None:
        """It has no effect once the commit has begun."""
        if not self.stopped.done():
            self.stopped.set_result(reason)

    async def wait_for(self, work: Future[Result]) -> Result:
        """Raises if the reload is stopped first, and leaves work that has begun to itself."""
        result = asyncio.wrap_future(work)
        await asyncio.wait((result, self.stopped), return_when=asyncio.FIRST_COMPLETED)
        if result.cancel():
            raise self.stopped.result()
        return result.result()

    def end(self, outcome: Outcome, error: ApiError | None = None) -> None:
        self._deadline.cancel()
        self.state, self._ended = outcome, time.monotonic()
        self.error = error
        self.over.set()
