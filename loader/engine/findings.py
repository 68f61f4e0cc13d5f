"""What was noticed in the values that passed. loader/damage says what it means for a load."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardload.loader.core import dtypes
from shardload.loader.core.dtypes import OVERFLOW_HEADING, ElementType, overflow_problem
from shardload.loader.core.errors import refuse_if
from shardload.loader.core.files import ByteSource

# The smallest float32 that each type rounds to infinity. Every cast passes through float32.
_ROUNDS_TO_INFINITY = {
    dtypes.FLOAT16: 65520.0,
    dtypes.BFLOAT16: float.fromhex("0x1.ffp127"),
    dtypes.FLOAT32: float("inf"),
}


class Extreme(NamedTuple):
    """Some values of the tensor `name` are not finite, or are too large for float16."""

    name: str
    file: ByteSource | None
    """None for values that were computed."""
    element: ElementType
    held: ElementType
    """What they were cast to."""
    largest: float
    """Of the finite magnitudes."""
    has_nan: bool
    has_infinity: bool

    @property
    def overflowed(self) -> bool:
        if self.held is self.element or self.held not in _ROUNDS_TO_INFINITY:
            return False
        with np.errstate(over="ignore"):
            return float(np.float32(self.largest)) >= _ROUNDS_TO_INFINITY[self.held]


@dataclass
class Findings:
    extremes: list[Extreme] = field(default_factory=list)
    zeros: dict[ByteSource, set[int]] = field(default_factory=dict)
    """Offsets at which something that was read begins or ends with zero bytes."""

    def refuse_overflows(self) -> None:
        casts = {(e.name, e.element, e.held): None for e in self.extremes if e.overflowed}
        refuse_if(sorted(overflow_problem(*cast) for cast in casts), OVERFLOW_HEADING)
