"""Refusing a load into host memory that would not fit, and naming one that would."""

from collections.abc import Sequence

import torch

from shardload.loader.planning.plan import Target
from shardload.loader.ranks.agreement import Agreement
from shardload.loader.ranks.memory_check import require_host_memory
from shardload.loader.system.devices import FittingSize


def require_room_on_host(
    fresh: Sequence[Target], device: torch.device, fitting: FittingSize | None, agreement: Agreement
) -> None:
    """For the targets that are about to get memory. All ranks make this call."""
    tensors = (target.entries[0].tensor for target in fresh)
    on_host = [t for t in tensors if t.is_cpu or (t.is_meta and device.type == "cpu")]
    own = sum(tensor.nbytes for tensor in on_host)

    def cure(needed: int, available: int) -> str:
        ways = []
        narrow = sum(
            t.numel() * min(t.itemsize, 2) if t.is_floating_point() else t.nbytes for t in on_host
        )
        if own and (narrowed := needed * narrow // own) <= available:
            ways.append(f"use the dtype bfloat16, which needs about {narrowed / 1e6:,.0f} MB")
        if own and fitting and (size := fitting(available)):
            ways.append(f"spread it over {size} such machines, with one rank on each")
        return ", or ".join([*ways, "free some memory"])

    require_host_memory(own, agreement, "the model", cure)
