"""The embedding and the LM head, split by vocabulary. Neither has padding rows."""

from typing import Unpack

import torch
from torch.nn import functional

from shardload.parallel.group import ParallelGroup
from shardload.parallel.layer import Placement
from shardload.parallel.linear import ColumnParallelLinear
from shardload.parallel.splits import share


class VocabParallelEmbedding(ColumnParallelLinear):
    """Each rank looks up the tokens in its rows, and the results are summed."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, **placement: Unpack[Placement]
    ) -> None:
        super().__init__(embedding_dim, num_embeddings, **placement)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return look_up(inputs, self.weight, self.rows, self.num_embeddings, self.parallel_group)


def look_up(
    tokens: torch.Tensor, weight: torch.Tensor, rows: range, total: int, group: ParallelGroup
) -> torch.Tensor:
    """`weight` is this rank's `rows` of a table of `total`."""
    if group.size == 1:
        return functional.embedding(tokens, weight)
    # No rank would claim such a token, and it would silently become a row of zeros.
    known = ((tokens >= 0) & (tokens < total)).all()
    torch._assert_async(known, "a token id is outside the vocabulary")
    if not rows:
        return group.all_reduce(weight.new_zeros(*tokens.shape, weight.shape[1]))
    elsewhere = (tokens < rows.start) | (tokens >= rows.stop)
    found = functional.embedding((tokens - rows.start).masked_fill(elsewhere, 0), weight)
    return group.all_reduce(found.masked_fill(elsewhere.unsqueeze(-1), 0))


class ParallelLMHead(ColumnParallelLinear):
    """Gives every rank the logits of the whole vocabulary. It can share the embedding's weight."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        bias: bool = False,
        **placement: Unpack[Placement],
    ) -> None:
        super().__init__(embedding_dim, num_embeddings, bias, **placement)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        group = self.parallel_group
        widths = [len(share(self.output_size, group.size, rank)) for rank in range(group.size)]
        return group.all_gather(super().forward(inputs), widths)
