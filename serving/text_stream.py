"""Text from tokens that arrive one by one."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MAX_CONTEXT_TOKENS = 8


class TextStream:
    """Gives out whole characters only, and nothing that may turn out to begin a stop string.

    What a token decodes to depends on the one before it (a leading space is dropped at the
    start of a text), so each is decoded after some context, at first the end of `prompt`.

    tokenizers' `DecodeStream` (0.23) cannot do this job. It has no way to finish, so an answer that
    ends inside a character, such as the bytes 61 E2 82, loses its end. And after a prompt that ends
    inside one, such as 61 62 C3, it sends the prompt's text as part of the answer.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stops: Sequence[str] = (),
        prompt: Sequence[int] = (),
    ) -> None:
        self._decode, self._stops, self.follows = decode, stops, prompt
        self._context: list[int] = []
        self._undecoded: list[int] = []
        self._held = ""
        self.stopped = False
        """Whether a stop string has ended the text."""
        for count in range(1, min(len(prompt), _MAX_CONTEXT_TOKENS) + 1):
            if (text := decode(prompt[-count:])) and _INCOMPLETE not in text:
                self._context = list(prompt[-count:])
                break

    def add(self, token: int) -> str:
        self._undecoded.append(token)
        text = self._new_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._undecoded = self._undecoded, []
        return self._release(text, final=False)

    def finish(self) -> str:
        """Whatever was held back."""
        return "" if self.stopped else self._release(self._new_text(), final=True)

    def _new_text(self) -> str:
        return self._decode(self._context + self._undecoded)[len(self._decode(self._context)) :]

    def _release(self, new: str, final: bool) -> str:
        text = self._held + new
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(found)
        if found or final:
            return text[: min(found, default=None)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]
