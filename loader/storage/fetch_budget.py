"""How much memory fetching may take, and how it is divided into slots."""

import os
import re
from typing import NamedTuple

from shardload import _engine
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.host import free_address_space

FETCH_VARIABLE = "SHARDLOAD_FETCH_MB"

_DEFAULT_MB, _LEAST_MB = 512, 16
_SPAN_BYTES = 8 << 20
_FEWEST_SLOTS, _MOST_SLOTS = 8, 256


def host_bytes() -> int:
    text = os.environ.get(FETCH_VARIABLE, "").strip() or str(_DEFAULT_MB)
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < _LEAST_MB:
        raise UsageError(
            f"{FETCH_VARIABLE} is {quote(text)}; give a whole number of MB, from {_LEAST_MB} up"
        )
    # The weights and the threads' stacks need addresses too.
    return int(max(_LEAST_MB * 1e6, min(int(text) * 1e6, free_address_space() / 8)))


def unplanned_requests(local_world_size: int) -> int:
    """How many of the engine's tasks may fetch for themselves at once, each into its scratch."""
    own = host_bytes() // local_world_size
    return max(1, min(32, own // (2 * _engine.TASK_BYTES)))


class FetchBudget(NamedTuple):
    span_bytes: int
    """Files are cut at its multiples. It is the longest request, and the size of a slot."""
    slots: int
    """Of each rank."""
    ranks: int

    @classmethod
    def of(cls, nbytes: int, ranks: int = 1) -> "FetchBudget":
        """A quarter is for the HTTP client's buffers and the engine's scratch."""
        own = nbytes * 3 // 4 // ranks
        span = 1 << (own // _FEWEST_SLOTS).bit_length() >> 1
        span = max(_engine.BLOCK_BYTES, min(_SPAN_BYTES, span))
        return cls(span, max(1, min(_MOST_SLOTS, own // span)), ranks)

    @property
    def batch_bytes(self) -> int:
        """What the engine takes at a time: so little that most slots are being fetched."""
        return self.span_bytes * max(1, min(4, self.slots // 4))
