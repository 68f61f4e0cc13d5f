"""The largest magnitudes in what a device has computed. The engine tracks those in the files."""

import math

import torch

from shardload import _engine
from shardload.loader.core.copies import Copy
from shardload.loader.core.dtypes import PLAIN_FLOATS, element_of
from shardload.loader.core.overflow import can_overflow, lie_within
from shardload.loader.core.values import LazyTensor
from shardload.loader.engine.findings import Extreme
from shardload.loader.engine.reading import Reading


class Magnitudes:
    """They stay on the device until `report`, so that a GPU is waited for only once."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._found: list[tuple[str, torch.dtype, torch.Tensor]] = []

    def measure(self, block: Copy[LazyTensor], values: torch.Tensor) -> None:
        """`values` are those of `block`, before they were rounded."""
        matters = self._reading.check or can_overflow(values.dtype, block.tensor.dtype)
        if not matters or element_of(values.dtype) not in PLAIN_FLOATS:
            return
        if not (values.is_cpu and lie_within(values, _engine.LARGEST_ORDINARY)):
            sides = values, values.nan_to_num(0, 0, 0)
            self.add(block, torch.stack([torch.linalg.vector_norm(v, math.inf) for v in sides]))

    def add(self, block: Copy[LazyTensor], magnitudes: torch.Tensor) -> None:
        """The largest of all, with NaN on top, and the largest finite one. 0 may mean ordinary."""
        self._found.append((block.name, block.tensor.dtype, magnitudes))

    def report(self) -> None:
        if not self._found:
            return
        numbers = torch.stack([magnitudes for _, _, magnitudes in self._found]).tolist()
        for (name, held, magnitudes), (top, finite) in zip(self._found, numbers, strict=True):
            if not top <= _engine.LARGEST_ORDINARY:
                cast = element_of(magnitudes.dtype), element_of(held)
                extreme = Extreme(name, None, *cast, finite, math.isnan(top), math.isinf(top))
                self._reading.findings.extremes.append(extreme)
