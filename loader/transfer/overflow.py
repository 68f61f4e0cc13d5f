"""Finding casts by torch that turned a finite value into an infinite one."""

import functools
from collections.abc import Iterable

import torch

from shardload.loader.dtypes import OVERFLOW_HEADING, PLAIN_FLOATS, element_of, overflow_problem
from shardload.loader.errors import refuse_if

Cast = tuple[str, torch.dtype, torch.dtype]
"""A tensor's name, the dtype that its values had, and the one that they were given."""


@functools.cache
def can_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    if element_of(source) not in PLAIN_FLOATS or not target.is_floating_point:
        return False
    return torch.finfo(source).max > torch.finfo(target).max


def overflow_flag(values: torch.Tensor, cast: torch.Tensor) -> torch.Tensor | None:
    """A 0-d bool, or None if it is surely false. For values on a GPU, it never waits."""
    if not can_overflow(values.dtype, cast.dtype) or not values.numel():
        return None
    limit = torch.finfo(cast.dtype).max
    if values.is_cpu:  # One pass, with no temporary, settles nearly every case.
        low, high = (bound.item() for bound in torch.aminmax(values))
        if -limit <= low <= high <= limit:
            return None
    # Most 8-bit floats have no infinity: they saturate, or give NaN.
    beyond = cast.isinf() if cast.itemsize > 1 else values.abs() > limit
    # An infinity stays one, so any difference is a finite value that became infinite.
    return (beyond != values.isinf().to(beyond.device)).any()


def refuse_overflows(casts: Iterable[Cast]) -> None:
    problems = (overflow_problem(name, element_of(a), element_of(b)) for name, a, b in casts)
    refuse_if(list(dict.fromkeys(problems)), OVERFLOW_HEADING)
