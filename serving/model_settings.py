"""A model's own generation settings: following them as transformers does, or naming them."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.report import Note
from shardload.loader.core.settings import Settings
from shardload.parallel.models import generation_config as keys
from shardload.parallel.models.text import TextLimits
from shardload.serving.sampling import Choices, Sampler, require_finite

_ORIGIN = "the model's generation config"
_DEFAULT_TOP_K = 50  # transformers', where a config says nothing.
_LEAST_TEMPERATURE = 1e-30  # Dividing by less would overflow float32.


class ModelSettings:
    """`follow` is True to apply them, False to leave them out, and None to warn and leave them out.

    Settings that are followed are checked at once.
    """

    def __init__(self, limits: TextLimits, follow: bool | None) -> None:
        self._limits, self._follow = limits, follow
        self._values: dict[str, Any] = {}
        self._doubts: list[Note] = []
        if follow:
            settings = Settings(limits.settings)
            self._values = _read(settings, limits.vocab_size)
            self._doubts = settings.check(_ORIGIN)
            # transformers checks the rest as it builds the processors, or at their first use.
            self.sampler(Choices(), 0, [0], 2).choose(torch.zeros(limits.vocab_size))

    def warnings(self, given: Mapping[str, Any]) -> list[Note]:
        """`given` has the caller's own choices, which replace the model's."""
        if self._follow is not None:
            return self._doubts
        stated = self._limits.settings
        moot = {*keys.SPECIAL_TOKENS, *keys.FLAGS, *given}
        if "max_tokens" in given:
            moot.update(keys.MOST_TOKENS)
        if not given.get("temperature", stated.get("do_sample")):
            moot.update(keys.SAMPLING)
        elif "temperature" in given:
            moot.add("do_sample")
        left_out = ", ".join(
            f"{key}={quote(value)}"
            for key, value in stated.items()
            if key not in moot and keys.FIELDS.is_set(key, value)
        )
        reason = (
            f"these settings are not applied: {left_out}. Pass --generation-config "
            "(generation_config=True) to apply them, or --no-generation-config (False) to go "
            "without this warning"
        )
        return [Note("warning", _ORIGIN, reason)] if left_out else []

    def max_tokens(self, prompt: Sequence[int], default: int) -> int:
        """For a caller who names no limit."""
        if "max_new_tokens" in self._values:
            return int(self._values["max_new_tokens"])
        if "max_length" in self._values:
            return max(1, int(self._values["max_length"]) - len(self._context(prompt)))
        return default

    def sampler(
        self,
        choices: Choices,
        seed: int | None,
        prompt: Sequence[int],
        max_tokens: int,
        default_temperature: float = 0.0,
    ) -> Sampler:
        context = self._context(prompt)
        if not self._follow:
            return Sampler(
                Choices(**{"temperature": default_temperature, **choices.given}), seed, context
            )
        given = {name: (int if name == "top_k" else float)(v) for name, v in choices.given.items()}
        values = {"top_k": _DEFAULT_TOP_K, **self._values, **given}
        if "temperature" in given:
            values["do_sample"] = True
        greedy = 0 <= values.get("temperature", 1) < _LEAST_TEMPERATURE
        values["do_sample"] = values.get("do_sample", False) and not greedy
        values["max_length"] = len(context) + max_tokens
        if "min_new_tokens" in values:
            values["min_length"] = len(context) + values["min_new_tokens"]
        return _TransformersSampler(values, self._limits, seed, prompt, context)

    def _context(self, prompt: Sequence[int]) -> Sequence[int]:
        start = self._limits.decoder_start
        return prompt if start is None else [start]


def _read(settings: Settings, vocab_size: int) -> dict[str, Any]:
    """With the types that transformers insists on: a penalty of 2 must be 2.0."""
    settings.review(keys.FIELDS)

    def token_ids(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [token_ids(key, item) for item in value]
        if type(value) in (int, float) and value % 1 == 0 and 0 <= value < vocab_size:
            return int(value)
        settings.reject(key, f"it must hold token ids below {vocab_size}")
        return 0

    values: dict[str, Any] = {}
    for key, value in settings.values.items():
        if key in (*keys.MOST_TOKENS, *keys.COUNTS, "top_k"):
            minimum = {"top_k": -1, **dict.fromkeys(keys.MOST_TOKENS, 1)}.get(key, 0)
            values[key] = max(0, settings.size(key, minimum=minimum))  # -1 is vLLM's "off".
        elif key in (*keys.SAMPLING_NUMBERS, *keys.PENALTIES):
            values[key] = settings.number(key, positive=key in keys.PENALTIES)
        elif key in (*keys.FLAGS, "do_sample"):
            values[key] = settings.flag(key)
        elif key in keys.TOKEN_IDS and value != []:
            values[key] = token_ids(key, value)
        elif key in keys.PAIRS and value:
            values[key] = value
    if not keys.FIELDS.is_set("max_length", values.get("max_length")):
        values.pop("max_length", None)
    return values


class _TransformersSampler(Sampler):
    """transformers' own logits processors, in its order and its precision."""

    def __init__(
        self,
        values: Mapping[str, Any],
        limits: TextLimits,
        seed: int | None,
        prompt: Sequence[int],
        context: Sequence[int],
    ) -> None:
        from transformers import GenerationConfig, GenerationMixin

        super().__init__(None, seed, context)
        self._draws = values["do_sample"]
        config, stops = GenerationConfig(), sorted(limits.stop_tokens)
        vars(config).update(values, _eos_token_tensor=torch.tensor(stops) if stops else None)
        builder: Any = GenerationMixin()
        builder.config = SimpleNamespace(is_encoder_decoder=limits.decoder_start is not None)
        try:
            self._processors = builder._get_logits_processor(
                config, len(context), torch.tensor([prompt]), device="cpu"
            )
        except Exception as error:
            raise _unusable(error) from error

    def choose(self, logits: torch.Tensor, output: Sequence[int] = ()) -> int:
        require_finite(logits)
        tokens = torch.tensor([[*self._context, *output]])
        try:
            scores = self._processors(tokens, logits.float().cpu()[None].clone())[0]
            return self._draw(scores.softmax(-1)) if self._draws else int(scores.argmax())
        except Exception as error:
            raise _unusable(error) from error


def _unusable(error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{_ORIGIN} cannot be used, since transformers says {quote(str(error))}; "
        "correct generation_config.json, or generate without it"
    )
