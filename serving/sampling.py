"""Choosing the next token."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import torch

from shardload.loader.core.errors import CheckpointError, UsageError, quote


@dataclass(frozen=True)
class Choices:
    """What the caller says about sampling. None leaves a setting to the defaults."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            allowed, wording = _RANGES[name]
            if not (is_number(value) and allowed(value)):
                raise UsageError(f"{name} is {quote(value)}; it must be {wording}")

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


_RANGES: dict[str, tuple[Any, str]] = {
    "temperature": (lambda value: 0 <= value < 1e300, "0 or more"),
    "top_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "top_k": (lambda value: value >= 0 and value % 1 == 0, "a whole number; 0 turns it off"),
    "repetition_penalty": (lambda value: 1e-6 <= value <= 1e6, "from 1e-6 to 1e6; 1 turns it off"),
}


def is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def require_finite(logits: torch.Tensor) -> None:
    if not logits.amax(-1).isfinite().all():
        raise CheckpointError(
            "the model's logits are not finite; if it runs in float16, use bfloat16 or "
            "float32, and otherwise check its files with `shardload verify`"
        )


class Sampler:
    """Greedy unless it gets a temperature. It draws on the CPU, so a seed means one thing anywhere.

    `context` has the tokens that the new ones follow.
    """

    def __init__(
        self, choices: Choices | None = None, seed: int | None = None, context: Sequence[int] = ()
    ) -> None:
        self._choices, self._context = choices or Choices(), context
        self._generator = torch.Generator()
        if seed is None:
            self._generator.seed()
        elif is_number(seed) and seed % 1 == 0:
            self._generator.manual_seed(int(seed) % 2**64)
        else:
            raise UsageError(f"the seed is {quote(seed)}; it must be a whole number")

    def choose(self, logits: torch.Tensor, output: Sequence[int] = ()) -> int:
        """The token after `output`, which has the new tokens so far."""
        require_finite(logits)
        choices = self._choices
        if (penalty := choices.repetition_penalty) not in (None, 1):
            seen = torch.tensor([*self._context, *output], device=logits.device)
            seen = seen[seen < len(logits)]  # An embedding may have more rows than the head.
            lower = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
            logits = logits.index_put((seen,), lower)
        if not choices.temperature:
            return int(logits.argmax())
        scores = (logits.cpu().double() - float(logits.max())) / choices.temperature
        if choices.top_k and choices.top_k < len(scores):
            scores[scores < scores.topk(int(choices.top_k)).values[-1]] = -math.inf
        chances = scores.softmax(-1)
        if choices.top_p is not None and choices.top_p < 1:
            ranked, tokens = chances.sort(descending=True, stable=True)
            chances[tokens[1:][ranked.cumsum(0)[:-1] >= choices.top_p]] = 0
        return self._draw(chances)

    def _draw(self, chances: torch.Tensor) -> int:
        return int(torch.multinomial(chances, 1, generator=self._generator))
