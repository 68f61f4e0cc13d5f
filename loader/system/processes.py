"""Asking the kernel about another process of this machine."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from shardload.loader.system.host_memory import machine_id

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
