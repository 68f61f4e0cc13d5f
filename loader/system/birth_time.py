"""When a file was created, which Python's `stat` does not say on Linux."""

import ctypes
import struct
from pathlib import Path

_AT_FDCWD, _STATX_BTIME = -100, 0x800
_STATX = struct.Struct("=I76xqI164x")  # The fields that were filled, and stx_btime.
_LIBC = ctypes.CDLL(None)


def birth_ns(path: Path) -> int | None:
    """None if the C library or the file system cannot tell."""
    statx, status = getattr(_LIBC, "statx", None), ctypes.create_string_buffer(_STATX.size)
    if statx is None or statx(_AT_FDCWD, bytes(path), 0, _STATX_BTIME, status):
        return None
    filled, seconds, nanoseconds = _STATX.unpack(status.raw)
    return seconds * 10**9 + nanoseconds if filled & _STATX_BTIME else None
