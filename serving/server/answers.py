"""Answers in OpenAI's shapes, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from shardload.serving.server.protocol import ApiError
from shardload.serving.server.service import Running


class Answer:
    def __init__(self, running: Running, model: str, chat: bool) -> None:
        self._running, self._chat = running, chat
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> dict[str, Any]:
        texts: list[list[str]] = [[] for _ in self._running.jobs]
        choices = {}
        async for index, update in self._running.updates():
            texts[index].append(update.text)
            if update.ending:
                text = "".join(texts[index])
                message = {"role": "assistant", "content": text}
                content = {"message": message} if self._chat else {"text": text}
                choices[index] = _choice(index, content, update.ending)
        ordered = [choices[index] for index in sorted(choices)]
        return {**self._head, "choices": ordered, "usage": self._usage()}

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        head = {**self._head, "object": "chat.completion.chunk"} if self._chat else self._head
        if include_usage:
            head = {**head, "usage": None}
        if self._chat:
            opening = _choice(0, {"delta": {"role": "assistant", "content": ""}}, None)
            yield _event({**head, "choices": [opening]})
        try:
            async for index, (text, ending) in self._running.updates():
                content = {"delta": {"content": text}} if self._chat else {"text": text}
                yield _event({**head, "choices": [_choice(index, content, ending)]})
        except ApiError as error:  # The status line has been sent.
            yield _event(error.body)
            return
        if include_usage:
            yield _event({**head, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(job.prompt) for job in self._running.jobs)
        new = sum(len(job.output) for job in self._running.jobs)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _choice(index: int, content: dict[str, Any], ending: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": ending}


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"
