"""What `generate` needs of a model."""

import inspect
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.settings import Settings
from shardload.loader.sources.folder import read_optional_json
from shardload.parallel.group import ParallelGroup


@dataclass(frozen=True)
class TextLimits:
    vocab_size: int
    max_length: int | None
    """Of the prompt and the new tokens together."""
    stop_tokens: frozenset[int]


@runtime_checkable
class TextModel(Protocol):
    parallel_group: ParallelGroup
    text_limits: TextLimits

    def decoding(
        self, prompt: Sequence[int], max_tokens: int
    ) -> Generator[torch.Tensor, int, None]:
        """Yields the logits of the next token, and is sent the token that was chosen."""


def decode_with_cache(
    model: Any, tokens: Sequence[int], argument: str, **inputs: Any
) -> Generator[torch.Tensor, int, None]:
    """`decoding` for a model of transformers, whose `forward` takes the tokens as `argument`."""
    # The name changed within transformers 5.
    cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    while True:
        inputs[argument] = torch.tensor([tokens], device=model.device)
        output = model(**inputs, use_cache=True)
        inputs[cache] = getattr(output, cache)
        tokens = [(yield output.logits[0, -1])]


def read_generation_setting(checkpoint: Checkpoint, key: str) -> Any:
    """As in transformers, generation_config.json has the last word."""
    generation = read_optional_json(checkpoint.folder, "generation_config.json") or {}
    return Settings(generation).get(key, (checkpoint.config or {}).get(key))


def read_stop_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    stated = read_generation_setting(checkpoint, "eos_token_id")
    tokens = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in tokens):
        raise CheckpointError(
            f"the eos_token_id of {checkpoint.source} is {quote(stated)}; "
            "it must be a token id or a list of them"
        )
    return frozenset(map(int, tokens))
