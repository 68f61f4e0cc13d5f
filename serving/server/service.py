"""Between HTTP and the engine: admitting requests, and changing weights between them.

Its state belongs to the event loop's thread.
"""

import asyncio
import os
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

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
from shardload.serving.server.reloading import Reload, Stopped, in_background
from shardload.serving.server.settings import ServerSettings, Weights
from shardload.serving.server.vocabulary import Vocabulary
from shardload.serving.tokenizer import Tokenizer

Result = TypeVar("Result")

_PROGRESS_SECONDS = 5.0


class Running:
    """The jobs of one request."""

    def __init__(self, tokenizer: Tokenizer, jobs: list[Completion], fingerprint: str) -> None:
        self.tokenizer, self.jobs, self.fingerprint = tokenizer, jobs, fingerprint
        self.queue: asyncio.Queue[tuple[int, Update] | ApiError] = asyncio.Queue()

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancelled = True

    def fail(self, error: ApiError) -> None:
        self.cancel()
        self.queue.put_nowait(error)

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
        self.fingerprint = engine.rank.fingerprint
        self.last_reload: Reload | None = None
        self._reload_task: asyncio.Task[None] | None = None  # The event loop holds it only weakly.
        self._no_reloads: Stopped | None = None
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._failed = asyncio.Event()
        self.failure: str | None = None
        self.metrics = Metrics()
        self.metrics.open_requests.set_function(lambda: self._arriving + len(self._running))
        self.metrics.free_cache_tokens.set_function(lambda: runner.scheduler.free_tokens)

    @property
    def served(self) -> dict[str, Any]:
        return {**self.weights.shown, "system_fingerprint": self.fingerprint}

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
        running = Running(admission.tokenizer, jobs, self.fingerprint)
        for job in running.jobs:
            self._running[job] = running
            self.metrics.prompt_tokens.inc(len(job.prompt))
            self._engine.submit(job)
        return running

    def start_reload(self, request: ReloadRequest) -> Reload:
        if self._no_reloads:
            raise ApiError(503, "unavailable", str(self._no_reloads))
        if self.last_reload and not self.last_reload.over.is_set():
            message = "another reload is in progress; try later, or cancel it with DELETE"
            raise ApiError(409, "reload_in_progress", message)
        timeout = request.timeout or self.settings.limits.reload_timeout
        self.last_reload = reload = Reload(self._asked_for(request), timeout)
        self._reload_task = asyncio.create_task(self._see_through(reload, request))
        return reload

    def stop_reloading(self, reason: str) -> None:
        self._no_reloads = Stopped("cancelled", 503, "unavailable", reason)
        if self.last_reload:
            self.last_reload.stop(self._no_reloads)

    def fail(self, reason: str) -> None:
        """Answer every open request, and every later one, with an error."""
        self.failure = self.failure or reason
        self._failed.set()
        self.stop_reloading(self.failure)
        for running in self._running.values():
            running.fail(ApiError(503, "unavailable", self.failure))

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
            running.fail(ApiError(500, "generation_failed", update.text))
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
            options["revision"] = request.revision
        adapters = now.adapters if request.adapters is None else request.adapters
        return Weights(source, adapters, options)

    async def _see_through(self, reload: Reload, request: ReloadRequest) -> None:
        log(f"reloading {describe(reload.weights)}")
        reporter = asyncio.create_task(_log_progress(reload))
        try:
            report = await self._reload(reload, request)
        except Stopped as stopped:
            reload.end(stopped.outcome, stopped.with_traceback(None))
        except CheckpointError as error:
            reload.end("refused", ApiError(422, "reload_refused", str(error)))
        except Exception:
            log(f"error: {traceback.format_exc()}")
            message = "the reload failed; the server's log has the cause"
            reload.end("failed", ApiError(500, "internal_error", message))
        else:
            self.metrics.record_load(report)
            log_load("reloaded", self.weights, self.fingerprint, report)
            reload.result = {"report": report.to_dict()}
            reload.end("committed")
        reporter.cancel()
        self._engine.discard()
        self._admitting.set()
        self.metrics.reloads.labels(reload.state).inc()
        if reload.error:
            how = "refused" if reload.state == "refused" else "given up"
            log(f"the reload was {how}, and {describe(self.weights)} stays: {reload.error}")

    async def _reload(self, reload: Reload, request: ReloadRequest) -> LoadReport:
        """Whatever reads a disk does so on another thread, which is left behind if it is late."""
        weights = reload.weights
        if request.revision is not None:
            await reload.wait_for(in_background(lambda: _refuse_local(weights.source)))
        staging = await reload.wait_for(self._engine.stage(weights))
        reload.progress = staging.progress
        staged = await reload.wait_for(staging.result)
        vocabulary, admission = await reload.wait_for(in_background(lambda: self._after(staged)))
        report = await self._drain_and_commit(reload, request)
        self.weights, self._vocabulary, self._admission = weights, vocabulary, admission
        self.fingerprint = self._engine.rank.fingerprint
        return report

    async def _drain_and_commit(self, reload: Reload, request: ReloadRequest) -> LoadReport:
        seconds = request.drain_seconds
        seconds = self.settings.limits.drain_seconds if seconds is None else seconds

        def end_the_drain() -> None:
            if request.interrupt:
                message = "this request was ended so that the weights could change; send it again"
                for running in self._running.values():
                    running.fail(ApiError(503, "interrupted_by_reload", message))
            elif self._running:
                message = (
                    f"requests were still open after {seconds:g} s, in which new ones had to wait; "
                    'try later, raise drain_seconds, or end them with "interrupt": true'
                )
                reload.stop(Stopped("refused", 409, "requests_still_open", message))

        reload.state = "draining"
        self._admitting.clear()
        commit = self._engine.commit()
        timer = asyncio.get_running_loop().call_later(seconds, end_the_drain)
        try:
            return await reload.wait_for(commit)
        except Stopped:
            if commit.cancel():
                raise
        finally:
            timer.cancel()
        try:
            return await self._unless_failed(asyncio.wrap_future(commit))
        except ApiError as error:
            raise Stopped("failed", error.status, error.code, str(error)) from None

    def _after(self, staged: StagedReload) -> tuple[Vocabulary, Admission]:
        """It may still refuse the reload, and runs on a thread of its own."""
        vocabulary, limits, base = self._vocabulary, self._model.text_limits, staged.state.base
        if self.settings.tokenizer is None:
            vocabulary = vocabulary.after_reload(base, staged.state.adapters)
        return vocabulary, self._admission_for(
            vocabulary, staged.attributes.get("text_limits", limits)
        )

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


def _refuse_local(source: str) -> None:
    if os.path.lexists(os.path.expanduser(source)):
        raise UsageError(f"{quote(source)} is a local path, which has no revisions")


async def _log_progress(reload: Reload) -> None:
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        done, total = reload.progress
        figures = f"; rank 0 has read {done:,} of {total:,} bytes" if total else ""
        log(f"the reload is {reload.state} after {reload.seconds:.0f} s{figures}")
