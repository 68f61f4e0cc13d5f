"""Calling a function in a fresh fork, which has this process's imports."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from shardload.loader.system.devices import failure_text

_TIMEOUT_SECONDS = 600


class ForkFailed(Exception):
    pass


class Fork:
    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("fork")
        self._answers, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_answer, args=(sender, function, arguments))
        self._process.start()
        sender.close()

    def result(self, seconds: float = _TIMEOUT_SECONDS) -> Any:
        try:
            if not self._answers.poll(seconds):
                raise ForkFailed(f"no answer within {seconds:.0f} s")
            failure, value = self._answers.recv()
        except EOFError:
            raise ForkFailed("its process died") from None
        finally:
            self.kill()
        if failure:
            raise ForkFailed(failure)
        return value

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _answer(sender: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        sender.send((None, function(*arguments)))
    except Exception as error:
        sender.send((failure_text(error), None))
    os._exit(0)
