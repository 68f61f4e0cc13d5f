"""The loop that every rank runs. Rank 0 gives the orders, and all ranks carry them out."""

import json
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from shardload.loader.core.errors import CheckpointError
from shardload.loader.core.report import LoadReport
from shardload.loader.core.waiting import polling
from shardload.loader.reload import StagedReload, stage_reload
from shardload.serving.server.fingerprint import Fingerprinter
from shardload.serving.server.job import Completion, Part, Update
from shardload.serving.server.reloading import in_background
from shardload.serving.server.runners import Runner, StepFailed
from shardload.serving.server.settings import Weights

IDLE_SECONDS = 0.5
"""An idle server still gives an order this often, so that no collective ever times out."""

_HANDOVER_SECONDS = 2.0

Order = dict[str, Any]


class Staging:
    """One rank's part of a reload, on a thread beside the model."""

    def __init__(self, model: Any, weights: Weights, earlier_is_over: threading.Event) -> None:
        self.progress = [0, 0]
        self.is_over, self._abandoned = threading.Event(), threading.Event()
        self.result = in_background(lambda: self._stage(model, weights, earlier_is_over))

    def abandon(self) -> None:
        """It stops at its next wait or read, and then gives its memory back."""
        self._abandoned.set()
        self.result.add_done_callback(_discard)

    def _stage(self, model: Any, weights: Weights, earlier: threading.Event) -> StagedReload:
        # For its memory, and for the order of agreements. But it may hang in a read for good.
        earlier.wait(_HANDOVER_SECONDS)
        options = {"adapters": weights.adapters, "progress": self._advance, **weights.options}
        try:
            with polling(self._poll):
                return stage_reload(model, weights.source, **options)
        except Exception as error:
            # Its frames hold the staging memory, and futures keep it until a garbage collection.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            self.is_over.set()

    def _advance(self, done: int, total: int) -> None:
        self.progress[:] = done, total

    def _poll(self) -> None:
        if self._abandoned.is_set():
            raise CheckpointError("the reload was given up")


def _discard(result: Future[StagedReload]) -> None:
    if result.exception() is None:
        result.result().discard()


class Rank:
    """What all ranks do alike. Only rank 0 keeps track of requests and of the cache's pages."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.model = runner, runner.model
        self.signalled = False
        """Whether this process was asked to stop."""
        self.stopping = False
        """Whether any rank was."""
        self._fingerprinter = Fingerprinter(self.model)
        self.fingerprint = ""
        self._staging: Staging | None = None
        self._staging_is_over = threading.Event()
        self._staging_is_over.set()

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

    def take_fingerprint(self) -> None:
        self.fingerprint = self._fingerprinter.take()

    def stage(self, fields: dict[str, Any]) -> Staging:
        self._staging = Staging(self.model, Weights(**fields), self._staging_is_over)
        self._staging_is_over = self._staging.is_over
        return self._staging

    def commit(self) -> LoadReport:
        """It returns once every rank has committed."""
        assert self._staging is not None
        staging, self._staging = self._staging, None
        report = staging.result.result().commit()
        self.take_fingerprint()
        return report

    def discard(self) -> None:
        staging, self._staging = self._staging, None
        if staging:
            staging.abandon()


class Engine:
    """Rank 0's side of the loop. `run` has the main thread; any thread may call the rest."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._scheduler = rank.runner.scheduler
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._commit: Future[LoadReport] | None = None

    def submit(self, job: Completion) -> None:
        self._inbox.put(lambda: self._scheduler.jobs.append(job))

    def stage(self, weights: Weights) -> Future[Staging]:
        """Start staging on every rank. `commit` or `discard` must follow, however it ends."""
        started: Future[Staging] = Future()
        started.set_running_or_notify_cancel()
        self._inbox.put(lambda: started.set_result(self._order("stage", asdict(weights))))
        return started

    def commit(self) -> Future[LoadReport]:
        """Commit once no job is left. The caller holds new ones back until then.

        Cancelling the future withdraws the commit, unless it has begun.
        """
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
                if done.set_running_or_notify_cancel():
                    done.set_result(self._order("commit"))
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
