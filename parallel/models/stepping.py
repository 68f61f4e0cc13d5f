"""Generating with any model of transformers, one token at a time.

transformers' own `generate` prepares the cache, the positions and the encoder's output, since each
architecture has its ways. Only the loop is ours, so that the caller can choose every token.
"""

import copy
import functools
import inspect
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import torch

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import Settings
from shardload.loader.core.errors import UsageError, quote
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models.generation_config import read_generation_settings, that_matter
from shardload.parallel.models.text import TextLimits, TextModel, stop_tokens_in

_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")


def enable_generation(model: Any, checkpoint: Checkpoint, group: ParallelGroup) -> None:
    """Give a model of transformers its ranks, and generation settings that follow reloads."""
    model.parallel_group = group
    model.attributes_from = functools.partial(_attributes, model.config)
    for name, value in model.attributes_from(checkpoint).items():
        setattr(model, name, value)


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
            model.config, that_matter(vars(model.generation_config)), f"the {type(model).__name__}"
        )

    def decoding(
        self, prompt: Sequence[int], max_tokens: int, rows: int | None = None
    ) -> Generator[torch.Tensor, int, None]:
        """With `rows`, the first logits are a matrix: those after the prompt's last tokens."""
        model, tokens, config, state = self._prepare(prompt)
        keep = {"logits_to_keep": rows} if rows and "logits_to_keep" in state else {}
        output = model._prefill(tokens, config, {**state, **keep})
        logits = output.logits[0, -rows:] if rows else output.logits[0, -1]
        while True:
            state = model._update_model_kwargs_for_generation(
                output, state, is_encoder_decoder=model.config.is_encoder_decoder
            )
            tokens = torch.cat([tokens, tokens.new_tensor([[(yield logits)]])], dim=1)
            new = 1 if state["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=new, **state)
            output = model(**inputs, return_dict=True)
            logits = output.logits[0, -1]

    def _prepare(self, prompt: Sequence[int]) -> tuple[Any, torch.Tensor, Any, dict[str, Any]]:
        from transformers import Cache, GenerationConfig

        # A shallow copy, without the settings that would ask for beams or for a static cache.
        # A dynamic cache takes its shapes from the tensors that it gets: this rank's heads.
        model = copy.copy(self._model)
        text_config = model.config.get_text_config(decoder=True)
        model.generation_config = GenerationConfig(
            decoder_start_token_id=self.text_limits.decoder_start,
            # Training turns the cache off in a config, so ask the architecture.
            use_cache=getattr(type(text_config), "use_cache", True) is not False,
            max_new_tokens=1,
        )
        inputs = {"input_ids": torch.tensor([prompt], device=model.device)}
        if "attention_mask" in inspect.signature(model.forward).parameters:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        try:
            model, tokens, config, state = model.generate(
                **inputs, generation_config=model.generation_config, custom_generate=_hand_over
            )
        except (TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"a {type(model).__name__} cannot start from text alone ({quote(str(error))}); "
                "if it needs an image, call its own generate"
            ) from error
        # A T5's cache would have the encoder's depth. Given none, the model makes its own.
        if getattr(model.config, "num_decoder_layers", None):
            state = {key: value for key, value in state.items() if not isinstance(value, Cache)}
        return model, tokens, config, state


def _hand_over(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **state: Any,
) -> tuple[Any, torch.Tensor, Any, dict[str, Any]]:
    """Stands where transformers' loop would run, and returns what that loop would get.

    `model` may be a part of the whole: some image-text models let their language model generate.
    """
    return model, input_ids, generation_config, state


def _attributes(config: Any, checkpoint: Checkpoint) -> dict[str, object]:
    from transformers import GenerationConfig

    if checkpoint.config is None:
        return {}  # A reload of bare weights changes no setting.
    limits = _limits(config, read_generation_settings(checkpoint), checkpoint.source)
    # For the model's own `generate`. The constructor would refuse, or log, what ours does not use.
    own = GenerationConfig.from_model_config(config)
    vars(own).update(limits.settings, cache_implementation=None)
    if limits.decoder_start is not None:
        own.decoder_start_token_id = limits.decoder_start
    return {"generation_config": own, "text_limits": limits}


def _limits(config: Any, settings: Mapping[str, Any], source: str) -> TextLimits:
    text = config.get_text_config(decoder=True)
    lengths = (getattr(text, name, None) for name in _CONTEXT_NAMES)
    context = next((length for length in lengths if length and length > 0), None)
    start = _decoder_start(config, settings, source) if config.is_encoder_decoder else None
    return TextLimits(text.vocab_size, context, stop_tokens_in(settings, source), settings, start)


def _decoder_start(config: Any, stated: Mapping[str, Any], source: str) -> int:
    key, text = "decoder_start_token_id", config.get_text_config(decoder=True)
    choices = (
        layer.get(name)
        for name in (key, "bos_token_id")
        for layer in (stated, vars(config), vars(text))
    )
    settings = Settings({key: next((token for token in choices if token is not None), None)})
    token = settings.size(key, minimum=0)
    if token >= text.vocab_size:
        settings.reject(key, f"the vocabulary has {text.vocab_size} tokens")
    settings.check(f"the config of {source}")
    return token
