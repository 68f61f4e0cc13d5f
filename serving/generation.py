"""Generating one sequence."""

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from shardload.loader.core.errors import UsageError, quote, quote_some
from shardload.loader.core.report import warn_of
from shardload.parallel.models.stepping import as_text_model
from shardload.parallel.models.text import TextLimits, TextModel
from shardload.serving.model_settings import ModelSettings
from shardload.serving.sampling import Choices, is_number


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    """The new tokens, with the stop token if one ended them."""
    logprobs: list[float]
    """The model's own for each new token, before temperature, penalties and the like."""
    finish_reason: Literal["stop", "length"]


class _DefaultCount(int):
    """Tells a default from the same value given by the caller, which wins over the model's."""


class _DefaultNumber(float):
    """The same for a float."""


_MAX_TOKENS, _GREEDY, _ALL_TOKENS = _DefaultCount(64), _DefaultNumber(0), _DefaultNumber(1)


def generate(
    model: TextModel | torch.nn.Module,
    token_ids: Sequence[int] | torch.Tensor,
    *,
    max_tokens: int = _MAX_TOKENS,
    temperature: float = _GREEDY,
    top_p: float = _ALL_TOKENS,
    seed: int | None = None,
    top_k: int | None = None,
    repetition_penalty: float | None = None,
    generation_config: bool | None = None,
) -> Generation:
    """Continue one prompt, greedily unless `temperature` or the model's settings say otherwise.

    All ranks make the same call and get the same result. It ends at a stop token, after
    `max_tokens`, or where the model's context is full. The model's own settings replace the
    defaults, unless `generation_config` is False.
    """
    # Not the current GPU, which is the first on every rank unless the caller has set it.
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    device = next((weight.device for weight in weights), torch.device("cuda"))
    model = as_text_model(model)
    limits = model.text_limits
    prompt = checked_prompt(token_ids, limits)
    choices = Choices(
        None if temperature is _GREEDY else temperature,
        None if top_p is _ALL_TOKENS else top_p,
        top_k,
        repetition_penalty,
    )
    if generation_config not in (None, True, False):
        raise UsageError(f"generation_config is {quote(generation_config)}; give True or False")
    own = ModelSettings(limits, generation_config)
    warn_of(own.warnings)
    if max_tokens is _MAX_TOKENS:
        max_tokens = own.max_tokens(prompt, max_tokens)
    max_tokens = _checked_count(max_tokens)
    if limits.max_length is not None and limits.decoder_start is None:
        max_tokens = min(max_tokens, limits.max_length - len(prompt))
    elif limits.max_length is not None:
        max_tokens = min(max_tokens, limits.max_length - 1)
    sampler = own.sampler(choices, seed, prompt, max_tokens)
    model.parallel_group.require_same(  # All but the seed, of which only rank 0's counts.
        {
            "the prompt, as token ids,": prompt,
            "max_tokens": max_tokens,
            "the set of stop tokens": limits.stop_tokens,
            "generation_config": generation_config,
            **vars(choices),
        },
        device,
    )

    tokens: list[int] = []
    logprobs: list[float] = []
    with torch.inference_mode():
        steps = model.decoding(prompt, max_tokens)
        while len(tokens) < max_tokens:
            logits = (steps.send(tokens[-1]) if tokens else next(steps)).float()
            # Rank 0 decides: without a seed, each rank would draw a token of its own.
            drawn = torch.tensor([sampler.choose(logits, tokens)], device=logits.device)
            tokens.append(int(model.parallel_group.broadcast(drawn)))
            logprobs.append(float(logits.log_softmax(-1)[tokens[-1]]))
            if tokens[-1] in limits.stop_tokens:
                return Generation(tokens, logprobs, "stop")
    return Generation(tokens, logprobs, "length")


def _checked_count(max_tokens: int) -> int:
    if not (is_number(max_tokens) and max_tokens >= 1 and min(max_tokens, 1e18) % 1 == 0):
        raise UsageError(f"max_tokens is {quote(max_tokens)}; it must be a whole number, 1 or more")
    return int(min(max_tokens, sys.maxsize // 2))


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
