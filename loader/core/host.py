"""This machine and this process: the launcher's variables, the cores and the memory."""

import ctypes
import errno
import functools
import math
import os
import re
import resource
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from shardload.loader.core.errors import CheckpointError, quote

_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
# obstore panics if it gets no thread or descriptor, and that class cannot be imported.
_SAYS_EXHAUSTED = re.compile(
    r"PanicException: .*(spawn|Os \{ code: (11|12|23|24)\b)|MemoryError"
    r"|RuntimeError: (can't start new thread|Resource temporarily unavailable)"
)


def memory_file(name: str) -> int:
    """`os.memfd_create`, which Pythons that were built for an old glibc lack, as conda's do."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_rank() -> int | None:
    """None without a launcher, where training scripts may set -1."""
    stated = os.environ.get("LOCAL_RANK", "").strip()
    return int(stated) if stated.isdecimal() else None


def ranks_on_this_machine(counted: int = 1) -> int:
    """The launcher's number, which covers all groups, else what a group or an engine `counted`.

    A load asks once, and its `ReadContext` carries the answer.
    """
    return int(os.environ.get("LOCAL_WORLD_SIZE", counted))


def may_restart() -> bool:
    """Whether torchrun may run the ranks more than once, with one store."""
    names = ("TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in names)


def is_forked_rank() -> bool:
    """Whether the launcher of `--tp` is watching, which says which rank was killed."""
    return os.environ.get("TORCHELASTIC_RUN_ID") == str(os.getppid())


def unjoined_slurm_tasks() -> int:
    """How many copies of this process srun has started, if several, and not as ranks."""
    stated = os.environ.get("SLURM_STEP_NUM_TASKS", "").strip()
    tasks = int(stated) if stated.isdecimal() else 0
    return tasks if tasks > 1 and "WORLD_SIZE" not in os.environ else 0


_PROC = Path("/proc")
_ALIVE = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING, psutil.STATUS_DISK_SLEEP)


def own_process() -> str:
    """A name for this process that no other machine or container takes for one of its own."""
    try:
        return f"{machine_id()} {_PROC.stat().st_dev} {os.readlink(_PROC / 'self')}"
    except OSError:
        return "unknown"


def is_running_here(process: str) -> bool:
    """False if it has ended or was stopped, and if it cannot be seen from here."""
    place, _, number = process.rpartition(" ")
    if place and place == own_process().rpartition(" ")[0]:
        with suppress(psutil.Error):
            return psutil.Process(int(number)).status() in _ALIVE
    return False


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


MACHINE = "machine"

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_ZFS_STATISTICS = Path("/proc/spl/kstat/zfs/arcstats")
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# By controller, which cgroup v2 does not name: the files of the limit and the usage.
_LIMIT_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}

# Sandboxes lack some figures, none of which is used here.
warnings.filterwarnings("ignore", ".* memory stats couldn't be determined", module="psutil")


def machine_id() -> str:
    with suppress(OSError):
        return _BOOT_ID.read_text().strip()  # Containers have host names of their own.
    return socket.gethostname()


def available_bytes() -> int:
    return min(memory_pools(with_swap=False).values())


def memory_pools(with_swap: bool = True) -> dict[str, int]:
    """The bytes left under each limit. Processes that share one name it alike."""
    swap, machine = psutil.swap_memory().free if with_swap else 0, machine_id()
    pools = {f"{MACHINE} {machine}": psutil.virtual_memory().available + swap + _zfs_cache()}
    for controller, files in _LIMIT_FILES.items():
        for group in cgroups(controller):
            with suppress(OSError, KeyError, ValueError):  # Without a limit, the file says "max".
                free = _free_bytes(group, *files)
                counts = _counts_in(group / "memory.stat")
                # Cached files count as used, but give way. v1 states those of subgroups as totals.
                kinds = ("active_file", "inactive_file")
                cached = sum(counts.get(f"total_{kind}", counts[kind]) for kind in kinds)
                cached += counts.get("slab_reclaimable", 0)
                name = f"cgroup {machine} {group.stat().st_ino}"
                pools[name] = max(0, free + cached + min(swap, _free_swap(group, free, swap)))
    return pools


def _zfs_cache() -> int:
    """It gives way as the page cache does, but the kernel does not count it as available."""
    with suppress(OSError, KeyError, ValueError):
        rows = map(str.split, _ZFS_STATISTICS.read_text().splitlines())
        counts = {row[0]: row[-1] for row in rows if row}
        return max(0, int(counts["size"]) - int(counts["c_min"]))
    return 0


def cgroups(controller: str) -> Iterator[Path]:
    """The folders from the root to this process's own. cgroup v2 has the controller "".

    A container sees its own as the root. Slurm and systemd put their limits further down.
    """
    yield (group := _CGROUP / controller)
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(",") and ".." not in path:
                for part in Path(path).parts[1:]:
                    yield (group := group / part)


def _free_swap(group: Path, free: int, unlimited: int) -> int:
    with suppress(OSError, ValueError):
        return _free_bytes(group, "memory.swap.max", "memory.swap.current")
    with suppress(OSError, ValueError):
        return (
            _free_bytes(group, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes") - free
        )
    return unlimited


def _free_bytes(group: Path, limit: str, usage: str) -> int:
    return int((group / limit).read_text()) - int((group / usage).read_text())


def _counts_in(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}


def free_address_space() -> float:
    """What `ulimit -v` still allows. It counts memory that is mapped but never touched."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (
        math.inf if limit == resource.RLIM_INFINITY else limit - psutil.Process().memory_info().vms
    )


@contextmanager
def naming_limits() -> Iterator[None]:
    """Any call may meet a limit of the process, and each library says so in its own way."""
    try:
        yield
    except BaseException as error:
        is_limit = isinstance(error, OSError) and error.errno in _EXHAUSTED
        if not (is_limit or _SAYS_EXHAUSTED.match(f"{type(error).__name__}: {error}")):
            raise
        raise CheckpointError(
            f"this process has met a limit: {quote(str(error) or 'out of memory')}; raise its "
            "limit on open files, threads or memory (`ulimit -n`, `-u`, `-v`)"
        ) from None
