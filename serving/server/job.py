"""One sequence that the server generates."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from shardload.loader.core.errors import CheckpointError
from shardload.parallel.kv_cache import CachedSequence
from shardload.serving.sampling import Sampler, require_finite
from shardload.serving.text_stream import TextStream

_IMPOSSIBLE = -9999.0  # As OpenAI has it: JSON has no infinity.

Ending = Literal["stop", "length", "cancelled", "failed"]


class Scored(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens in its place, best first."""


def score(logits: torch.Tensor, tokens: Sequence[int], top: int) -> list[Scored]:
    """Each row of `logits` predicts one of `tokens`."""
    require_finite(logits)
    scored = []
    for row, token in zip(logits, tokens, strict=True):
        logprobs = row.float().log_softmax(-1).clamp(min=_IMPOSSIBLE)
        values, ids = logprobs.topk(min(top, len(logprobs)))
        own = float(logprobs[token]) if token < len(logprobs) else _IMPOSSIBLE
        scored.append(Scored(token, own, list(zip(ids.tolist(), values.tolist(), strict=True))))
    return scored


class Part(NamedTuple):
    """One job's share of a step. It travels to the other ranks as JSON."""

    tokens: list[int]
    pages: list[int]
    cached: int
    """How many tokens come before these."""
    rows: int = 1
    """How many of the last tokens need their logits."""


class Update(NamedTuple):
    text: str
    """New text, or the reason of a failure."""
    ending: Ending | None = None
    scored: Scored | None = None


@dataclass(eq=False)
class Completion:
    """One sequence to generate. Another thread may set `cancelled`."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    text: TextStream
    stop_tokens: Collection[int]
    emit: Callable[[Update], object]
    """Gets an update for each new token, and at last exactly one that has an ending."""
    top_logprobs: int | None = None
    """None if no logprobs are wanted."""
    prompt_scores: list[Scored] | None = None
    """An empty list asks for them. It is full before the first update: all tokens but the first."""
    output: list[int] = field(default_factory=list)
    cached: CachedSequence = field(default_factory=CachedSequence)
    cancelled: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def uncached(self, limit: int) -> list[int]:
        start = self.cached.length
        if start >= len(self.prompt):
            return self.output[start - len(self.prompt) :][:limit]
        return (self.prompt[start : start + limit] + self.output)[:limit]

    def part(self, tokens: list[int]) -> Part:
        end, rows = self.cached.length + len(tokens), 1
        if self.prompt_scores is not None and not self.output:
            rows = max(1, end - max(self.cached.length, len(self.prompt_scores)))
        return Part(tokens, self.cached.pages, self.cached.length, rows)

    def take(self, part: Part, logits: torch.Tensor) -> Update | None:
        """Use the logits of a step. Once the whole prompt is in, they give the next token."""
        end = self.cached.length = part.cached + len(part.tokens)
        try:
            if self.prompt_scores is not None:
                tokens = self.prompt[len(self.prompt_scores) + 1 : end + 1]
                self.prompt_scores += score(logits[: len(tokens)], tokens, self.top_logprobs or 0)
            return self._next_token(logits[-1].float()) if end == self.length else None
        except CheckpointError as error:
            return Update(str(error), "failed")

    def _next_token(self, logits: torch.Tensor) -> Update:
        if not self.max_tokens:
            return Update("", "length")
        token, scored = self.sampler.choose(logits, self.output), None
        if self.top_logprobs is not None:
            (scored,) = score(logits[None], [token], self.top_logprobs)
        self.output.append(token)
        stopped = token in self.stop_tokens
        text = "" if stopped else self.text.add(token)
        if not (stopped or self.text.stopped or len(self.output) >= self.max_tokens):
            return Update(text, None, scored)
        text += self.text.finish()
        return Update(text, "stop" if stopped or self.text.stopped else "length", scored)
