"""What `generate` needs of a model."""

import inspect
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.settings import Settings
from shardload.loader.sources.folder import read_optional_json
from shardload.parallel.group import ParallelGroup

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


@dataclass(frozen=True)
class TextLimits:
    vocab_size: int
    max_length: int | None
    """Of the prompt and the new tokens together."""
    stop_tokens: frozenset[int]
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What generation_config.json says. Only a `generate` that is asked to follow it checks it."""
    encodes_prompt: bool = False
    """The prompt goes to an encoder, so the new tokens do not continue it."""

    @classmethod
    def of(
        cls,
        vocab_size: int,
        max_length: int | None,
        settings: Mapping[str, Any],
        source: str,
        encodes_prompt: bool = False,
    ) -> Self:
        stop_tokens = _stop_tokens(settings.get("eos_token_id"), source)
        return cls(vocab_size, max_length, stop_tokens, settings, encodes_prompt)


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


def read_generation_settings(
    checkpoint: Checkpoint, in_config: Mapping[str, Any]
) -> dict[str, Any]:
    """generation_config.json, or else `in_config`. Special tokens may come from either."""
    stated = read_optional_json(checkpoint.folder, "generation_config.json")
    tokens = {key: in_config.get(key) for key in _SPECIAL_TOKENS}
    layers = (tokens, in_config if stated is None else stated)
    return {key: value for layer in layers for key, value in layer.items() if value is not None}


def read_stop_tokens(checkpoint: Checkpoint) -> frozenset[int]:
    return _stop_tokens(read_generation_setting(checkpoint, "eos_token_id"), checkpoint.source)


def _stop_tokens(stated: Any, source: str) -> frozenset[int]:
    tokens = stated if isinstance(stated, list) else [] if stated is None else [stated]
    if not all(type(token) in (int, float) and token % 1 == 0 for token in tokens):
        raise CheckpointError(
            f"the eos_token_id of {source} is {quote(stated)}; "
            "it must be a token id or a list of them"
        )
    return frozenset(map(int, tokens))
