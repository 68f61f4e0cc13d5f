"""The two ways to run a step: many requests in our paged cache, or one in the model's own."""

import time
from collections.abc import Generator, Sequence
from typing import Any, Protocol

import torch

from shardload.loader.core.devices import failure_text
from shardload.loader.core.errors import CheckpointError, UsageError
from shardload.parallel.kv_cache import CachedSequence, pages_for
from shardload.parallel.models.decoder import CausalLM
from shardload.parallel.models.stepping import SteppedModel, as_text_model
from shardload.serving.server.job import Part
from shardload.serving.server.scheduler import PagedScheduler, Scheduler, SerialScheduler
from shardload.serving.server.settings import Limits

_SAME_FAILURE_SECONDS = 10.0


class StepFailed(CheckpointError):
    """The model failed on every rank, so the ranks are still in step and the server can go on."""


class Runner(Protocol):
    model: Any
    scheduler: Scheduler
    """Only rank 0 uses it."""
    scores_prompts: bool

    def step(self, parts: Sequence[Part]) -> torch.Tensor:
        """The rows of logits that the parts ask for, one part after another."""

    def rest(self) -> None:
        """No job is left."""


def runner_for(model: Any, limits: Limits) -> Runner:
    return (PagedRunner if isinstance(model, CausalLM) else SerialRunner)(model, limits)


class PagedRunner:
    scores_prompts = True

    def __init__(self, model: Any, limits: Limits) -> None:
        self.model = model
        try:
            self.cache = model.new_cache(pages_for(limits.cache_tokens))
        except RuntimeError:
            raise UsageError(
                f"a KV cache of {limits.cache_tokens:,} tokens does not fit in memory; "
                "lower --cache-tokens"
            ) from None
        self.scheduler: Scheduler = PagedScheduler(self.cache, limits.max_batch)

    def step(self, parts: Sequence[Part]) -> torch.Tensor:
        sequences = [CachedSequence(list(part.pages), part.cached) for part in parts]
        tokens, rows = [part.tokens for part in parts], [part.rows for part in parts]
        logits: torch.Tensor = self.model.step(tokens, self.cache, sequences, rows)
        return logits

    def rest(self) -> None:
        pass


class SerialRunner:
    def __init__(self, model: Any, limits: Limits) -> None:
        self.model, self._cache_tokens = model, limits.cache_tokens
        text = as_text_model(model)
        self.scheduler: Scheduler = SerialScheduler(
            limits.cache_tokens, text.text_limits.vocab_size
        )
        self.scores_prompts = (
            isinstance(text, SteppedModel) and text.text_limits.decoder_start is None
        )
        self._decoding: Generator[torch.Tensor, int, None] | None = None
        self._failures = 0

    def step(self, parts: Sequence[Part]) -> torch.Tensor:
        try:
            return torch.atleast_2d(self._advance(*parts))  # type: ignore[no-any-return]
        except Exception as error:  # Code of any architecture, given any prompt.
            self.rest()
            if not self._all_ranks_failed():
                raise
            raise StepFailed(f"the model failed: {failure_text(error)}") from error

    def rest(self) -> None:
        self._decoding = None

    def _advance(self, part: Part) -> torch.Tensor:
        if part.cached and self._decoding:
            return self._decoding.send(*part.tokens)
        self.rest()
        text: Any = as_text_model(self.model)
        rows = {"rows": part.rows} if part.rows > 1 else {}
        self._decoding = text.decoding(part.tokens, self._cache_tokens - len(part.tokens), **rows)
        first: torch.Tensor = next(self._decoding)
        return first

    def _all_ranks_failed(self) -> bool:
        """A rank that has not failed waits in a collective, so this asks through the store."""
        group, device = self.model.parallel_group, next(self.model.parameters()).device
        if group.store is None or group.size == 1:
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # Raises if the fault has left the GPU unusable.
            return True
        if device.type != "cpu":
            return False  # A GPU's collectives run later, so some may be queued on one rank only.
        self._failures += 1
        count = group.store.add("shardload/failed_steps", 1)
        deadline = time.monotonic() + _SAME_FAILURE_SECONDS
        while count < self._failures * group.size and time.monotonic() < deadline:
            time.sleep(0.01)
            count = group.store.add("shardload/failed_steps", 0)
        return bool(count >= self._failures * group.size)
