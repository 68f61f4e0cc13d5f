"""Between HTTP and the engine: admitting requests, and changing weights between them.

All of it runs on the event loop's thread.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.report import LoadReport
from shardload.parallel.kv_cache import PAGE_TOKENS
from shardload.serving.generation import checked_prompt
from shardload.serving.sampling import Sampler
from shardload.serving.server.engine import Engine
from shardload.serving.server.metrics import Metrics
from shardload.serving.server.protocol import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    ReloadRequest,
)
from shardload.serving.server.scheduler import Job, Update
from shardload.serving.server.settings import ServerSettings, Weights
from shardload.serving.server.vocabulary import Vocabulary
from shardload.serving.text_stream import TextStream
from shardload.serving.tokenizer import Tokenizer

Result = TypeVar("Result")


class Running:
    """The jobs of one request."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.queue: asyncio.Queue[tuple[int, Update] | ApiError] = asyncio.Queue()

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancelled = True

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """Each with the index of its job, until all have ended."""
        left = len(self.jobs)
        while left:
            if isinstance(item := await self.queue.get(), ApiError):
                raise item
            left -= item[1].ending is not None
            yield item


class Service:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, settings: ServerSettings) -> None:
        self.settings, self.weights = settings, settings.weights
        self._engine, self._vocabulary = engine, vocabulary
        self._model, cache, limits = engine.rank.model, engine.rank.cache, settings.limits
        lengths = (self._model.text_limits.max_length, limits.max_context, limits.cache_tokens)
        self.context = min(filter(None, lengths))
        self._running: dict[Job, Running] = {}
        self._arriving = 0
        self._reloading = False
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._failed = asyncio.Event()
        self.failure: str | None = None
        self.metrics = Metrics()
        self.metrics.open_requests.set_function(lambda: self._arriving + len(self._running))
        self.metrics.free_cache_tokens.set_function(lambda: cache.free_pages * PAGE_TOKENS)

    async def start(self, request: ChatRequest | CompletionRequest) -> Running:
        count = 1 if isinstance(request, ChatRequest) else len(request.prompts)
        self._require_room(count)
        self._arriving += count
        try:
            while True:  # Again, if a reload came between: the tokenizer may be another.
                await self._unless_failed(self._admitting.wait())
                vocabulary = self._vocabulary
                prompts = await asyncio.to_thread(self._encode, request, vocabulary.tokenizer)
                if self._admitting.is_set() and vocabulary is self._vocabulary:
                    break
        finally:
            self._arriving -= count
        self._require_alive()
        running = Running()
        running.jobs = [self._job(request, prompt, running, n) for n, prompt in enumerate(prompts)]
        for job in running.jobs:
            self._running[job] = running
            self.metrics.prompt_tokens.inc(len(job.prompt))
            self._engine.submit(job)
        return running

    async def reload(self, request: ReloadRequest) -> LoadReport:
        if self._reloading:
            raise ApiError(409, "reload_in_progress", "another reload is in progress; try later")
        self._reloading = True
        try:
            report = await self._reload(self._asked_for(request))
        except CheckpointError as error:
            self.metrics.reloads.labels("refused").inc()
            raise ApiError(422, "reload_refused", str(error)) from None
        finally:
            self._engine.discard()
            self._admitting.set()
            self._reloading = False
        self.metrics.reloads.labels("committed").inc()
        self.metrics.record_load(report)
        return report

    def fail(self, reason: str) -> None:
        """Answer every open request, and every later one, with an error."""
        self.failure = self.failure or reason
        self._failed.set()
        for running in self._running.values():
            running.cancel()
            running.queue.put_nowait(ApiError(503, "unavailable", self.failure))

    def _require_alive(self) -> None:
        if self.failure:
            raise ApiError(503, "unavailable", self.failure)

    def _require_room(self, count: int) -> None:
        places = self.settings.limits.max_batch + self.settings.limits.max_queue
        if count > places:
            raise ApiError(400, "invalid_value", f"at most {places} prompts fit", "prompt")
        if self._arriving + len(self._running) + count > places:
            message = f"the queue is full: the server holds {places} requests at most; try later"
            raise ApiError(429, "queue_full", message)

    def _encode(
        self, request: ChatRequest | CompletionRequest, tokenizer: Tokenizer
    ) -> list[list[int]]:
        limits = replace(self._model.text_limits, max_length=None)
        try:
            if isinstance(request, CompletionRequest):
                encoded = [
                    tokenizer.encode(p) if isinstance(p, str) else p for p in request.prompts
                ]
            elif tokenizer.has_chat_template:
                encoded = [tokenizer.encode_chat([m.for_template() for m in request.messages])]
            else:
                raise UsageError("the model has no chat template; use /v1/completions")
            return [checked_prompt(prompt, limits) for prompt in encoded]
        except UsageError as error:
            raise ApiError(400, "invalid_value", str(error), _prompt_field(request)) from None

    def _job(
        self, request: ChatRequest | CompletionRequest, prompt: list[int], running: Running, n: int
    ) -> Job:
        asked = getattr(request, "max_completion_tokens", None) or request.max_tokens
        if len(prompt) + (asked or 1) > self.context:
            message = (
                f"the prompt has {len(prompt)} tokens, and {asked or 1} more were asked for, but "
                f"the context holds {self.context}; shorten the prompt or lower max_tokens"
            )
            raise ApiError(400, "context_length_exceeded", message, _prompt_field(request))
        continues = prompt if isinstance(request, CompletionRequest) else ()
        loop, tokenizer = asyncio.get_running_loop(), self._vocabulary.tokenizer
        return Job(
            prompt,
            asked or self.context - len(prompt),
            Sampler(request.temperature, request.top_p, request.seed),
            TextStream(tokenizer.decode, request.stops, continues),
            self._model.text_limits.stop_tokens | tokenizer.stop_tokens,
            lambda update: loop.call_soon_threadsafe(self._receive, running, n, update),
        )

    def _receive(self, running: Running, index: int, update: Update) -> None:
        if update.ending:
            self.metrics.requests.labels(update.ending).inc()
            del self._running[running.jobs[index]]
        if update.ending == "failed":
            running.cancel()
            running.queue.put_nowait(ApiError(500, "generation_failed", update.text))
            return
        self.metrics.generated_tokens.inc(update.ending != "cancelled")
        if update.text or update.ending:
            running.queue.put_nowait((index, update))

    def _asked_for(self, request: ReloadRequest) -> Weights:
        now, options = self.weights, dict(self.weights.options)
        source = now.source if request.source is None else request.source
        if source != now.source:
            options.pop("revision", None)  # It named a commit of the old repository.
        if request.revision is not None:
            if os.path.lexists(os.path.expanduser(source)):
                raise UsageError(f"{quote(source)} is a local path, which has no revisions")
            options["revision"] = request.revision
        adapters = now.adapters if request.adapters is None else request.adapters
        return Weights(source, adapters, options)

    async def _reload(self, weights: Weights) -> LoadReport:
        staged = await self._result(await self._result(self._engine.stage(weights)))
        vocabulary = self._vocabulary
        if self.settings.tokenizer is None:
            base, adapters = staged.origin.base, staged.origin.adapters
            vocabulary = await asyncio.to_thread(vocabulary.after_reload, base, adapters)
        self._admitting.clear()
        report = await self._result(self._engine.commit())
        self.weights, self._vocabulary = weights, vocabulary
        return report

    async def _result(self, future: Future[Result]) -> Result:
        return await self._unless_failed(asyncio.shield(asyncio.wrap_future(future)))

    async def _unless_failed(self, awaitable: Awaitable[Result]) -> Result:
        """A broken engine would never give the result."""
        work, failed = asyncio.ensure_future(awaitable), asyncio.ensure_future(self._failed.wait())
        try:
            await asyncio.wait((work, failed), return_when=asyncio.FIRST_COMPLETED)
            self._require_alive()
            return work.result()
        finally:
            work.cancel()
            failed.cancel()


def _prompt_field(request: ChatRequest | CompletionRequest) -> str:
    return "messages" if isinstance(request, ChatRequest) else "prompt"
