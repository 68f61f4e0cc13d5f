"""Whether weights fit in host memory. The kernel would grant it, then kill a rank for using it."""

import os
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from shardload.loader.ranks.agreement import Agreement, SharedFailure
from shardload.loader.system.host_memory import MACHINE, memory_pools

CHECK_VARIABLE = "SHARDLOAD_MEMORY_CHECK"

Cure = Callable[[int, int], str]
"""Gets the bytes that are needed and those that are available."""


class Shortage(NamedTuple):
    text: str
    needed: int
    available: int


def require_host_memory(needed: int, agreement: Agreement, job: str, cure: Cure) -> None:
    if shortage := host_shortage(needed, agreement, job):
        raise SharedFailure(
            f"{shortage.text}; {cure(shortage.needed, shortage.available)}. "
            f"If the system understates its memory, set {CHECK_VARIABLE}=0"
        )


def host_shortage(needed: int, agreement: Agreement, job: str) -> Shortage | None:
    """All ranks make this call. The needs of those in one machine, or one container, add up."""
    checked = os.environ.get(CHECK_VARIABLE, "").strip() != "0"
    ranks = agreement.exchange([needed, memory_pools() if checked and needed else {}])
    totals: Counter[str] = Counter()
    for count, pools in ranks:
        totals.update(dict.fromkeys(pools, count))
    for rank, (_, pools) in enumerate(ranks):
        if short := [pool for pool, available in pools.items() if totals[pool] > available]:
            pool = min(short, key=pools.get)
            where = f" on the machine of rank {rank}" if len(ranks) > 1 else ""
            limit = "" if pool.startswith(MACHINE) else " within the limit of the container or job"
            text = (
                f"{job} needs {totals[pool] / 1e6:,.0f} MB of host memory{where}, and "
                f"{pools[pool] / 1e6:,.0f} MB are available{limit}"
            )
            return Shortage(text, totals[pool], pools[pool])
    return None
