"""Answers in OpenAI's shapes, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from shardload.serving.server.logprobs import ForCompletion, for_chat
from shardload.serving.server.protocol import ApiError, ChatRequest, CompletionRequest, TextRequest
from shardload.serving.server.service import Running


class _Piece(NamedTuple):
    choice: int
    text: str
    logprobs: dict[str, Any] | None
    ending: str | None = None


class Answer:
    def __init__(self, running: Running, request: TextRequest, model: str) -> None:
        self._running, self._request = running, request
        self._chat = chat = isinstance(request, ChatRequest)
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": running.fingerprint,
        }

    async def whole(self) -> dict[str, Any]:
        pieces: list[list[_Piece]] = [[] for _ in self._running.jobs]
        async for piece in self._pieces():
            pieces[piece.choice].append(piece)
        choices = []
        for whole in map(_joined, pieces):
            message = {"role": "assistant", "content": whole.text}
            content = {"message": message} if self._chat else {"text": whole.text}
            choices.append(_choice(whole, content))
        return {**self._head, "choices": choices, "usage": self._usage()}

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        head = {**self._head, "object": "chat.completion.chunk"} if self._chat else self._head
        if include_usage:
            head = {**head, "usage": None}
        opening = {"delta": {"role": "assistant", "content": ""}}
        for index in range(self._request.n if self._chat else 0):
            yield _event({**head, "choices": [_choice(_Piece(index, "", None), opening)]})
        try:
            async for piece in self._pieces():
                content = {"delta": {"content": piece.text}} if self._chat else {"text": piece.text}
                yield _event({**head, "choices": [_choice(piece, content)]})
        except ApiError as error:  # The status line has been sent.
            yield _event(error.body)
            return
        if include_usage:
            yield _event({**head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[_Piece]:
        tokenizer, request = self._running.tokenizer, self._request
        begun: dict[int, ForCompletion] = {}
        async for index, (text, ending, scored) in self._running.updates():
            if index not in begun and isinstance(request, CompletionRequest):
                offset = 0
                if request.echo and ending != "cancelled":
                    yield (echo := await asyncio.to_thread(self._echo, request, index))
                    offset = len(echo.text)
                begun[index] = ForCompletion(
                    tokenizer, self._running.jobs[index].text.follows, offset
                )
            logprobs = None
            if scored:
                logprobs = (
                    for_chat(tokenizer, [scored]) if self._chat else begun[index].of([scored])
                )
            yield _Piece(index, text, logprobs, ending)

    def _echo(self, request: CompletionRequest, index: int) -> _Piece:
        tokenizer, job = self._running.tokenizer, self._running.jobs[index]
        given = request.prompts[index // request.n]
        text = given if isinstance(given, str) else tokenizer.decode(given)
        if job.prompt_scores is None:
            return _Piece(index, text, None)
        return _Piece(
            index, text, ForCompletion(tokenizer, ()).of(job.prompt_scores, job.prompt[0])
        )

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(job.prompt) for job in self._running.jobs[:: self._request.n])
        new = sum(len(job.output) for job in self._running.jobs)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _joined(pieces: list[_Piece]) -> _Piece:
    logprobs: dict[str, Any] = {}
    for piece in pieces:
        for key, values in (piece.logprobs or {}).items():
            logprobs.setdefault(key, []).extend(values)
    text = "".join(piece.text for piece in pieces)
    return pieces[-1]._replace(text=text, logprobs=logprobs or None)


def _choice(piece: _Piece, content: dict[str, Any]) -> dict[str, Any]:
    ending = {"logprobs": piece.logprobs, "finish_reason": piece.ending}
    return {"index": piece.choice, **content, **ending}


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"
