"""Continuous batching: which tokens of which requests make up the next step. Rank 0 only."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from shardload.loader.core.errors import CheckpointError
from shardload.parallel.kv_cache import CachedSequence, KVCache, pages_for
from shardload.serving.sampling import Sampler
from shardload.serving.text_stream import TextStream

STEP_TOKENS = 512
"""Long prompts go in parts, which bounds a step's memory and the pause that other requests see."""

Ending = Literal["stop", "length", "cancelled", "failed"]


class Update(NamedTuple):
    text: str
    """New text, or the reason of a failure."""
    ending: Ending | None = None


@dataclass(eq=False)
class Job:
    """One sequence to generate. Another thread may set `cancelled`."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    text: TextStream
    stop_tokens: Collection[int]
    emit: Callable[[Update], object]
    """Gets an update for each new token, and at last exactly one that has an ending."""
    output: list[int] = field(default_factory=list)
    cached: CachedSequence = field(default_factory=CachedSequence)
    cancelled: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def uncached(self, limit: int) -> list[int]:
        start = self.cached.length
        if start >= len(self.prompt):
            return self.output[start - len(self.prompt) :][:limit]
        return (self.prompt[start : start + limit] + self.output)[:limit]

    def take(self, logits: torch.Tensor) -> Update:
        """Choose the next token."""
        try:
            token = self.sampler.choose(logits)
        except CheckpointError as error:
            return Update(str(error), "failed")
        self.output.append(token)
        stopped = token in self.stop_tokens
        text = "" if stopped else self.text.add(token)
        if not (stopped or self.text.stopped or len(self.output) >= self.max_tokens):
            return Update(text)
        text += self.text.finish()
        return Update(text, "stop" if stopped or self.text.stopped else "length")


class Scheduler:
    """First come, first served. Each job alone must fit the cache.

    A job takes pages as it grows. When none is left, the youngest job gives its own up, and
    computes them again later.
    """

    def __init__(self, cache: KVCache, max_batch: int) -> None:
        self._cache, self._max_batch = cache, max_batch
        self.jobs: list[Job] = []
        """Oldest first. Those that hold pages come before those that wait."""

    def next_step(self) -> dict[Job, list[int]]:
        for job in [job for job in self.jobs if job.cancelled]:
            self.end(job, Update("", "cancelled"))
        step, budget = {}, STEP_TOKENS
        for job in self.jobs[: self._max_batch]:
            if not budget or not self._make_room(job):
                break
            step[job] = job.uncached(budget)
            budget -= len(step[job])
        return step

    def finish_step(self, step: dict[Job, list[int]], logits: torch.Tensor) -> None:
        for (job, tokens), row in zip(step.items(), logits.float().cpu(), strict=True):
            job.cached.length += len(tokens)
            if job.cached.length == job.length:
                update = job.take(row)
                if update.ending:
                    self.end(job, update)
                else:
                    job.emit(update)

    def end(self, job: Job, update: Update) -> None:
        self.jobs.remove(job)
        self._cache.release(job.cached)
        job.emit(update)

    def _make_room(self, job: Job) -> bool:
        while pages_for(job.length) - len(job.cached.pages) > self._cache.free_pages:
            if not job.cached.pages:
                return False
            youngest = next(other for other in reversed(self.jobs) if other.cached.pages)
            if youngest is job:
                return False
            self._cache.release(youngest.cached)
        self._cache.reserve(job.cached, job.length)
        return True
