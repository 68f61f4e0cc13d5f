"""The files of one GGUF model, put together as a checkpoint."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardload.loader.core.checkpoint import Checkpoint, Export, derived
from shardload.loader.core.config import JsonObject
from shardload.loader.core.dtypes import BFLOAT16
from shardload.loader.core.errors import MAX_TENSORS, CheckpointError, UsageError, quote, refuse_if
from shardload.loader.core.files import ByteSource, Folder, InMemory
from shardload.loader.core.report import Note
from shardload.loader.core.values import LazyTensor, commonest_float
from shardload.loader.core.views import regroup, select
from shardload.loader.formats.companions import TOKENIZER_FILES
from shardload.loader.formats.gguf.config import ROPE_TABLE, Architecture, read_config
from shardload.loader.formats.gguf.header import MAGIC, Header, TensorInfo, read_header
from shardload.loader.formats.gguf.tokenizer import GgufVocabulary, read_vocabulary
from shardload.loader.formats.shard import Assembly, Shard
from shardload.loader.quant.gguf_blocks import BLOCK_TYPES, BlockType
from shardload.loader.quant.recipe import decoded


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
        makers["generation_config.json"] = lambda: _json(vocabulary.token_settings())
        if not vocabulary.unsupported:
            makers["tokenizer.json"] = vocabulary.tokenizer_json
            makers["tokenizer_config.json"] = lambda: _json(vocabulary.tokenizer_config())
            if template:
                makers["chat_template.jinja"] = lambda: vocabulary.chat_template(template)
        return makers


def _json(content: JsonObject) -> str:
    return json.dumps(content, indent=2) + "\n"


_DEQUANTIZED = BFLOAT16
"""A file does not say what its model computed in. Most were trained in this."""


class _Module(NamedTuple):
    name: str
    shape: str
    """The names of its weight's sizes."""


_OUTER = {
    "token_embd": _Module("model.embed_tokens", "vocabulary hidden"),
    "output_norm": _Module("model.norm", "hidden"),
    "output": _Module("lm_head", "vocabulary hidden"),
}
_IN_A_LAYER = {
    "attn_norm": _Module("input_layernorm", "hidden"),
    "attn_q": _Module("self_attn.q_proj", "queries hidden"),
    "attn_k": _Module("self_attn.k_proj", "keys hidden"),
    "attn_v": _Module("self_attn.v_proj", "keys hidden"),
    "attn_output": _Module("self_attn.o_proj", "hidden queries"),
    "attn_q_norm": _Module("self_attn.q_norm", "head"),
    "attn_k_norm": _Module("self_attn.k_norm", "head"),
    "ffn_norm": _Module("post_attention_layernorm", "hidden"),
    "ffn_gate": _Module("mlp.gate_proj", "mlp hidden"),
    "ffn_up": _Module("mlp.up_proj", "mlp hidden"),
    "ffn_down": _Module("mlp.down_proj", "hidden mlp"),
    "ffn_gate_inp": _Module("{block}.gate", "experts hidden"),
    "ffn_gate_exps": _Module("{block}.experts.{expert}.{parts[0]}", "experts expert hidden"),
    "ffn_up_exps": _Module("{block}.experts.{expert}.{parts[1]}", "experts expert hidden"),
    "ffn_down_exps": _Module("{block}.experts.{expert}.{parts[2]}", "experts hidden expert"),
}
_ROTATED = ("attn_q", "attn_k")
_NAME = re.compile(r"(?:blk\.(0|[1-9][0-9]{0,8})\.)?(\w+)\.(weight|bias)")


def model_tensors(
    stored: Mapping[str, TensorInfo], architecture: Architecture, config: JsonObject, source: str
) -> tuple[dict[str, LazyTensor], list[Note]]:
    sizes = _sizes(config)
    tensors: dict[str, LazyTensor] = {}
    notes, problems = [], []
    for name, info in stored.items():
        if len(tensors) + sizes["experts"] > MAX_TENSORS:
            raise CheckpointError(f"{source} has more tensors than the limit of {MAX_TENSORS:,}")
        try:
            places = _as_in_transformers(name, info, sizes, architecture)
        except CheckpointError as error:
            problems.append(str(error))
            continue
        block = BLOCK_TYPES.get(info.type)
        for ours, value in places.items():
            if ours in tensors:
                problems.append(f"{quote(ours)} is there under two names")
            tensors[ours] = _dequantized(value, block) if block else value
            if block:
                notes.append(Note("cast", ours, f"dequantized from {info.type}"))
    refuse_if(problems, f"the tensors of {source} do not fit the settings in its header")
    return tensors, notes


def _sizes(config: JsonObject) -> dict[str, int]:
    return {
        "vocabulary": config["vocab_size"],
        "hidden": config["hidden_size"],
        "head": config["head_dim"],
        "queries": config["num_attention_heads"] * config["head_dim"],
        "keys": config["num_key_value_heads"] * config["head_dim"],
        "mlp": config["intermediate_size"],
        "experts": config.get("num_experts", config.get("num_local_experts", 0)),
        "expert": config.get("moe_intermediate_size", config["intermediate_size"]),
    }


def _as_in_transformers(
    name: str, info: TensorInfo, sizes: Mapping[str, int], architecture: Architecture
) -> dict[str, LazyTensor]:
    """The stored rows under their new name, or a stack's under the name of each expert.

    A tensor that no table lists keeps its name, and so a plan refuses it as left over.
    """
    rows: LazyTensor = info.stored
    layer, key, role = match.groups() if (match := _NAME.fullmatch(name)) else (None, "", "")
    if (module := (_OUTER if layer is None else _IN_A_LAYER).get(key)) is None:
        return {name: rows}
    of_weight = [sizes[size] for size in module.shape.split()]
    if list(info.shape) != (shape := of_weight if role == "weight" else of_weight[:-1]):
        raise CheckpointError(f"{quote(name)} is {list(info.shape)}, and not {shape}")
    if role == "bias" and info.type in BLOCK_TYPES:
        raise CheckpointError(f"{quote(name)} is {info.type}, and not floats")
    if key in _ROTATED and architecture.interleaves_rotary_pairs:
        rows = regroup(rows, 0, (-1, sizes["head"] // 2, 2), (0, 2, 1))
    prefix = "" if layer is None else f"model.layers.{layer}."
    template = f"{prefix}{module.name}.{role}"
    words = {"block": architecture.expert_block, "parts": architecture.expert_parts}
    if "{expert}" not in template:
        return {template.format(**words): rows}
    return {template.format(**words, expert=n): select(rows, 0, n) for n in range(shape[0])}


def _dequantized(blocks: LazyTensor, kind: BlockType) -> LazyTensor:
    """Rows are reordered beneath this, so that a packed matrix is one piece."""
    shape = (*blocks.shape[:-1], blocks.shape[-1] // kind.nbytes * kind.values)
    return decoded(kind.decoder, [blocks], shape, _DEQUANTIZED)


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
    if stored.pop(ROPE_TABLE, None):
        notes.append(Note("skipped", ROPE_TABLE, "it is read as the config's rope_scaling"))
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
