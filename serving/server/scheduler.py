"""Which tokens of which requests make up the next step. Rank 0 only."""

from abc import ABC, abstractmethod

import torch

from shardload.parallel.kv_cache import PAGE_TOKENS, KVCache, pages_for
from shardload.serving.server.job import Completion, Part, Update

STEP_TOKENS = 512
"""Long prompts go in parts, which bounds a step's memory and the pause that other requests see."""

MAX_LOGITS = 1 << 28
"""The most that one pass of a model without pages computes to score a prompt: 1 GB."""

Step = dict[Completion, Part]


class Scheduler(ABC):
    """First come, first served."""

    def __init__(self) -> None:
        self.jobs: list[Completion] = []
        """Oldest first."""

    @property
    @abstractmethod
    def free_tokens(self) -> int: ...

    def next_step(self) -> Step:
        for job in [job for job in self.jobs if job.cancelled]:
            self.end(job, Update("", "cancelled"))
        return self._fill_step()

    def finish_step(self, step: Step, logits: torch.Tensor) -> None:
        shares = logits.cpu().split([part.rows for part in step.values()])
        for (job, part), rows in zip(step.items(), shares, strict=True):
            update = job.take(part, rows)
            if update and update.ending:
                self.end(job, update)
            elif update:
                job.emit(update)

    def end(self, job: Completion, update: Update) -> None:
        self.jobs.remove(job)
        job.emit(update)

    @abstractmethod
    def _fill_step(self) -> Step: ...


class SerialScheduler(Scheduler):
    """One job at a time, for a model that keeps its own cache.

    Not every such cache can take a prompt in parts, so each pass begins at the prompt's start.
    """

    def __init__(self, cache_tokens: int, vocab_size: int) -> None:
        super().__init__()
        self._cache_tokens, self._max_rows = cache_tokens, max(1, MAX_LOGITS // vocab_size)

    @property
    def free_tokens(self) -> int:
        return self._cache_tokens - sum(job.cached.length for job in self.jobs[:1])

    def _fill_step(self) -> Step:
        if not self.jobs:
            return {}
        job = self.jobs[0]
        count = job.length
        if not job.output:
            job.cached.length = 0
            if job.prompt_scores is not None:
                count = len(job.prompt_scores) + self._max_rows
        return {job: job.part(job.uncached(count))}


class PagedScheduler(Scheduler):
    """Continuous batching. Each job alone must fit the cache.

    A job takes pages as it grows. When none is left, the youngest job gives its own up, and
    computes them again later. So those that hold pages come before those that wait.
    """

    def __init__(self, cache: KVCache, max_batch: int) -> None:
        super().__init__()
        self._cache, self._max_batch = cache, max_batch

    @property
    def free_tokens(self) -> int:
        return self._cache.free_pages * PAGE_TOKENS

    def end(self, job: Completion, update: Update) -> None:
        self._cache.release(job.cached)
        super().end(job, update)

    def _fill_step(self) -> Step:
        step, budget = {}, STEP_TOKENS
        for job in self.jobs[: self._max_batch]:
            if not budget or not self._make_room(job):
                break
            step[job] = job.part(job.uncached(budget))
            budget -= len(step[job].tokens)
        return step

    def _make_room(self, job: Completion) -> bool:
        while pages_for(job.length) - len(job.cached.pages) > self._cache.free_pages:
            if not job.cached.pages:
                return False
            youngest = next(other for other in reversed(self.jobs) if other.cached.pages)
            if youngest is job:
                return False
            self._cache.release(youngest.cached)
        self._cache.reserve(job.cached, job.length)
        return True
