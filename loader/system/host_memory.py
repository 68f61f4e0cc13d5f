"""How much memory this process can still get, on its machine and in its container or job."""

import socket
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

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
                room = _room(group, *files)
                counts = _counts_in(group / "memory.stat")
                # Cached files count as used, but give way. v1 states those of subgroups as totals.
                kinds = ("active_file", "inactive_file")
                cached = sum(counts.get(f"total_{kind}", counts[kind]) for kind in kinds)
                cached += counts.get("slab_reclaimable", 0)
                name = f"cgroup {machine} {group.stat().st_ino}"
                pools[name] = max(0, room + cached + min(swap, _swap_room(group, room, swap)))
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


def _swap_room(group: Path, room: int, unlimited: int) -> int:
    with suppress(OSError, ValueError):
        return _room(group, "memory.swap.max", "memory.swap.current")
    with suppress(OSError, ValueError):
        return _room(group, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes") - room
    return unlimited


def _room(group: Path, limit: str, usage: str) -> int:
    return int((group / limit).read_text()) - int((group / usage).read_text())


def _counts_in(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}
