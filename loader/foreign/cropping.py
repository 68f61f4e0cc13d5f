"""Finding tensors that are larger than the model: a loader that narrows crops them silently."""

from collections.abc import Callable, Iterable

from shardload.loader.core.errors import quote
from shardload.loader.foreign.feed import FedTensor
from shardload.loader.transfer.extents import Extent

Shares = Callable[[str, Extent], int | None]
"""Into how many different shares, at most, the ranks cut what goes to this place of this tensor.

None where that is not known.
"""


def cropped(history: Iterable[FedTensor], shares: Shares) -> list[str]:
    """A problem for each tensor of which all ranks together leave a part. Needs no other rank."""
    problems = []
    for fed in history:
        if fed.computed_on or not fed.copies or fed.copies[0][0].nbytes >= fed.value.nbytes:
            continue
        counts = {part: shares(name, place) for part, name, place in fed.copies}
        if not all(counts.values()):
            continue
        taken = sum(part.nbytes * (count or 0) for part, count in counts.items())
        if taken < fed.value.nbytes and (set(counts.values()) == {1} or _is_even(fed)):
            problems.append(
                f"{quote(fed.name)} has the shape {list(fed.value.shape)}, but the model has "
                f"room for only {taken // fed.value.element.size:,} of its "
                f"{fed.value.numel():,} elements"
            )
    return problems


def _is_even(fed: FedTensor) -> bool:
    """Whether this rank's slice looks like one of equal shares, so that it tells their size.

    The short shares of an uneven split reach the end, or start at no multiple of their length.
    """
    parts = [part for part, _, _ in fed.copies]
    first = min(parts)
    if len(first.shape) != len(fed.value.shape):
        return False
    cuts = zip(first.shape, first.strides, fed.value.shape, strict=True)
    length = min((n * stride for n, stride, whole in cuts if n != whole), default=0)
    if not length or first.start % (length * first.element_size):
        return False
    return max(part.stop for part in parts) < fed.value.nbytes
