"""Logprobs in OpenAI's two shapes."""

from collections.abc import Sequence
from typing import Any

from shardload.serving.server.job import Scored
from shardload.serving.text_stream import TextStream
from shardload.serving.tokenizer import Tokenizer


def for_chat(tokenizer: Tokenizer, scores: Sequence[Scored]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(tokenizer.token_bytes(token))
        return {"token": _name(tokenizer, token), "logprob": logprob, "bytes": data}

    content = [
        {**entry(token, logprob), "top_logprobs": [entry(*other) for other in top]}
        for token, logprob, top in scores
    ]
    return {"content": content}


class ForCompletion:
    """One choice's logprobs, piece by piece. It keeps count of the characters so far."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], offset: int = 0) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._text = TextStream(tokenizer.decode, prompt=context)

    def of(self, scores: Sequence[Scored], first: int | None = None) -> dict[str, Any]:
        """Nothing predicts `first`, the first token of a prompt, so it has no logprob."""
        tokens = [*(() if first is None else [first]), *(scored.token for scored in scores)]
        unscored = [None] * (first is not None)
        return {
            "tokens": [_name(self._tokenizer, token) for token in tokens],
            "token_logprobs": [*unscored, *(scored.logprob for scored in scores)],
            "top_logprobs": [*unscored, *map(self._top, scores)],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _top(self, scored: Scored) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            top.setdefault(_name(self._tokenizer, token), logprob)  # Two tokens may read alike.
        return top

    def _advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._text.add(token))
        return start


def _name(tokenizer: Tokenizer, token: int) -> str:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
