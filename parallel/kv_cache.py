"""A paged cache of keys and values, and batches of sequences that run against it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import torch

PAGE_TOKENS = 256
"""flash-attn needs a multiple of 256."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(eq=False)
class CachedSequence:
    pages: list[int] = field(default_factory=list)
    length: int = 0
    """How many of its tokens are in the cache."""


class KVCache:
    """A fixed number of pages. Ranks that make the same calls get the same pages."""

    def __init__(
        self, layers: int, pages: int, kv_heads: int, head_size: int, like: torch.Tensor
    ) -> None:
        # Not zeroed: attention reads only what was written, and untouched pages cost no memory.
        self.storage = like.new_empty(layers, 2, pages, PAGE_TOKENS, kv_heads, head_size)
        self._free = list(reversed(range(pages)))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def grow(self, pages: int) -> None:
        """Have that many pages in all. Those in use keep their numbers."""
        old = self.storage
        self.storage = old.new_empty(*old.shape[:2], pages, *old.shape[3:])
        self.storage[:, :, : old.shape[2]] = old
        self._free[:0] = reversed(range(old.shape[2], pages))

    def reserve(self, sequence: CachedSequence, tokens: int) -> None:
        """Give `sequence` room for that many tokens in all."""
        needed = pages_for(tokens) - len(sequence.pages)
        if needed > len(self._free):
            raise MemoryError(f"the KV cache has no room for {tokens} tokens")
        sequence.pages += [self._free.pop() for _ in range(needed)]

    def release(self, sequence: CachedSequence) -> None:
        self._free += reversed(sequence.pages)
        sequence.pages, sequence.length = [], 0


@dataclass(frozen=True)
class UniformBatch:
    """Whole sequences of one length, packed end to end, with no cache.

    It has no list with an item for each sequence, so one compiled graph serves all sizes.
    """

    count: int
    length: int
    device: torch.device

    @property
    def positions(self) -> torch.Tensor:
        return torch.arange(self.length, device=self.device).repeat(self.count)


class Batch:
    """The new tokens of several sequences, packed end to end.

    With a cache, making the batch appends its tokens to `sequences`. Without one, each sequence
    starts at position 0.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        cache: KVCache | None = None,
        sequences: Sequence[CachedSequence] = (),
    ) -> None:
        self.lengths, self.device, self.cache = list(lengths), device, cache
        self.starts = [0, *accumulate(lengths)]
        """Where each sequence begins among the packed tokens, and where the last one ends."""
        self.totals = list(lengths)
        """The length of each sequence, with its earlier tokens."""
        if cache is not None:
            for sequence, count in zip(sequences, lengths, strict=True):
                cache.reserve(sequence, sequence.length + count)
                sequence.length += count
            self.totals = [sequence.length for sequence in sequences]
        self.pages = [list(sequence.pages) for sequence in sequences]

    @cached_property
    def positions(self) -> torch.Tensor:
        return torch.tensor([p for span in self._spans() for p in span], device=self.device)

    @cached_property
    def new_slots(self) -> torch.Tensor:
        """Where each packed token goes among the cache's (pages x PAGE_TOKENS) rows."""
        slots = [
            pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for pages, span in zip(self.pages, self._spans(), strict=True)
            for position in span
        ]
        return torch.tensor(slots, device=self.device)

    @cached_property
    def all_slots(self) -> list[torch.Tensor]:
        """The cache's rows for all tokens of each sequence."""
        within = torch.arange(PAGE_TOKENS, device=self.device)
        firsts = (torch.tensor(pages, device=self.device) * PAGE_TOKENS for pages in self.pages)
        return [
            (first[:, None] + within).flatten()[:total]
            for first, total in zip(firsts, self.totals, strict=True)
        ]

    @cached_property
    def page_table(self) -> torch.Tensor:
        """A row of pages for each sequence. Its padding lies past the sequence's end."""
        width = pages_for(max(self.totals))
        return self._int32([(pages + [0] * width)[:width] for pages in self.pages])

    @cached_property
    def query_bounds(self) -> torch.Tensor:
        return self._int32(self.starts)

    @cached_property
    def key_bounds(self) -> torch.Tensor:
        """Like `query_bounds`, as if the earlier tokens were packed too."""
        return self._int32([0, *accumulate(self.totals)])

    @cached_property
    def key_lengths(self) -> torch.Tensor:
        return self._int32(self.totals)

    def _int32(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _spans(self) -> list[range]:
        return [range(t - n, t) for t, n in zip(self.totals, self.lengths, strict=True)]
