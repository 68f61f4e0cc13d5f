"""What linear layers and embeddings of transformers become."""

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from shardload.parallel.embedding import look_up
from shardload.parallel.models.general.cuts import CutLayer
from shardload.parallel.splits import share


class _Linear(CutLayer):
    """The bias is whole on every rank, since models also tie it or add it themselves."""

    @property
    def part(self) -> range:
        return self.cuts["weight"].parts[0]

    @property
    def own_bias(self) -> torch.Tensor | None:
        return None if self.bias is None else self.bias[self.part.start : self.part.stop]


class ColumnLinear(_Linear, nn.Linear):
    """Computes the rank's heads, or its part of an MLP's width."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return functional.linear(input, self.weight, self.own_bias)


class RowLinear(_Linear, nn.Linear):
    """Takes what `ColumnLinear`s gave, and sums the result over the ranks."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self.bias if self.parallel_group.rank == 0 else None  # The sum has it once.
        return self.parallel_group.all_reduce(functional.linear(input, self.weight, bias))


class _EvenShare(_Linear):
    """A rank has an even share of the weight, but the layer's input and output are whole."""

    def whole_weight(self) -> torch.Tensor:
        axis = self.cuts["weight"].axis
        return self.gather(self.weight.movedim(axis, -1)).movedim(-1, axis).contiguous()

    def gather(self, outputs: torch.Tensor) -> torch.Tensor:
        cut, group = self.cuts["weight"], self.parallel_group
        widths = [len(share(cut.shape[cut.axis], group.size, rank)) for rank in range(group.size)]
        return group.all_gather(outputs, widths)


class GatheredLinear(_EvenShare, nn.Linear):
    """Each rank computes some outputs, and all get all of them. It is right in any model."""

    gathers = True

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # A head gets a slice of the last position. For that, in three dimensions, torch would copy
        # a weight that needs no gradient, which takes 80 times as long as the product.
        outputs = functional.linear(input.reshape(-1, input.shape[-1]), self.weight, self.own_bias)
        return self.gather(outputs.view(*input.shape[:-1], outputs.shape[-1]))

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.gather(functional.linear(inputs, self.weight))


class VocabularyHead(GatheredLinear):
    gathers = False  # Logits are gathered in every scheme, so reports count it as split.


class GatheredConv1D(_EvenShare, Conv1D):
    """GPT-2's linear layer, whose weight is (inputs, outputs)."""

    gathers = True
    __repr__ = nn.Module.__repr__

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gather(functional.linear(x, self.weight.T, self.own_bias))


class VocabularyEmbedding(_EvenShare, nn.Embedding):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return look_up(input, self.weight, self.part, self.num_embeddings, self.parallel_group)
