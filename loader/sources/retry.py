"""Asking again when a server says that it is busy."""

import itertools
import logging
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

MAX_ATTEMPTS = 5
MAX_SECONDS = 330.0
"""For all attempts together. The Hub counts requests in windows of five minutes."""
FIRST_PAUSE_SECONDS = 0.5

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
            pause = _asked_pause(headers)
            if pause is None:
                pause = FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
            if (
                status not in _BUSY
                or attempt == MAX_ATTEMPTS
                or time.monotonic() + pause > deadline
            ):
                raise
        _log.warning("%s answered %d; trying again in %.1f s", server, status, pause)
        time.sleep(pause)
    raise AssertionError("unreachable")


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
