"""From a slot on the device to the parameters: one Triton launch, or torch's own copies."""

import functools
from typing import Any

import torch

from shardload.loader.devices import failure_text
from shardload.loader.transfer.cuda.packing import Cargo
from shardload.loader.transfer.overflow import overflow_flag

LAUNCH_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


class Unpacker:
    """Uses Triton until it fails, and torch from then on."""

    def __init__(self) -> None:
        self.triton_failure: str | None = None

    @property
    def name(self) -> str:
        if self.triton_failure is None:
            return "Triton"
        return f"torch, because Triton cannot launch: {self.triton_failure}"

    def unpack(self, cargo: Cargo, tiles: int, slot: torch.Tensor, flags: torch.Tensor) -> None:
        """Scatter the parts, and set the flag of each piece whose cast overflows."""
        if self.triton_failure is None:
            try:
                return unpack_with_triton(_kernel(), cargo, tiles, slot, flags)
            except Exception as error:  # No C compiler, no cache folder, an old GPU: each its own.
                self.triton_failure = failure_text(error)
        unpack_with_torch(cargo, slot, flags)


@functools.cache
def unpacker_for(device: torch.device) -> Unpacker:
    """One for the life of the process, since a failure to compile can take seconds."""
    return Unpacker()


def unpack_with_triton(
    kernel: Any, cargo: Cargo, tiles: int, slot: torch.Tensor, flags: torch.Tensor
) -> None:
    table = slot[cargo.table_offset : cargo.nbytes].view(torch.int64)
    casts = any(part.is_cast for part in cargo.parts)
    kernel[(tiles,)](slot, table, len(cargo.parts), flags, CASTS=casts, **LAUNCH_OPTIONS)


def unpack_with_torch(cargo: Cargo, slot: torch.Tensor, flags: torch.Tensor) -> None:
    for part in cargo.parts:
        source, target = part.views(slot)
        if (flag := overflow_flag(source, target.copy_(source))) is not None:
            flags[part.number].bitwise_or_(flag)


def _kernel() -> Any:
    import triton

    from shardload.loader.transfer.cuda.kernel import scatter

    if not isinstance(scatter, triton.JITFunction):
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot reach a GPU")
    return scatter
