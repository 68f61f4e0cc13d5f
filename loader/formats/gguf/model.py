"""The files of one GGUF model, put together as a checkpoint."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardload.loader.core.checkpoint import Checkpoint, Export, derived
from shardload.loader.core.config import JsonObject
from shardload.loader.core.errors import CheckpointError, UsageError, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder, InMemory
from shardload.loader.core.report import Note
from shardload.loader.core.values import commonest_float
from shardload.loader.formats.companions import TOKENIZER_FILES
from shardload.loader.formats.gguf.architectures import ARCHITECTURES, architecture_name
from shardload.loader.formats.gguf.header import MAGIC, Header, read_header
from shardload.loader.formats.gguf.settings import HeaderSettings
from shardload.loader.formats.gguf.tensors import model_tensors
from shardload.loader.formats.gguf.tokenizer import GgufVocabulary, read_vocabulary
from shardload.loader.formats.shard import Assembly, Shard
from shardload.loader.quant.gguf_blocks import BLOCK_TYPES


@dataclass(frozen=True, eq=False, repr=False)
class HeaderFolder:
    """Its files are made when they are asked for.

    It hides those of the real folder, which often holds many models. Only where the header gives
    no tokenizer does the real folder's show through.
    """

    real: Folder
    config: JsonObject
    vocabulary: GgufVocabulary | None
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
        makers["generation_config.json"] = lambda: _json(vocabulary.generation_config())
        if not vocabulary.unsupported:
            makers["tokenizer.json"] = vocabulary.tokenizer_json
            makers["tokenizer_config.json"] = lambda: _json(vocabulary.tokenizer_config())
            if template:
                makers["chat_template.jinja"] = lambda: vocabulary.chat_template(template)
        return makers


def _json(content: JsonObject) -> str:
    return json.dumps(content, indent=2) + "\n"


def read_shard(file: ByteSource, start: bytes, key: str | None) -> Shard | None:
    if not start.startswith(MAGIC):
        if str(file).lower().endswith(".gguf"):
            raise CheckpointError(f"{file} does not begin as a GGUF file does; download it again")
        return None
    if key is not None:
        raise UsageError(f"{file} is a GGUF file, which has no keys; use a prefix instead")
    header = read_header(file)
    tensors = {name: info.stored for name, info in header.tensors.items()}
    return Shard(file, tensors, assembly=Assembly(_assemble, header))


def _assemble(checkpoint: Checkpoint, headers: Sequence[Header]) -> Checkpoint:
    source = checkpoint.source
    if len(headers) < len(checkpoint.files):
        raise CheckpointError(f"only some files of {source} are GGUF; give the path of one")
    _require_all_splits(headers, source)
    values = headers[0].values
    stored = {name: info for header in headers for name, info in header.tensors.items()}
    header = HeaderSettings(architecture_name(values, source), values, stored)
    architecture = next(each for each in ARCHITECTURES[header.name] if each.applies(header))
    config = architecture.config(header)
    notes = [Note("renamed", "*", "GGUF's names are read as those of transformers")]
    notes += header.check(f"the {header.name} settings in the header of {source}")
    tensors, changes = model_tensors(header, architecture.modules, config, source)
    config["dtype"] = commonest_float(tensors.values()).name

    if vocabulary := read_vocabulary(values, config["vocab_size"], source):
        config |= vocabulary.token_settings()
        if vocabulary.unsupported:
            reason = (
                f"{vocabulary.unsupported}, which is not supported; to work with text, put the "
                "original model's tokenizer files beside the GGUF file"
            )
            notes.append(Note("warning", "the tokenizer", reason))
    template = values.get("tokenizer.chat_template")
    if not isinstance(template, str | None):
        raise CheckpointError(f"the chat template of {source} is {quote(template)}, and not text")

    types = sorted({info.type for info in stored.values()} & BLOCK_TYPES.keys())
    return dataclasses.replace(
        derived(checkpoint, tensors, [*notes, *changes]),
        folder=HeaderFolder(checkpoint.folder, config, vocabulary, template),
        config=config,
        metadata={
            key: value
            for key, value in values.items()
            if key.startswith("general.") and isinstance(value, str)
        },
        export=Export(
            "a GGUF model",
            f"GGUF {', '.join(types)}" if types else None,
            "it has transformers' names and layout, and unquantized weights",
        ),
    )


def _require_all_splits(headers: Sequence[Header], source: str) -> None:
    """A file that is not split states none of these keys, or a count of 0."""
    total = sum(len(header.tensors) for header in headers)
    problems = []
    for number, header in enumerate(headers):
        stated = header.values.get("split.no", 0), header.values.get("split.count") or 1
        if stated != (number, len(headers)):
            problems.append(
                f"{header.file} has the split.no {quote(stated[0])} and the split.count "
                f"{quote(stated[1])}, but is file {number} (from 0) of {len(headers)}"
            )
        elif (count := header.values.get("split.tensors.count", total)) != total:
            problems.append(f"{header.file} counts {quote(count)} tensors, but there are {total}")
    refuse_if(
        problems,
        f"{source} is not one whole GGUF model; keep all its files in one folder, under their "
        "names NAME-00001-of-0000N.gguf",
    )
