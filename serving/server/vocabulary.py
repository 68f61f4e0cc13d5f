"""The tokenizer that belongs to the served weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from shardload.loader.adapters.source import OpenAdapter, tokenizer_folder
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.errors import UsageError
from shardload.loader.core.files import Folder
from shardload.loader.formats.companions import TOKENIZER_FILES, has_tokenizer
from shardload.loader.state import identities_in
from shardload.loader.storage.sources import locate
from shardload.serving.server.settings import ServerSettings
from shardload.serving.tokenizer import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    files: Mapping[str, Hashable]
    """Kept because loading a tokenizer again would take longer than an adapter swap."""

    @classmethod
    def at_start(
        cls, base: Checkpoint, adapters: Sequence[OpenAdapter], settings: ServerSettings
    ) -> Vocabulary:
        if settings.tokenizer is None:
            folder = tokenizer_folder(base, adapters)
        else:
            folder, _ = locate(settings.tokenizer, {})
        if not has_tokenizer(folder):
            raise UsageError(
                f"{folder} has no tokenizer files; name a folder or Hub id that has them "
                "with --tokenizer"
            )
        files = _identities(folder)
        return cls(Tokenizer(folder, from_memory=True), files)

    def after_reload(self, base: Checkpoint, adapters: Sequence[OpenAdapter]) -> Vocabulary:
        folder = tokenizer_folder(base, adapters)
        if not has_tokenizer(folder) or ((files := _identities(folder)) and files == self.files):
            return self
        return Vocabulary(Tokenizer(folder, from_memory=True), files)


def _identities(folder: Folder) -> Mapping[str, Hashable]:
    folder.fetch(TOKENIZER_FILES)
    if folder.path is None:
        return {n: folder.file(n).key() for n in folder.names() if n in TOKENIZER_FILES}
    return {n: file for n, file in identities_in(folder.path).items() if n in TOKENIZER_FILES}
