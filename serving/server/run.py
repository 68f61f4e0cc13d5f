"""The life of a server process: starting, draining on a signal, and ending when a rank is lost."""

import asyncio
import functools
import os
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import uvicorn

from shardload.loader.adapters.source import OpenAdapter
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import architecture_of
from shardload.loader.core.errors import UsageError
from shardload.loader.core.host import is_forked_rank
from shardload.loader.core.waiting import wait_until
from shardload.loader.formats.components import Pipeline
from shardload.loader.formats.families import COSYVOICE_TYPE
from shardload.loader.ranks.agreement import Agreement
from shardload.loader.ranks.heartbeat import Heartbeat, ended
from shardload.parallel.group import ParallelGroup
from shardload.parallel.models.stepping import as_text_model
from shardload.parallel.world import lost_ranks
from shardload.serving.server.app import build_app
from shardload.serving.server.engine import Engine, Rank
from shardload.serving.server.log import log, log_load
from shardload.serving.server.reloading import has_background_work
from shardload.serving.server.runners import runner_for
from shardload.serving.server.service import Service
from shardload.serving.server.settings import ServerSettings
from shardload.serving.server.vocabulary import Vocabulary
from shardload.serving.server.warm_up import warm_up

_LAST_WORDS_SECONDS = 4.0
"""How long error answers get to reach their clients before the process ends."""


def prepare_to_serve(
    checkpoint: Checkpoint,
    adapters: Sequence[OpenAdapter],
    settings: ServerSettings,
    group: ParallelGroup,
) -> Vocabulary | None:
    """Refuse what cannot be served, before the load takes its time. Rank 0 gets the vocabulary."""
    with Agreement(group) as agreement:
        if isinstance(checkpoint, Pipeline):
            raise UsageError(
                f"{checkpoint.source} is a pipeline, not a language model; use from_pretrained"
            )
        if architecture_of(checkpoint.config or {}) == COSYVOICE_TYPE:
            raise UsageError(
                f"{checkpoint.source} is a speech model, and the server answers in text; "
                "use `shardload generate` with --token-ids"
            )
        vocabulary = (
            Vocabulary.at_start(checkpoint, adapters, settings) if group.rank == 0 else None
        )
        agreement.exchange()
    return vocabulary


def serve(
    model: Any,
    vocabulary: Vocabulary | None,
    settings: ServerSettings,
    listener: socket.socket | None,
    on_ready: Callable[[], None],
) -> int:
    """Serve until a signal has drained the server. Rank 0 has the `listener`.

    Returns the exit status. If a rank is lost, it ends the process itself.
    """
    # Python shows a warning only once, but each reload has its own.
    warnings.filterwarnings("always", module="shardload", append=True)
    with Agreement(as_text_model(model).parallel_group) as agreement:
        limits = settings.limits
        agreement.require_same({"--cache-tokens": limits.cache_tokens})
        rank = Rank(runner_for(model, limits))
        agreement.exchange()  # No rank enters a collective unless all have their cache.
        rank.take_fingerprint()
        warm_up(rank)
        leader = _Leader(rank, vocabulary, settings, listener) if vocabulary and listener else None
        agreement.exchange()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda *_: setattr(rank, "signalled", True))

    abort = leader.abort if leader else functools.partial(_abort, rank)
    heartbeat = leader.heartbeat if leader else _heartbeat(model.parallel_group, abort)
    with heartbeat:
        try:
            leader.run(on_ready) if leader else rank.follow()
        except Exception as error:  # The ranks are out of step now, so none can go on.
            failure = f"a rank failed or was lost ({type(error).__name__}: {error})"
            abort(heartbeat.first_loss() or "; ".join(map(ended, lost_ranks())) or failure)
    # An agent whose ranks all succeed waits five minutes for the one that was stopped.
    alone = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    status = 0 if rank.signalled or alone else 128 + signal.SIGTERM
    if has_background_work():  # It may be in a download, or in native code that outlives Python.
        os._exit(status)
    return status


def _heartbeat(group: ParallelGroup, on_loss: Callable[[str], object]) -> Heartbeat:
    """It notices a rank that is frozen, even while this one waits for it in a collective."""
    return Heartbeat(group.store, group.rank, group.size, on_loss, watches_all=True)


def _abort(rank: Rank, reason: str) -> NoReturn:
    """Skip the exit handlers: they would wait for the lost rank, or for a reload's thread."""
    # Under --tp, the lost rank or the launcher says why, and then the launcher stops this rank.
    told = is_forked_rank() and lost_ranks()
    if not (told and wait_until(lambda: rank.signalled, _LAST_WORDS_SECONDS)):
        log(f"error: {reason}")
    os._exit(1)


class _Leader:
    """Rank 0: the engine on the main thread, and uvicorn on another."""

    def __init__(
        self, rank: Rank, vocabulary: Vocabulary, settings: ServerSettings, listener: socket.socket
    ) -> None:
        self._engine = Engine(rank)
        self._service = Service(self._engine, vocabulary, settings)
        self._service.metrics.record_load(rank.model.load_report)
        log_load("loaded", settings.weights, rank.fingerprint, rank.model.load_report)
        self.heartbeat = _heartbeat(rank.model.parallel_group, self.abort)
        app = build_app(self._service, self.heartbeat.late_ranks)
        self._server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="warning"))
        self._loop = asyncio.new_event_loop()
        self._http = threading.Thread(
            target=lambda: self._loop.run_until_complete(self._server.serve([listener])),
            name="http",
            daemon=True,
        )
        self._deadline: float | None = None
        try:
            listener.listen(self._server.config.backlog)
        except OSError as error:
            raise UsageError(f"cannot listen: {error.strerror}; choose another --port") from None

    def run(self, on_ready: Callable[[], None]) -> None:
        self._http.start()
        on_ready()
        self._engine.run(self._carry_on)
        if self._deadline is None:
            raise RuntimeError("the HTTP server has ended")

    def abort(self, reason: str) -> NoReturn:
        self._close("the server has lost a rank and is ending; its log has the cause")
        _abort(self._engine.rank, reason)

    def _carry_on(self) -> bool:
        if self._deadline is None and self._engine.rank.stopping:
            self._deadline = time.monotonic() + self._service.settings.limits.drain_seconds
            self._loop.call_soon_threadsafe(self._service.stop_reloading, "the server is stopping")
            self._server.should_exit = True
            log("stopping once the open requests have finished")
        elif self._deadline is not None and time.monotonic() > self._deadline:
            self._close("the server was stopped before this request had finished")
            return False
        return self._http.is_alive()

    def _close(self, message: str) -> None:
        self._loop.call_soon_threadsafe(self._service.fail, message)
        self._server.should_exit = True
        self._http.join(_LAST_WORDS_SECONDS)
