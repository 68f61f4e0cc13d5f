"""How the memory that a host allows for fetching is spent."""

import os
import re
from typing import NamedTuple

from shardload import _engine
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.system.launch import ranks_on_this_machine

FETCH_VARIABLE = "SHARDLOAD_FETCH_MB"

_DEFAULT_MB, _LEAST_MB = 512, 16
_SPAN_BYTES = 8 << 20
_FEWEST_SLOTS, _MOST_SLOTS = 16, 512
_PAGE = 4096


def host_bytes() -> int:
    text = os.environ.get(FETCH_VARIABLE, "").strip() or str(_DEFAULT_MB)
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < _LEAST_MB:
        raise UsageError(
            f"{FETCH_VARIABLE} is {quote(text)}; give a whole number of MB, from {_LEAST_MB} up"
        )
    return int(text) * 1_000_000


def own_bytes(neighbours: int) -> int:
    """For a rank that fetches without the others."""
    return host_bytes() // ranks_on_this_machine(neighbours)


def unplanned_requests(neighbours: int) -> int:
    """How many of the engine's tasks may fetch for themselves at once, each into its scratch."""
    return max(1, min(32, own_bytes(neighbours) // (2 * _engine.TASK_BYTES)))


class Budget(NamedTuple):
    span_bytes: int
    """The longest range of one request, and the size of a slot."""
    slots: int
    threads: int
    """Of each rank's engine. Every one has a task's worth of scratch."""

    @classmethod
    def of(cls, nbytes: int, ranks: int = 1) -> "Budget":
        """An eighth is for the engines' scratch, and a fifth of the rest for the HTTP client."""
        scratch = nbytes // 8
        pool = (nbytes - scratch) * 4 // 5
        span = min(_SPAN_BYTES, max(pool // _FEWEST_SLOTS // _PAGE, 1) * _PAGE)
        threads = max(1, round(scratch / ranks / _engine.TASK_BYTES))
        return cls(span, max(1, min(_MOST_SLOTS, pool // span)), threads)

    @property
    def wave_bytes(self) -> int:
        """What the engine takes at a time: so little that most slots are being fetched."""
        return self.span_bytes * max(1, self.slots // 10)
