"""Which device a rank loads to, and whether it has the memory."""

import os
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress

import torch

from shardload.loader.core.errors import MAX_QUOTED_CHARACTERS, CheckpointError, UsageError, quote
from shardload.loader.core.host import local_rank, ranks_on_this_machine

Device = str | torch.device

FittingSize = Callable[[int], int | None]
"""Given the free bytes of a device, the smallest number of ranks whose weights fit, if any."""

RING_VARIABLE = "SHARDLOAD_RING_MIB"
_DEFAULT_RING_MIB = 256
_MAX_RING_MIB = 16384


def choose_device(device: Device = "auto") -> torch.device:
    """`auto` is this rank's GPU where there are any, and otherwise the CPU."""
    name = str(device).strip().lower()
    if name in ("cpu", "cpu:0") or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    named = re.fullmatch(r"auto|cuda(?::([0-9]{1,9}))?", name)
    if named is None:
        raise UsageError(f"the device {quote(name)} is unknown; use auto, cpu, cuda or cuda:N")
    if reason := why_no_gpu():
        raise UsageError(f"the device {quote(name)} is not available: {reason}; use auto or cpu")
    count = torch.cuda.device_count()
    if named[1] is None:
        return torch.device("cuda", _own_gpu(count))
    if int(named[1]) >= count:
        raise UsageError(
            f"the device {quote(name)} is not available: {_visible(count)}, numbered from 0"
        )
    return torch.device("cuda", int(named[1]))


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA finds no GPU with CUDA_VISIBLE_DEVICES={quote(visible)}"
    return "CUDA finds no GPU, or no driver that is new enough for this torch"


def _own_gpu(count: int) -> int:
    if (rank := local_rank()) is None:
        return torch.cuda.current_device()
    # Ranks that have a GPU must fail too, or they would wait for those that have none.
    ranks = max(rank + 1, ranks_on_this_machine())
    if ranks > count:
        raise UsageError(
            f"{ranks} ranks on this machine need a GPU each, but {_visible(count)}; "
            f"use --tp {count}, or --device cpu"
        )
    return rank


def _visible(count: int) -> str:
    return "1 GPU is visible" if count == 1 else f"{count} GPUs are visible"


def ring_bytes() -> int:
    """The most pinned memory that a load to a GPU holds. Staging takes a quarter as much."""
    text = os.environ.get(RING_VARIABLE, "").strip() or str(_DEFAULT_RING_MIB)
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= _MAX_RING_MIB:
        raise UsageError(
            f"{RING_VARIABLE} is {quote(text)}; "
            f"it must be a whole number of MiB from 1 to {_MAX_RING_MIB}"
        )
    return int(text) << 20


def require_free_memory(
    device: torch.device, needed: int, fitting: FittingSize | None = None
) -> None:
    """Refuse to allocate `needed` bytes of weights on a GPU that lacks them."""
    if device.type != "cuda" or not needed or (free := free_bytes(device)) is None:
        return
    scratch = min(ring_bytes(), needed)
    if needed + scratch <= free:
        return
    size = fitting(free - scratch) if fitting and free > scratch else None
    spread = f"use --tp {size}, which fits on {size} such GPUs, or " if size else ""
    raise CheckpointError(
        f"{needed / 1e9:,.2f} GB of weights and {scratch / 1e9:.2f} GB of scratch do not fit in "
        f"the {free / 1e9:,.2f} GB that are free on {device}; "
        f"{spread}free some memory, or use a narrower dtype or the CPU"
    )


def free_bytes(device: torch.device) -> int | None:
    from shardload.loader.core.nvml import find_gpu

    if (gpu := find_gpu(device)) is None:
        return None
    # Starts CUDA's context, whose memory must not count as free. On a full GPU even that fails.
    with suppress(RuntimeError):
        torch.empty(1, device=device)
    if (free := gpu.free_bytes()) is None:
        return None
    return free + kept_for_reuse(device)


def kept_for_reuse(device: torch.device) -> int:
    """The bytes of torch's idle blocks, which the driver sees as taken."""
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def failure_text(error: Exception) -> str:
    """Why an optional back end is out of use, as one line for a report."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", MAX_QUOTED_CHARACTERS)
