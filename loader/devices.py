"""Which device a rank loads to."""

import os
from collections.abc import Callable

import torch

from shardload.loader.errors import UsageError, quote

Device = str | torch.device

FittingSize = Callable[[int], int | None]
"""Given the free bytes of a device, the smallest number of ranks whose weights fit, if any."""


def choose_device(device: Device = "auto") -> torch.device:
    """`auto` is this rank's GPU where there are any, and otherwise the CPU."""
    name = str(device).strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    raise UsageError(f"the device {quote(name)} is not available; use auto or cpu")


def require_room(device: torch.device, needed: int, fitting: FittingSize | None = None) -> None:
    """Refuse to allocate `needed` bytes of weights on a GPU that lacks them."""
