"""A model's own generation settings, followed as transformers follows them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from shardload.loader.core.config import Settings
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.core.report import Note
from shardload.parallel.models import generation_config as keys
from shardload.parallel.models.text import TextLimits
from shardload.serving.sampling import Choices, Sampler, require_finite

_ORIGIN = "the model's generation config"
_DEFAULT_TOP_K = 50  # transformers', where a config says nothing.
_LEAST_TEMPERATURE = 1e-30  # Dividing by less would overflow float32.


class ModelSettings:
    """With `follow` False there are none. With True, transformers' defaults fill their gaps."""

    def __init__(self, limits: TextLimits, follow: bool | None, *, has_text: bool = False) -> None:
        """A caller that `has_text` applies `stop_strings`."""
        self._limits, stated = limits, {} if follow is False else dict(limits.settings)
        settings = Settings(stated)
        self.stop_strings = _stop_strings(settings) if has_text else []
        if has_text:
            stated.pop("stop_strings", None)
        self._values = _read(settings, limits.vocab_size)
        if follow or self._values.get("do_sample"):  # Its authors sampled with these defaults.
            self._values = {"do_sample": False, "top_k": _DEFAULT_TOP_K, **self._values}
        self.warnings: list[Note] = settings.check(_ORIGIN)

    def try_out(self) -> None:
        """transformers checks some settings only as it builds its processors, or uses them."""
        self.sampler(Choices(), 0, [0], 2, samples=True).choose(
            torch.zeros(self._limits.vocab_size)
        )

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
        samples: bool = False,
    ) -> Sampler:
        """`samples` holds where neither the caller nor the model says whether to."""
        context, own = self._context(prompt), self._values
        given = {name: (int if name == "top_k" else float)(v) for name, v in choices.given.items()}
        values = {**own, **given}
        draws = "temperature" in given or own.get("do_sample", samples)
        values["do_sample"] = draws and not 0 <= values.get("temperature", 1) < _LEAST_TEMPERATURE
        moot = {*keys.MOST_TOKENS, *(() if values["do_sample"] else keys.SAMPLING)}
        if not any(keys.FIELDS.is_set(key, own[key]) for key in own.keys() - moot):
            # Importing transformers takes seconds.
            temperature = values.get("temperature", 1) if values["do_sample"] else 0
            return Sampler(replace(choices, temperature=temperature), seed, context)
        values["max_length"] = len(context) + max_tokens
        if "min_new_tokens" in values:
            values["min_length"] = len(context) + values["min_new_tokens"]
        return _TransformersSampler(values, self._limits, seed, prompt, context)

    def _context(self, prompt: Sequence[int]) -> Sequence[int]:
        start = self._limits.decoder_start
        return prompt if start is None else [start]


def _stop_strings(settings: Settings) -> list[str]:
    stated = settings.get("stop_strings", [])
    strings = stated if isinstance(stated, list) else [stated]
    if not all(isinstance(string, str) and string for string in strings):
        settings.reject("stop_strings", "it must be a list of texts, none of them empty")
    return strings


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
        "correct generation_config.json, or pass --no-generation-config (generation_config=False)"
    )
