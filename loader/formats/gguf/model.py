"""The files of one GGUF model, put together as a checkpoint."""

import dataclasses
from collections.abc import Sequence

from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.contents import Export
from shardload.loader.core.errors import CheckpointError, UsageError, quote, refuse_if
from shardload.loader.core.files import ByteSource
from shardload.loader.core.report import Note
from shardload.loader.core.surgery import derived
from shardload.loader.core.values import commonest_float
from shardload.loader.formats.gguf import rope
from shardload.loader.formats.gguf.config import read_config
from shardload.loader.formats.gguf.folder import HeaderFolder
from shardload.loader.formats.gguf.header import MAGIC, Header, read_header
from shardload.loader.formats.gguf.tensors import model_tensors
from shardload.loader.formats.gguf.tokenizer import read_vocabulary
from shardload.loader.formats.shard import Assembly, Shard
from shardload.loader.quantized.gguf_blocks import BLOCK_TYPES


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
    architecture, config = read_config(values, stored, source)
    notes = [Note("renamed", "*", "GGUF's names are read as those of transformers")]
    if stored.pop(rope.TABLE, None):
        notes.append(Note("skipped", rope.TABLE, "it is read as the config's rope_scaling"))
    tensors, casts = model_tensors(stored, architecture, config, source)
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
        derived(checkpoint, tensors, [*notes, *casts]),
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
