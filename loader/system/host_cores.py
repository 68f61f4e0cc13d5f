"""How many cores this process can keep busy, on its machine and in its container."""

import functools
import math
import os
from contextlib import suppress

from shardload.loader.system.host_memory import cgroups

_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_cores() -> int:
    """A container with a quota sees all cores, and is paused if it uses them all."""
    cores = len(os.sched_getaffinity(os.getpid()))  # Not this thread's: it may be bound to a node.
    return math.ceil(min(cores, _quota()))


@functools.cache
def _quota() -> float:
    quota = math.inf
    for controller, names in _QUOTA_FILES.items():
        for folder in cgroups(controller):
            with suppress(OSError, ValueError):  # Without a limit, v2 says "max" and v1 says -1.
                time, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                quota = min(quota, time / period) if time > 0 < period else quota
    return quota
