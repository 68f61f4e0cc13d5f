"""transformers' tokenizers, loaded without running code from a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardload.loader.core.errors import CheckpointError, UsageError, quote
from shardload.loader.core.files import Folder
from shardload.loader.formats.tokenizer_files import TOKENIZER_FILES, has_tokenizer
from shardload.loader.sources.folder import on_disk


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        if not has_tokenizer(folder):
            raise CheckpointError(
                f"{folder} has no tokenizer files; copy them there, or give token ids instead"
            )
        from transformers import AutoTokenizer  # Takes seconds, and token ids do without it.

        with on_disk(folder, [*TOKENIZER_FILES, "config.json"]) as path:
            try:
                self._tokenizer: Any = AutoTokenizer.from_pretrained(
                    path, trust_remote_code=False, local_files_only=True
                )
            except Exception as error:  # The tokenizers library raises plain exceptions.
                raise CheckpointError(
                    f"the tokenizer in {folder} cannot be loaded: {quote(str(error))}"
                ) from error

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def stop_tokens(self) -> frozenset[int]:
        """A tuning for chat often names its end of turn here, and not in the model's config."""
        token = self._tokenizer.eos_token_id
        return frozenset(() if token is None else [token])

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError("the prompt is not valid Unicode text") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The messages, and the start of the answer. transformers renders them in a sandbox."""
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template can raise whatever Python can.
            raise UsageError(f"the chat template failed: {quote(str(error))}") from error
        return self.encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        # Cleaning up would take spaces out of text that a stream has already sent.
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(token_ids, **options))
