"""What `generate` needs of a model."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, runtime_checkable

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models.generation_config import read_generation_settings


@dataclass(frozen=True)
class TextLimits:
    vocab_size: int
    max_length: int | None
    """Of the prompt and the new tokens together."""
    stop_tokens: frozenset[int]
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """From generation_config.json. They are checked when they are used."""
    decoder_start: int | None = None
    """If the prompt goes to an encoder, the token that the new ones follow."""

    def following(self, checkpoint: Checkpoint) -> Self:
        """With the checkpoint's stop tokens and generation settings."""
        settings = read_generation_settings(checkpoint)
        return replace(
            self, stop_tokens=stop_tokens_in(settings, checkpoint.source), settings=settings
        )


@runtime_checkable
class TextModel(Protocol):
    parallel_group: ParallelGroup
    text_limits: TextLimits

    def decoding(
        self, prompt: Sequence[int], max_tokens: int
    ) -> Generator[torch.Tensor, int, None]:
        """Yields the logits of the next token, and is sent the token that was chosen."""


def stop_tokens_in(settings: Mapping[str, Any], source: str) -> frozenset[int]:
    stated = settings.get("eos_token_id", [])
    tokens = stated if isinstance(stated, list) else [stated]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in tokens):
        raise CheckpointError(
            f"the eos_token_id of {source} is {quote(stated)}; "
            "it must be a token id or a list of them"
        )
    return frozenset(map(int, tokens))
