"""The tokenizer that belongs to the served weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shardload.loader.adapters.source import tokenizer_folder
from shardload.loader.changes import identities_in
from shardload.loader.checkpoint import Checkpoint
from shardload.loader.files import Identity
from shardload.loader.prepare import open_adapters
from shardload.serving.server.settings import Weights
from shardload.serving.tokenizer import TOKENIZER_FILES, Tokenizer, has_tokenizer


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    files: Mapping[str, Identity] | None = None
    """Kept because loading a tokenizer again would take longer than an adapter swap."""

    @classmethod
    def of(cls, base: Checkpoint, weights: Weights, now: Vocabulary | None = None) -> Vocabulary:
        folder = tokenizer_folder(base, open_adapters(weights.adapters, weights.options))
        if now and not has_tokenizer(folder):
            return now
        folder.fetch(TOKENIZER_FILES)
        files = {n: file for n, file in identities_in(folder.path).items() if n in TOKENIZER_FILES}
        return now if now and now.files == files else cls(Tokenizer(folder), files)
