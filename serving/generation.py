"""Generating one sequence."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from shardload.loader.core.errors import UsageError, quote_some
from shardload.parallel.models.stepping import as_text_model
from shardload.parallel.models.text import TextLimits, TextModel
from shardload.serving.sampling import Sampler


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    """The new tokens, with the stop token if one ended them."""
    logprobs: list[float]
    """The model's own for each new token, before temperature and top_p."""
    finish_reason: Literal["stop", "length"]


def generate(
    model: TextModel | torch.nn.Module,
    token_ids: Sequence[int] | torch.Tensor,
    *,
    max_tokens: int = 64,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
) -> Generation:
    """Continue one prompt, greedily unless `temperature` is given.

    All ranks make the same call and get the same result. It ends at a stop token, after
    `max_tokens`, or where the model's context is full.
    """
    model = as_text_model(model)
    limits, sampler = model.text_limits, Sampler(temperature, top_p, seed)
    prompt = checked_prompt(token_ids, limits)
    if max_tokens < 1:
        raise UsageError(f"max_tokens is {max_tokens}; it must be 1 or more")
    if limits.max_length is not None:
        max_tokens = min(max_tokens, limits.max_length - len(prompt))

    tokens: list[int] = []
    logprobs: list[float] = []
    with torch.inference_mode():
        steps = model.decoding(prompt, max_tokens)
        while len(tokens) < max_tokens:
            logits = (steps.send(tokens[-1]) if tokens else next(steps)).float()
            # Rank 0 decides: without a seed, each rank would draw a token of its own.
            drawn = torch.tensor([sampler.choose(logits)], device=logits.device)
            tokens.append(int(model.parallel_group.broadcast(drawn)))
            logprobs.append(float(logits.log_softmax(-1)[tokens[-1]]))
            if tokens[-1] in limits.stop_tokens:
                return Generation(tokens, logprobs, "stop")
    return Generation(tokens, logprobs, "length")


def checked_prompt(token_ids: Sequence[int] | torch.Tensor, limits: TextLimits) -> list[int]:
    if isinstance(token_ids, torch.Tensor):
        token_ids = (token_ids.squeeze(0) if token_ids.dim() == 2 else token_ids).tolist()
    try:
        prompt = [operator.index(token) for token in token_ids]
    except TypeError:
        raise UsageError("the prompt must be one sequence of token ids") from None
    if not prompt:
        raise UsageError("the prompt is empty; give at least one token")
    if unknown := [token for token in prompt if not 0 <= token < limits.vocab_size]:
        raise UsageError(
            f"the token ids {quote_some(unknown)} are outside the vocabulary of {limits.vocab_size}"
        )
    if limits.max_length is not None and len(prompt) >= limits.max_length:
        raise UsageError(
            f"the prompt has {len(prompt)} tokens, which fills the model's context of "
            f"{limits.max_length}; shorten it"
        )
    return prompt
