"""The tokenizer that belongs to the served weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shardload.loader.adapters.source import tokenizer_folder
from shardload.loader.context.changes import identities_in
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError
from shardload.loader.core.files import Folder
from shardload.loader.formats.tokenizer_files import TOKENIZER_FILES, has_tokenizer
from shardload.loader.prepare import open_adapters
from shardload.loader.sources import locate
from shardload.loader.sources.local import Identity
from shardload.serving.server.settings import ServerSettings, Weights
from shardload.serving.tokenizer import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    files: Mapping[str, Identity] | None
    """Kept because loading a tokenizer again would take longer than an adapter swap."""

    @classmethod
    def at_start(cls, base: Checkpoint, settings: ServerSettings) -> Vocabulary:
        if settings.tokenizer is None:
            folder = _folder_of(base, settings.weights)
        else:
            folder, _ = locate(settings.tokenizer, {})
        if not has_tokenizer(folder):
            raise UsageError(
                f"{folder} has no tokenizer files; name a folder or Hub id that has them "
                "with --tokenizer"
            )
        files = _identities(folder)
        return cls(Tokenizer(folder), files)

    def after_reload(self, base: Checkpoint, weights: Weights) -> Vocabulary:
        folder = _folder_of(base, weights)
        if not has_tokenizer(folder) or ((files := _identities(folder)) and files == self.files):
            return self
        return Vocabulary(Tokenizer(folder), files)


def _folder_of(base: Checkpoint, weights: Weights) -> Folder:
    return tokenizer_folder(base, open_adapters(weights.adapters, weights.options))


def _identities(folder: Folder) -> dict[str, Identity] | None:
    if folder.path is None:
        return None
    folder.fetch(TOKENIZER_FILES)
    return {n: file for n, file in identities_in(folder.path).items() if n in TOKENIZER_FILES}
