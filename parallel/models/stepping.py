"""Generating with any model of transformers, one token at a time.

transformers' own `generate` prepares the cache, the positions and the encoder's output, since each
architecture has its ways. Only the loop is ours, so that the caller can choose every token.
"""

import copy
import inspect
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models.text import TextLimits, TextModel, read_generation_settings

_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_FRAMING_TOKENS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")


def enable_generation(model: Any, checkpoint: Checkpoint, group: ParallelGroup) -> None:
    """Give a model of transformers its ranks and the checkpoint's generation settings."""
    model.parallel_group = group
    for name, value in generation_attributes(model, checkpoint).items():
        setattr(model, name, value)


def generation_attributes(model: Any, checkpoint: Checkpoint) -> dict[str, object]:
    from transformers import GenerationConfig

    own = GenerationConfig.from_model_config(model.config)
    settings = read_generation_settings(checkpoint, own.to_diff_dict())
    for key in settings.keys() & vars(own).keys():
        setattr(own, key, settings[key])
    return {"generation_config": own, "text_limits": _limits(model, settings, checkpoint.source)}


def as_text_model(model: Any) -> TextModel:
    if isinstance(model, TextModel):
        return model
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise UsageError(f"a {type(model).__name__} does not generate text here")
    return SteppedModel(model)


class SteppedModel:
    """The `TextModel` of a model of transformers, whether it is sharded or as it came."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.parallel_group: ParallelGroup = getattr(model, "parallel_group", ParallelGroup())
        self.text_limits: TextLimits = getattr(model, "text_limits", None) or _limits(
            model, model.generation_config.to_diff_dict(), f"the {type(model).__name__}"
        )

    def decoding(
        self, prompt: Sequence[int], max_tokens: int
    ) -> Generator[torch.Tensor, int, None]:
        model, tokens, config, state = self._prepare(prompt)
        output = model._prefill(tokens, config, state)
        while True:
            state = model._update_model_kwargs_for_generation(
                output, state, is_encoder_decoder=model.config.is_encoder_decoder
            )
            logits, output = output.logits[0, -1], None  # Free the rest of a long prompt's.
            tokens = torch.cat([tokens, tokens.new_tensor([[(yield logits)]])], dim=1)
            new = 1 if state["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=new, **state)
            output = model(**inputs, return_dict=True)

    def last_logits(self, prompt: Sequence[int], count: int) -> torch.Tensor:
        """The logits that follow each of the prompt's last `count` tokens."""
        model, tokens, config, state = self._prepare(prompt)
        if "logits_to_keep" in state:
            state["logits_to_keep"] = count
        logits: torch.Tensor = model._prefill(tokens, config, state).logits[0, -count:]
        return logits

    def _prepare(self, prompt: Sequence[int]) -> tuple[Any, torch.Tensor, Any, dict[str, Any]]:
        from transformers import GenerationConfig, GenerationMixin

        # A shallow copy, without the settings that would ask for beams or for a static cache.
        # A dynamic cache takes its shapes from the tensors that it gets: this rank's heads.
        model = copy.copy(self._model)
        model.generation_config = GenerationConfig(
            **{key: getattr(model.generation_config, key) for key in _FRAMING_TOKENS},
            # Training turns the cache off in a config, so ask the architecture.
            use_cache=getattr(type(_text_config(model)), "use_cache", True) is not False,
            max_new_tokens=1,
        )
        inputs = {"input_ids": torch.tensor([prompt], device=model.device)}
        if "attention_mask" in inspect.signature(model.forward).parameters:
            # Otherwise a padding token in the prompt would be hidden.
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        prepared: Any = GenerationMixin.generate(model, **inputs, custom_generate=_hand_over)
        return model, *prepared


def _hand_over(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **state: Any,
) -> tuple[torch.Tensor, Any, dict[str, Any]]:
    """Stands where transformers' loop would run, and returns what that loop would get."""
    return input_ids, generation_config, state


def _text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def _limits(model: Any, settings: Mapping[str, Any], source: str) -> TextLimits:
    config = _text_config(model)
    lengths = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    context = next((length for length in lengths if length and length > 0), None)
    return TextLimits.of(
        config.vocab_size, context, settings, source, bool(model.config.is_encoder_decoder)
    )
