"""The loop that every rank runs. Rank 0 gives the orders, and all ranks carry them out."""

import json
import queue
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from shardload.loader.core.report import LoadReport
from shardload.loader.reload import StagedReload, stage_reload
from shardload.serving.server.job import Completion, Part, Update
from shardload.serving.server.runners import Runner, StepFailed
from shardload.serving.server.settings import Weights

IDLE_SECONDS = 0.5
"""An idle server still gives an order this often, so that no collective ever times out."""

Order = dict[str, Any]


class Rank:
    """What all ranks do alike. Only rank 0 keeps track of requests and of the cache's pages."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.model = runner, runner.model
        self.signalled = False
        """Whether this process was asked to stop."""
        self.stopping = False
        """Whether any rank was."""
        self._stager = ThreadPoolExecutor(1, "stage")
        self._staging: Future[StagedReload] | None = None

    @property
    def is_staging(self) -> bool:
        return self._staging is not None and not self._staging.done()

    def follow(self) -> None:
        """The whole life of a rank other than 0."""
        while "exit" not in (order := self.share({})):
            for name, arguments in order.items():
                with suppress(StepFailed):  # Rank 0 has the same error, and tells the client.
                    getattr(self, name)(*arguments)

    def share(self, order: Order) -> Order:
        """Rank 0's order. It goes through gloo on any device, which notices a dead peer at once."""
        group = self.model.parallel_group
        data = bytearray(json.dumps(order).encode() if order and group.size > 1 else b"")
        size, signalled = group.all_reduce(torch.tensor([len(data), self.signalled])).tolist()
        self.stopping = signalled > 0
        if not size:
            return order
        data = data or bytearray(size)
        group.broadcast(torch.frombuffer(data, dtype=torch.uint8))
        return dict(json.loads(data))

    def step(self, *parts: Any) -> torch.Tensor:
        with torch.inference_mode():
            return self.runner.step([Part(*part) for part in parts])

    def rest(self) -> None:
        self.runner.rest()

    def stage(self, fields: dict[str, Any]) -> Future[StagedReload]:
        self._staging = self._stager.submit(_stage, self.model, Weights(**fields))
        return self._staging

    def commit(self) -> LoadReport:
        assert self._staging is not None
        staging, self._staging = self._staging, None
        return staging.result().commit()

    def discard(self) -> None:
        staging, self._staging = self._staging, None
        if staging:
            staging.add_done_callback(_discard)


def _discard(staging: Future[StagedReload]) -> None:
    if staging.exception() is None:
        staging.result().discard()


def _stage(model: Any, weights: Weights) -> StagedReload:
    try:
        return stage_reload(model, weights.source, adapters=weights.adapters, **weights.options)
    except Exception as error:
        # Its frames hold the staging memory, and futures keep it until a garbage collection.
        traceback.clear_frames(error.__traceback__)
        raise


class Engine:
    """Rank 0's side of the loop. `run` has the main thread; any thread may call the rest."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._scheduler = rank.runner.scheduler
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._commit: Future[LoadReport] | None = None

    def submit(self, job: Completion) -> None:
        self._inbox.put(lambda: self._scheduler.jobs.append(job))

    def stage(self, weights: Weights) -> Future[Future[StagedReload]]:
        """Start staging on every rank. `commit` or `discard` must follow, however it ends."""
        started: Future[Future[StagedReload]] = Future()
        self._inbox.put(lambda: started.set_result(self._order("stage", asdict(weights))))
        return started

    def commit(self) -> Future[LoadReport]:
        """Commit once no job is left. The caller holds new ones back until then."""
        done: Future[LoadReport] = Future()
        self._inbox.put(lambda: setattr(self, "_commit", done))
        return done

    def discard(self) -> None:
        self._inbox.put(lambda: self._order("discard"))

    def run(self, carry_on: Callable[[], bool]) -> None:
        while carry_on():
            self._read_inbox(wait=not (self._scheduler.jobs or self._commit))
            if step := self._scheduler.next_step():
                try:
                    self._scheduler.finish_step(step, self._order("step", *step.values()))
                except StepFailed as error:
                    for job in step:
                        self._scheduler.end(job, Update(str(error), "failed"))
            elif self._commit:
                done, self._commit = self._commit, None
                report = self._order("commit")
                self.rank.share({})  # Every rank has committed before the caller hears of it.
                done.set_result(report)
            else:
                self._order("rest")
        self.rank.share({"exit": ()})

    def _order(self, name: str, *arguments: object) -> Any:
        self.rank.share({name: arguments})
        return getattr(self.rank, name)(*arguments)

    def _read_inbox(self, wait: bool) -> None:
        try:
            while True:
                self._inbox.get(wait, IDLE_SECONDS)()
                wait = False
        except queue.Empty:
            pass
