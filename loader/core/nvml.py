"""What NVML knows about a GPU. Where it has no answer, the caller does without."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml
import torch

Answer = TypeVar("Answer")

_MASK_BITS = 64
_MAX_CPUS = 4096
# Bytes a second that one lane carries in one direction, after line coding.
_LANE_RATES = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}


@dataclass(frozen=True)
class Gpu:
    """A whole GPU with memory of its own."""

    _handle: Any

    def free_bytes(self) -> int | None:
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, self._handle)
        return None if memory is None else int(memory.free)

    def near_cpus(self) -> set[int]:
        """The CPUs of its NUMA node, among those that the calling thread may use."""
        masks = _ask(pynvml.nvmlDeviceGetCpuAffinity, self._handle, _MAX_CPUS // _MASK_BITS)
        if masks is None:
            return set()
        near = sum(mask << (word * _MASK_BITS) for word, mask in enumerate(masks))
        return {cpu for cpu in os.sched_getaffinity(0) if near >> cpu & 1}

    def link(self) -> str | None:
        # An idle GPU drops to a slower generation, so the current one would mislead.
        generation = _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, self._handle)
        lanes = _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, self._handle)
        if not generation or not lanes:
            return None
        rate = _LANE_RATES.get(generation, 0) * lanes
        return f"PCIe {generation}.0 x{lanes}" + (f" ({rate / 1e9:.1f} GB/s)" if rate else "")


def find_gpu(device: torch.device) -> Gpu | None:
    """None with no driver, under MIG and on unified memory."""
    if not _started():
        return None
    properties = torch.cuda.get_device_properties(device)
    # NVML's indices ignore CUDA_VISIBLE_DEVICES. A MIG instance is not found under this prefix.
    handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{properties.uuid}")
    if handle is None or properties.is_integrated:
        return None
    mig = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if mig is not None and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    gpu = Gpu(handle)
    return None if gpu.free_bytes() is None else gpu


def driver_version() -> str | None:
    return _ask(pynvml.nvmlSystemGetDriverVersion) if _started() else None


@functools.cache
def _started() -> bool:
    """NVML stays up, as torch leaves it: starting it again would cost more than a small load."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _ask(query: Callable[..., Answer], *arguments: object) -> Answer | None:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
