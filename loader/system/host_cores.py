"""How many cores this process can keep busy, on its machine and in its container."""

import functools
import math
import os
from contextlib import suppress

from shardload.loader.system.host_memory import cgroups

_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_CPUSET_FILES = {"": "cpuset.cpus.effective", "cpuset": "cpuset.effective_cpus"}


def usable_cores() -> int:
    """A container with a quota sees all cores, and is paused if it uses them all."""
    cores = len(os.sched_getaffinity(os.getpid()))  # Not this thread's: it may be bound to a node.
    return math.ceil(min(cores, _quota()))


def cores_of_rank(ranks: int) -> int:
    """One of `ranks` on a machine. Where each is bound to its own cores, those are its share."""
    return max(1, min(usable_cores(), math.ceil(min(_container_cores(), _quota())) // ranks))


@functools.cache
def _container_cores() -> int:
    cores = os.cpu_count() or 1
    for controller, name in _CPUSET_FILES.items():
        for folder in cgroups(controller):
            with suppress(OSError, ValueError):
                runs = (run.split("-") for run in (folder / name).read_text().split(","))
                cores = min(cores, sum(int(run[-1]) - int(run[0]) + 1 for run in runs))
    return cores


@functools.cache
def _quota() -> float:
    quota = math.inf
    for controller, names in _QUOTA_FILES.items():
        for folder in cgroups(controller):
            with suppress(OSError, ValueError):  # Without a limit, v2 says "max" and v1 says -1.
                time, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                quota = min(quota, time / period) if time > 0 < period else quota
    return quota
