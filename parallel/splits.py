"""How rows and attention heads are dealt out to ranks."""

from typing import NamedTuple

from shardload.loader.core.errors import UsageError, quote


class TooManyRanks(UsageError):
    """The model cannot be split that many ways."""

    def __init__(self, limit: int, items: str, size: int) -> None:
        super().__init__(f"{limit} {items} cannot be split over {size} ranks; use {limit} or fewer")
        self.limit = limit


def share(total: int, parts: int, part: int) -> range:
    """One of `parts` consecutive ranges that cover `total`. The first ones take the remainder."""
    size, remainder = divmod(total, parts)
    start = part * size + min(part, remainder)
    return range(start, start + size + (part < remainder))


def scaled(items: range, width: int) -> range:
    """The rows of consecutive items that are each `width` rows."""
    _require_consecutive(items, "items")
    return range(items.start * width, items.stop * width)


def checked_part(part: range, total: int, argument: str) -> range:
    """A rank's `part` of `total` rows or columns, as a caller gave it in `argument`."""
    _require_consecutive(part, argument)
    if part and not 0 <= part[0] <= part[-1] < total:
        raise UsageError(f"{argument} is {part}; give a range within range({total})")
    return part


def _require_consecutive(part: range, argument: str) -> None:
    if not isinstance(part, range) or (part.step != 1 and len(part) > 1):
        raise UsageError(f"{argument} is {quote(part)}; give a range with a step of 1")


class Heads(NamedTuple):
    query: range
    key_value: range


def split_heads(heads: int, kv_heads: int, size: int, rank: int) -> Heads:
    """A rank's heads, such that each query head stays with its own KV head.

    Ranks get whole KV groups: 9 heads and 3 KV heads on two ranks split 6 + 3. (5 + 4 would pass
    every shape check and compute one head wrongly.) Where ranks outnumber KV heads, each gets one
    KV head and a part of its group.
    """
    if heads % kv_heads:
        raise UsageError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    if size > heads:
        raise TooManyRanks(heads, "attention heads", size)
    group_size = heads // kv_heads
    if size <= kv_heads:
        key_value = share(kv_heads, size, rank)
        return Heads(scaled(key_value, group_size), key_value)
    kv_head = next(head for head in range(kv_heads) if rank in share(size, kv_heads, head))
    peers = share(size, kv_heads, kv_head)
    part, first = share(group_size, len(peers), rank - peers.start), kv_head * group_size
    return Heads(range(first + part.start, first + part.stop), range(kv_head, kv_head + 1))
