"""The embedding and the LM head, split by vocabulary. Neither has padding rows."""

from typing import Unpack

import torch
from torch.nn import functional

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
        if self.parallel_group.size == 1:
            return functional.embedding(inputs, self.weight)
        # No rank would claim such a token, and it would silently become a row of zeros.
        known = ((inputs >= 0) & (inputs < self.num_embeddings)).all()
        torch._assert_async(known, "a token id is outside the vocabulary")
        if not self.rows:
            return self.parallel_group.all_reduce(
                self.weight.new_zeros(*inputs.shape, self.embedding_dim)
            )
        elsewhere = (inputs < self.rows.start) | (inputs >= self.rows.stop)
        found = functional.embedding(
            (inputs - self.rows.start).masked_fill(elsewhere, 0), self.weight
        )
        return self.parallel_group.all_reduce(found.masked_fill(elsewhere.unsqueeze(-1), 0))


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
