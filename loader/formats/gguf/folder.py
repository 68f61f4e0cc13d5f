"""The config and tokenizer files that a GGUF header stands for, as a folder."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardload.loader.core.files import ByteSource, Folder, InMemory
from shardload.loader.core.jsonfile import JsonObject
from shardload.loader.formats.gguf.tokenizer import Vocabulary
from shardload.loader.formats.tokenizer_files import TOKENIZER_FILES


@dataclass(frozen=True, eq=False, repr=False)
class HeaderFolder:
    """Its files are made when they are asked for.

    It hides those of the real folder, which often holds many models. Only where the header gives
    no tokenizer does the real folder's show through.
    """

    real: Folder
    config: JsonObject
    vocabulary: Vocabulary | None
    chat_template: str | None

    def __str__(self) -> str:
        return str(self.real)

    @property
    def path(self) -> Path | None:
        return self.real.path

    def names(self) -> list[str]:
        made = self._makers()
        if "tokenizer.json" in made:
            return sorted(made)
        return sorted({*made, *set(TOKENIZER_FILES).intersection(self.real.names())})

    def subfolder(self, name: str) -> Folder:
        return self.real.subfolder(name)

    def fetch(self, names: Sequence[str]) -> None:
        made = self._makers()
        hidden = {*made, *(TOKENIZER_FILES if "tokenizer.json" in made else ())}
        self.real.fetch([name for name in names if name not in hidden])

    def file(self, name: str) -> ByteSource:
        if (make := self._makers().get(name)) is None:
            return self.real.file(name)
        return InMemory(f"{name} from the GGUF header in {self}", memoryview(make().encode()))

    def _makers(self) -> dict[str, Callable[[], str]]:
        vocabulary, template = self.vocabulary, self.chat_template
        makers = {"config.json": lambda: _json(self.config)}
        if vocabulary is None:
            return makers
        makers["generation_config.json"] = lambda: _json(vocabulary.token_settings())
        if not vocabulary.unsupported:
            makers["tokenizer.json"] = vocabulary.tokenizer_json
            makers["tokenizer_config.json"] = lambda: _json(vocabulary.tokenizer_config())
            if template:
                makers["chat_template.jinja"] = lambda: template
        return makers


def _json(content: JsonObject) -> str:
    return json.dumps(content, indent=2) + "\n"
