"""How many cores this process can keep busy, on its machine and in its container."""

import functools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """A container with a quota sees all cores, and is paused if it uses them all."""
    cores = len(os.sched_getaffinity(os.getpid()))  # Not this thread's: it may be bound to a node.
    return math.ceil(min(cores, _quota()))


@functools.cache
def _quota() -> float:
    quota = math.inf
    for folder in _cgroups():
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):  # v2, and v1.
            with suppress(OSError, ValueError):  # Without a limit, v2 says "max" and v1 says -1.
                time, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                quota = min(quota, time / period) if time > 0 < period else quota
    return quota


def _cgroups() -> Iterator[Path]:
    """The process's own and all above it. A container may see its own as the root."""
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                root = _CGROUP / "cpu" if controllers else _CGROUP
                yield from (root / folder for folder in (own, *own.parents))
