"""transformers' tokenizers, loaded without running code from a checkpoint."""

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.files import Folder
from shardload.loader.formats.companions import TOKENIZER_FILES, has_tokenizer, load_tokenizer
from shardload.loader.storage.sources import read_optional_json

_PIECE_CHARACTERS = 16384
_TOKENS_PER_CUT = 32
"""Cutting a text changes its tokens only near the cut, and by far fewer than this."""
_PROBE = "shardload"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
"""Where older image-text models keep their chat template."""


class TooLong(UsageError):
    """A text has more tokens than its limit, and was not tokenized to the end."""


class Tokenizer:
    def __init__(self, folder: Folder, from_memory: bool = False) -> None:
        if not has_tokenizer(folder):
            raise CheckpointError(
                f"{folder} has no tokenizer files; copy them there, or give token ids instead"
            )
        from transformers import AutoTokenizer  # Takes seconds, and token ids do without it.

        load = functools.partial(
            AutoTokenizer.from_pretrained, trust_remote_code=False, local_files_only=True
        )
        self._tokenizer: Any = load_tokenizer(
            folder, [*TOKENIZER_FILES, "config.json"], load, from_memory
        )
        for name in _PROCESSOR_FILES:
            if not self._tokenizer.chat_template:
                template = (read_optional_json(folder, name) or {}).get("chat_template")
                self._tokenizer.chat_template = template if isinstance(template, str) else None
        self._bytes: dict[int, bytes] = {}

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def stop_tokens(self) -> frozenset[int]:
        """A tuning for chat often names its end of turn here, and not in the model's config."""
        token = self._tokenizer.eos_token_id
        return frozenset(() if token is None else [token])

    def encode(
        self, text: str, limit: int | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        """Raises `TooLong` as soon as it is clear that there are more than `limit` tokens."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise UsageError("the prompt is not valid Unicode text") from None
        # Tokenizing takes some hundred bytes for each character, so count in pieces first.
        if limit is not None and size > limit and len(text) > _PIECE_CHARACTERS:
            count = 0
            for start in range(0, len(text), _PIECE_CHARACTERS):
                piece = self._encode(text[start : start + _PIECE_CHARACTERS], False)
                count += len(piece) - _TOKENS_PER_CUT
                if count > limit:
                    raise TooLong(f"the prompt has more than {limit} tokens")
        return self._encode(text, add_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, str]],
        limit: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The messages, and the start of the answer. transformers renders them in a sandbox."""
        try:
            text = self._render(messages, self._wants_parts, variables or {})
        except Exception as error:  # A template can raise whatever Python can.
            raise UsageError(f"the chat template failed: {quote(str(error))}") from error
        return self.encode(text, limit, add_special_tokens=False)

    @functools.cached_property
    def reserved_variables(self) -> frozenset[str]:
        """transformers takes these names as orders, such as to run another template."""
        from transformers.utils.chat_template_utils import render_jinja_template

        calls = (self._tokenizer.apply_chat_template, render_jinja_template)
        names = {name for call in calls for name in inspect.signature(call).parameters}
        names -= {"add_generation_prompt", "continue_final_message"}
        return frozenset({*names, "messages", "self"})

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text. It may be part of a character."""
        if token not in self._bytes:
            # Alone, a token could lose its leading space.
            decode = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
            before = self._encode("a", False)
            text = decode([*before, token])[len(decode(before)) :]
            data = text.encode()
            if "\N{REPLACEMENT CHARACTER}" in text:
                data = _bytes_of_piece(self._tokenizer.convert_ids_to_tokens(token)) or data
            self._bytes[token] = data
        return self._bytes[token]

    def decode(self, token_ids: Sequence[int]) -> str:
        # Cleaning up would take spaces out of text that a stream has already sent.
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(token_ids, **options))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The limit that `verbose` warns of is the tokenizer's, not the model's.
        options = {"add_special_tokens": add_special_tokens, "verbose": False}
        return list(self._tokenizer.encode(text, **options))

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """The template of an image-text model may drop a message that is a plain string."""
        for parts in (False, True):
            with suppress(Exception):
                if _PROBE in self._render([{"role": "user", "content": _PROBE}], parts, {}):
                    return parts
        return False

    def _render(
        self, messages: Sequence[Mapping[str, Any]], parts: bool, variables: Mapping[str, Any]
    ) -> str:
        if parts:
            messages = [
                {**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages
            ]
        options = {"add_generation_prompt": not variables.get("continue_final_message")}
        options |= {**variables, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(list(messages), **options))


def _bytes_of_piece(piece: str) -> bytes | None:
    """For SentencePiece's single bytes, and for the alphabet of byte-level BPE."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if found := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(found[1])
    alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}
    return bytes(alphabet[c] for c in piece) if set(piece) <= alphabet.keys() else None
