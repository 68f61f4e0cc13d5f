"""Asking again when a server says that it is busy, or a connection breaks."""

import itertools
import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple, TypeVar

from shardload.loader.core.errors import CheckpointError, printable

FIRST_PAUSE_SECONDS = 0.5

_ATTEMPTS_TO_CONNECT = 3  # That is more often a mistake in the address than an outage.

_BUSY = frozenset({408, 429, 500, 502, 503, 504})
_USED_UP_LIMIT = re.compile(r"\br=0\s*;\s*t=(\d{1,9})")

_log = logging.getLogger("shardload")

_Result = TypeVar("_Result")


class RetryLimits(NamedTuple):
    attempts: int
    seconds: float
    """For all attempts together."""
    jitter: tuple[float, float]
    """The range of a pause's factor. Requests that failed together must not return together."""
    log_level: int


HUB = RetryLimits(5, 330.0, (1, 1), logging.WARNING)
"""The Hub counts requests in windows of five minutes."""
STORE = RetryLimits(8, 120.0, (0.25, 0.75), logging.INFO)
"""S3 answers 503 for a while as it scales up."""


class RetryableError(Exception):
    """A request failed, and the next may not. Its message is a clause."""

    def __init__(
        self, cause: str, headers: Mapping[str, str] | None = None, *, connected: bool = True
    ) -> None:
        super().__init__(cause)
        self.headers, self.connected = headers or {}, connected


def is_busy(status: int | None) -> bool:
    return status in _BUSY


def retry(request: Callable[[], _Result], subject: object, limits: RetryLimits = STORE) -> _Result:
    """Repeat `request` while it raises a `RetryableError`.

    In the end, the error that this was raised from is raised, or else a `CheckpointError`.
    """
    deadline = time.monotonic() + limits.seconds
    for attempt in itertools.count(1):
        try:
            return request()
        except RetryableError as error:
            if (pause := _asked_pause(error.headers)) is None:
                jitter = random.SystemRandom().uniform(*limits.jitter)
                pause = jitter * FIRST_PAUSE_SECONDS * 2.0 ** (attempt - 1)
            last = limits.attempts if error.connected else _ATTEMPTS_TO_CONNECT
            if attempt >= last or time.monotonic() + pause > deadline:
                if original := error.__cause__:
                    raise original from original.__cause__
                cure = "try again later" if error.connected else "check the address"
                raise CheckpointError(
                    f"the request for {subject} failed: {error}, at attempt {attempt}; {cure}"
                ) from None
            failure = printable(f"{subject}: {error}")
            _log.log(limits.log_level, "%s; trying again in %.1f s", failure, pause)
        time.sleep(pause)
    raise AssertionError("unreachable")


def _asked_pause(headers: Mapping[str, str]) -> float | None:
    stated = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", stated):
        return float(stated)
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(stated).timestamp() - time.time())
    used_up = _USED_UP_LIMIT.search(headers.get("RateLimit", ""))
    return float(used_up[1]) if used_up else None
