"""Between HTTP and the engine: admitting requests, and changing weights between them.

Its state belongs to the event loop's thread.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.report import LoadReport, warn_of
from shardload.loader.reload import StagedReload
from shardload.parallel.models.text import TextLimits
from shardload.serving.model_settings import ModelSettings
from shardload.serving.server.admission import Admission
from shardload.serving.server.engine import Engine
from shardload.serving.server.job import Completion, Update
from shardload.serving.server.log import describe, log, log_load
from shardload.serving.server.metrics import Metrics
from shardload.serving.server.protocol import ApiError, ChatRequest, ReloadRequest, TextRequest
from shardload.serving.server.settings import ServerSettings, Weights
from shardload.serving.server.vocabulary import Vocabulary
from shardload.serving.tokenizer import Tokenizer

Result = TypeVar("Result")


class Running:
    """The jobs of one request."""

    def __init__(self, tokenizer: Tokenizer, jobs: list[Completion]) -> None:
        self.tokenizer, self.jobs = tokenizer, jobs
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
        self._model, runner, limits = engine.rank.model, engine.rank.runner, settings.limits
        lengths = (self._model.text_limits.max_length, limits.max_context, limits.cache_tokens)
        self.context = min(filter(None, lengths))
        self._admission = self._admission_for(vocabulary, self._model.text_limits)
        self._running: dict[Completion, Running] = {}
        self._arriving = 0
        self._reloading = False
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._failed = asyncio.Event()
        self.failure: str | None = None
        self.metrics = Metrics()
        self.metrics.open_requests.set_function(lambda: self._arriving + len(self._running))
        self.metrics.free_cache_tokens.set_function(lambda: runner.scheduler.free_tokens)

    async def start(self, request: TextRequest) -> Running:
        count = request.n * (1 if isinstance(request, ChatRequest) else len(request.prompts))
        self._require_room(count, "n" if request.n > 1 else request.prompt_field)
        loop = asyncio.get_running_loop()

        def emit(index: int) -> Callable[[Update], object]:
            return lambda update: loop.call_soon_threadsafe(self._receive, running, index, update)

        self._arriving += count
        try:
            while True:  # Again, if a reload came between: the tokenizer may be another.
                await self._unless_failed(self._admitting.wait())
                admission = self._admission
                jobs = await asyncio.to_thread(admission.jobs, request, emit)
                if self._admitting.is_set() and admission is self._admission:
                    break
        finally:
            self._arriving -= count
        self._require_alive()
        running = Running(admission.tokenizer, jobs)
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
            log(f"the reload was refused, and {describe(self.weights)} stays: {error}")
            self.metrics.reloads.labels("refused").inc()
            raise ApiError(422, "reload_refused", str(error)) from None
        finally:
            self._engine.discard()
            self._admitting.set()
            self._reloading = False
        self.metrics.reloads.labels("committed").inc()
        self.metrics.record_load(report)
        log_load("reloaded", self.weights, report)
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

    def _require_room(self, count: int, field: str) -> None:
        places = self.settings.limits.max_batch + self.settings.limits.max_queue
        if count > places:
            raise ApiError(400, "invalid_value", f"at most {places} answers fit", field)
        if self._arriving + len(self._running) + count > places:
            message = f"the queue is full: the server holds {places} requests at most; try later"
            raise ApiError(429, "queue_full", message)

    def _admission_for(self, vocabulary: Vocabulary, limits: TextLimits) -> Admission:
        own = ModelSettings(limits, self.settings.generation_config, has_text=True)
        own.try_out()
        warn_of(own.warnings)
        scores_prompts = self._engine.rank.runner.scores_prompts
        return Admission(vocabulary.tokenizer, limits, own, self.context, scores_prompts)

    def _receive(self, running: Running, index: int, update: Update) -> None:
        job = running.jobs[index]
        if update.ending:
            self.metrics.requests.labels(update.ending).inc()
            del self._running[job]
        if update.ending == "failed":
            log(f"error: a request failed: {update.text}")
            running.cancel()
            running.queue.put_nowait(ApiError(500, "generation_failed", update.text))
            return
        self.metrics.generated_tokens.inc(update.ending != "cancelled" and job.max_tokens > 0)
        if update.text or update.ending or update.scored:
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
        log(f"reloading {describe(weights)}")
        staged = await self._result(await self._result(self._engine.stage(weights)))
        vocabulary, admission = await asyncio.to_thread(self._after, staged)
        self._admitting.clear()
        report = await self._result(self._engine.commit())
        self.weights, self._vocabulary, self._admission = weights, vocabulary, admission
        return report

    def _after(self, staged: StagedReload) -> tuple[Vocabulary, Admission]:
        """It may still refuse the reload, and runs on a thread of its own."""
        vocabulary, limits, base = self._vocabulary, self._model.text_limits, staged.state.base
        if self.settings.tokenizer is None:
            vocabulary = vocabulary.after_reload(base, staged.state.adapters)
        return vocabulary, self._admission_for(
            vocabulary, staged.attributes.get("text_limits", limits)
        )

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
