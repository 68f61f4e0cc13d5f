"""Whether a load keeps quantized weights packed."""

from typing import Literal, cast, get_args

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError, quote
from shardload.loader.core.report import LoadReport, Note
from shardload.loader.packed.layout import is_quantized
from shardload.loader.planning.plan import Plan
from shardload.loader.ranks.agreement import Agreement
from shardload.loader.ranks.memory_check import host_shortage
from shardload.loader.system.devices import free_bytes

Quantized = Literal["auto", "packed", "dequantize"]

SHARE_FOR_WEIGHTS = 0.8
"""Of the free memory, for "auto". The rest is room to run: activations and the KV cache."""


def quantized_mode(given: object) -> Quantized:
    mode = str(given).strip().lower()
    if mode not in get_args(Quantized):
        raise UsageError(f"quantized is {quote(given)}; use auto, packed or dequantize")
    return cast(Quantized, mode)


def keeps_packed(
    plan: Plan,
    checkpoint: Checkpoint,
    mode: Quantized | None,
    device: torch.device,
    agreement: Agreement,
    report: LoadReport,
) -> bool:
    """All ranks make this call, and choose alike. The report gets the choice and its reason."""
    if mode is None or not any(map(is_quantized, checkpoint.tensors.values())):
        return False
    packs, reason = mode == "packed", "as asked"
    if mode == "auto":
        shortage = _shortage(plan.bytes_held, device, agreement)
        packs = shortage is not None
        reason = f"since {shortage or 'that fits in memory with room to run'}"
    report.backends["quantized weights"] = f"{'packed' if packs else 'dequantized'}, {reason}"
    if packs:
        report.notes = list(map(_at_each_use, report.notes))
    return packs


def _at_each_use(note: Note) -> Note:
    if note.kind == "cast" and note.reason.startswith("dequantized"):
        return note._replace(reason=f"{note.reason} at each use")
    return note


def _shortage(nbytes: int, device: torch.device, agreement: Agreement) -> str | None:
    job, needed = "running them dequantized", int(nbytes / SHARE_FOR_WEIGHTS)
    if device.type == "cpu":
        shortage = host_shortage(needed, agreement, job)
        return shortage.text if shortage else None
    for rank, (needed_there, free) in enumerate(agreement.exchange([needed, free_bytes(device)])):
        if free is not None and needed_there > free:
            return (
                f"{job} needs {needed_there / 1e6:,.0f} MB on the GPU of rank {rank}, and "
                f"{free / 1e6:,.0f} MB are free"
            )
    return None
