"""Where a view lies in its memory. Thousands of experts are cut alike, so each cut is kept."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Self

import torch

from shardload.loader.transfer.extents import Extent


@dataclass(eq=False, slots=True)
class Layout:
    """It has the answers to what loaders ask of a tensor, under torch's names."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    ndim: int
    numel: int
    is_contiguous: bool
    extent: Extent
    views: dict[Hashable, "Layout | tuple[Layout, ...]"] = field(default_factory=dict)
    """What each method has given for a tensor of this layout, by its name and arguments."""

    @classmethod
    def of(cls, view: torch.Tensor) -> Self:
        place = view.shape, view.stride(), int(view.storage_offset()), view.dtype, view.device
        return cls(*place, view.dim(), view.numel(), view.is_contiguous(), Extent.of(view))

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        """This view of a tensor's storage."""
        with torch._C._DisableTorchDispatch():
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
            return empty.set_(memory.untyped_storage(), self.offset, self.shape, self.strides)
