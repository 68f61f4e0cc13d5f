"""Finding tensors that are larger than the model: a loader that narrows crops them silently."""

from collections.abc import Callable, Iterable

from shardload.loader.core.errors import quote
from shardload.loader.foreign.extents import Extent
from shardload.loader.foreign.lending import Loan

Shares = Callable[[str, Extent], int | None]
"""Into how many different shares, at most, the ranks cut what goes to this place of this tensor.

None where that is not known.
"""


def cropped(loans: Iterable[Loan], shares: Shares) -> list[str]:
    """A problem for each tensor of which all ranks together leave a part. Needs no other rank."""
    problems = []
    for loan in loans:
        if loan.computed_on or not loan.copies:
            continue
        counts = {part: shares(name, place) for part, name, place in loan.copies}
        if not all(counts.values()):
            continue
        taken = sum(part.nbytes * (count or 0) for part, count in counts.items())
        if taken < loan.value.nbytes and (set(counts.values()) == {1} or _is_even(loan)):
            problems.append(
                f"{quote(loan.name)} has the shape {list(loan.value.shape)}, but the model has "
                f"room for only {taken // loan.value.element.size:,} of its "
                f"{loan.value.numel():,} elements"
            )
    return problems


def _is_even(loan: Loan) -> bool:
    """Whether this rank's slice looks like one of equal shares, so that it tells their size.

    The short shares of an uneven split reach the end, or start at no multiple of their length.
    """
    parts = [part for part, _, _ in loan.copies]
    first = min(parts)
    if len(first.shape) != len(loan.value.shape):
        return False
    cuts = zip(first.shape, first.strides, loan.value.shape, strict=True)
    length = min((n * stride for n, stride, whole in cuts if n != whole), default=0)
    if not length or first.start % (length * first.element_size):
        return False
    return max(part.stop for part in parts) < loan.value.nbytes
