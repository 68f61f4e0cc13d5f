"""Whether staging fits. The kernel would grant the memory, and then kill a rank for using it."""

import math
import socket
from contextlib import suppress
from pathlib import Path

from shardload.loader.agreement import Agreement, SharedFailure

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
# The limit and the usage, as a container sees its own under cgroup v2 and v1.
_CONTAINER_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def require_host_memory(needed: int, agreement: Agreement) -> None:
    """All ranks make this call. Those on one machine stage at once, so their needs add up."""
    ranks = agreement.exchange([socket.gethostname(), needed, _available_bytes()])
    for rank, (machine, _, available) in enumerate(ranks):
        total = sum(count for other, count, _ in ranks if other == machine)
        if total > available:
            where = f" on the machine of rank {rank}" if len(ranks) > 1 else ""
            raise SharedFailure(
                f"staging the reload needs {total / 1e6:,.0f} MB of host memory{where}, and "
                f"{available / 1e6:,.0f} MB are available; free some, or load the model anew"
            )


def _available_bytes() -> float:
    available = math.inf
    with suppress(OSError, KeyError):
        available = _counts_in(_MEMINFO)["MemAvailable:"] * 1024
    for limit, usage in _CONTAINER_FILES:
        with suppress(OSError, KeyError, ValueError):  # Without a limit, the file says "max".
            room = int((_CGROUP / limit).read_text()) - int((_CGROUP / usage).read_text())
            counts = _counts_in((_CGROUP / limit).with_name("memory.stat"))
            # Cached files count as used, but give way. v1 states those of subgroups as totals.
            cached = (counts.get(f"total_{k}", counts[k]) for k in ("active_file", "inactive_file"))
            available = min(available, max(0, room + sum(cached)))
    return available


def _counts_in(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}
