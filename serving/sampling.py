"""Choosing the next token."""

import math

import torch

from shardload.loader.core.errors import CheckpointError, UsageError


class Sampler:
    """Greedy at temperature 0. It draws on the CPU, so a seed means the same on every device."""

    def __init__(
        self, temperature: float = 0.0, top_p: float = 1.0, seed: int | None = None
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise UsageError(f"the temperature is {temperature}; it must be 0 or more")
        if not 0 <= top_p <= 1:
            raise UsageError(f"top_p is {top_p}; it must be from 0 to 1")
        self.temperature, self.top_p = temperature, top_p
        self._generator = torch.Generator()
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed % 2**64)

    def choose(self, logits: torch.Tensor) -> int:
        best = logits.max()
        if not best.isfinite():
            raise CheckpointError(
                "the model's logits are not finite; if it runs in float16, use bfloat16 or "
                "float32, and otherwise check its files with `shardload verify`"
            )
        if self.temperature == 0:
            return int(logits.argmax())
        scores = (logits.cpu().double() - float(best)) / self.temperature
        chances = scores.softmax(-1)
        if self.top_p < 1:
            ranked, tokens = chances.sort(descending=True, stable=True)
            chances[tokens[1:][ranked.cumsum(0)[:-1] >= self.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))
