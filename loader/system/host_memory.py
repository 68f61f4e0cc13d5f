"""How much memory this process can still get, on its machine and in its container."""

import math
from contextlib import suppress
from pathlib import Path

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
# The limit and the usage, as a container sees its own under cgroup v2 and v1.
_CONTAINER_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def available_bytes() -> float:
    """Infinite where the system does not say."""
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
