"""Asking again when a server says that it is busy, or a connection breaks."""

import itertools
import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from shardload.loader.core.errors import CheckpointError, printable

MAX_ATTEMPTS = 5
MAX_SECONDS = 330.0
"""For all attempts together. The Hub counts requests in windows of five minutes."""
FIRST_PAUSE_SECONDS = 0.5

STORE_ATTEMPTS = 8
"""More than for the Hub: S3 answers 503 for a while as it scales up."""
STORE_SECONDS = 120.0
_ATTEMPTS_TO_CONNECT = 3  # That is more often a mistake in the address than an outage.

_BUSY = frozenset({408, 429, 500, 502, 503, 504})
_USED_UP_LIMIT = re.compile(r"\br=0\s*;\s*t=(\d{1,9})")

_log = logging.getLogger("shardload")

_Result = TypeVar("_Result")


def retried(request: Callable[[], _Result], server: str) -> _Result:
    """Repeat `request` while it raises an error whose `response` says to try again later."""
    deadline = time.monotonic() + MAX_SECONDS
    for attempt in itertools.count(1):
        try:
            return request()
        except Exception as error:  # Each HTTP library has its own errors.
            status, headers = answer_in(error)
            pause = _pause(attempt, headers)
            if (
                status not in _BUSY
                or attempt == MAX_ATTEMPTS
                or time.monotonic() + pause > deadline
            ):
                raise
        _log.warning("%s answered %d; trying again in %.1f s", server, status, pause)
        time.sleep(pause)
    raise AssertionError("unreachable")


class Trouble(Exception):
    """A request to a store or a web server failed, and the next may not. It is a clause."""

    def __init__(
        self, cause: str, headers: Mapping[str, str] | None = None, *, connected: bool = True
    ) -> None:
        super().__init__(cause)
        self.headers, self.connected = headers or {}, connected


def is_busy(status: int | None) -> bool:
    return status in _BUSY


def persistently(request: Callable[[], _Result], subject: object) -> _Result:
    """Repeat `request` while it raises `Trouble`. In the end that becomes a `CheckpointError`."""
    deadline = time.monotonic() + STORE_SECONDS
    for attempt in itertools.count(1):
        try:
            return request()
        except Trouble as trouble:
            # At random, or all the requests that failed together would return together.
            pause = _pause(attempt, trouble.headers, random.SystemRandom().uniform(0.25, 0.75))
            last = STORE_ATTEMPTS if trouble.connected else _ATTEMPTS_TO_CONNECT
            if attempt >= last or time.monotonic() + pause > deadline:
                cure = "try again later" if trouble.connected else "check the address"
                raise CheckpointError(
                    f"the request for {subject} failed: {trouble}, at attempt {attempt}; {cure}"
                ) from None
            _log.info("%s; trying again in %.1f s", printable(f"{subject}: {trouble}"), pause)
        time.sleep(pause)
    raise AssertionError("unreachable")


def _pause(attempt: int, headers: Mapping[str, str], share: float = 1.0) -> float:
    asked = _asked_pause(headers)
    return share * FIRST_PAUSE_SECONDS * 2.0 ** (attempt - 1) if asked is None else asked


def answer_in(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """The status and the headers of the HTTP answer that `error` is about, if it is about one."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None), getattr(response, "headers", {})


def _asked_pause(headers: Mapping[str, str]) -> float | None:
    stated = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", stated):
        return float(stated)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(stated).timestamp() - time.time())
    used_up = _USED_UP_LIMIT.search(headers.get("RateLimit", ""))
    return float(used_up[1]) if used_up else None
