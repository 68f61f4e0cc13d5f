"""Casts by torch that must not turn a finite value into an infinite one."""

import functools

import torch

from shardload.loader.core.dtypes import (
    OVERFLOW_HEADING,
    PLAIN_FLOATS,
    element_of,
    overflow_problem,
)
from shardload.loader.core.errors import refuse_if


@functools.cache
def can_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    if element_of(source) not in PLAIN_FLOATS or not target.is_floating_point:
        return False
    return torch.finfo(source).max > torch.finfo(target).max


def store(name: str, target: torch.Tensor, values: torch.Tensor) -> None:
    """`target.copy_(values)`, but a finite value must not become infinite."""
    target, values = target.detach(), values.detach()
    if _overflowed(values, target.copy_(values)):
        cast = element_of(values.dtype), element_of(target.dtype)
        refuse_if([overflow_problem(name, *cast)], OVERFLOW_HEADING)


def lie_within(values: torch.Tensor, limit: float) -> bool:
    """For values on the CPU. One pass, with no temporary, settles nearly every case."""
    low, high = (bound.item() for bound in torch.aminmax(values))
    return -limit <= low <= high <= limit


def _overflowed(values: torch.Tensor, cast: torch.Tensor) -> bool:
    if not can_overflow(values.dtype, cast.dtype) or not values.numel():
        return False
    limit = torch.finfo(cast.dtype).max
    if values.is_cpu and lie_within(values, limit):
        return False
    # Most 8-bit floats have no infinity: they saturate, or give NaN.
    beyond = cast.isinf() if cast.itemsize > 1 else values.abs() > limit
    # An infinity stays one, so any difference is a finite value that became infinite.
    return bool((beyond != values.isinf().to(beyond.device)).any())
