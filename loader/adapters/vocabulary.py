"""The embedding and the head: adapters may resize them, and may keep or break their tie."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardload.loader.adapters.edits import Edit, Replacement
from shardload.loader.core.checkpoint import Checkpoint
from shardload.loader.core.config import JsonObject, with_setting
from shardload.loader.core.errors import quote
from shardload.loader.core.names import is_embedding, is_head, is_table, unwrapped
from shardload.loader.core.values import LazyTensor
from shardload.loader.formats.families import families_of

_WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")
# Models whose head is not called lm_head, by their embedding or else by their type.
_WITH_ANOTHER_HEAD = ("embeddings.word_embeddings.weight", "embed_in.weight")
_TYPES_WITH_ANOTHER_HEAD = (
    *("whisper", "moonshine", "canary", "cohere_asr", "biogpt", "trocr", "kosmos-2", "ultrabert"),
)
_HEAD_NAME = "lm_head.weight"


@dataclass(frozen=True)
class Tie:
    """The names of one table that a model uses to embed and as its head. Files store some."""

    inputs: tuple[str, ...]
    """Several in an encoder-decoder, where they always hold the same values."""
    head: str | None
    """None if the model has no head, or one of its own."""
    stored: LazyTensor
    inseparable: str | None = None
    """In words, what else uses the table and cannot be given one of its own."""

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs, self.head) if self.head else self.inputs

    def spread(self, edits: Iterable[Edit], problems: list[str]) -> list[Edit]:
        """One adapter's edits, with those of the table given to every name that they reach."""
        inputs, head, others = [], [], []
        for edit in edits:
            if edit.target == self.head or (self.head and edit.target == _HEAD_NAME):
                head.append(edit)
            elif edit.target in self.inputs or self._is_unstored_input(edit.target):
                inputs.append(edit)
            else:
                others.append(edit)
        if self.inseparable:
            problems += [
                f"{quote(edit.key)} changes only one use of a table that cannot be untied from "
                f"{self.inseparable}; leave that table out of the adapter's targets"
                for edit in inputs
                if not edit.tied
            ]
        # PEFT saves a shared change under each name. Taking one copy keeps the results equal.
        inputs = list({_kind(edit): edit for edit in inputs}.values())
        shared = {_kind(e) for e in inputs if e.tied and not isinstance(e.change, Replacement)}
        own = [edit for edit in head if not edit.tied or _kind(edit) not in shared]
        for_head = own + _lent(inputs, own)
        for_inputs = inputs + _lent(head, inputs)
        return [
            *others,
            *(dataclasses.replace(e, target=name) for name in self.inputs for e in for_inputs),
            *(dataclasses.replace(e, target=self.head) for e in for_head if self.head),
        ]

    def _is_unstored_input(self, name: str) -> bool:
        aliases = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
        return _is_encoder_decoder(self.inputs) and name in aliases


def _kind(edit: Edit) -> tuple[type, bool]:
    return type(edit.change), isinstance(edit.change, Replacement) and edit.change.frozen


def _lent(edits: list[Edit], own: list[Edit]) -> list[Edit]:
    kinds = set(map(_kind, own))
    return [edit for edit in edits if edit.tied and _kind(edit) not in kinds]


def _is_encoder_decoder(inputs: Iterable[str]) -> bool:
    return any(name.endswith("shared.weight") for name in inputs)


def find_tie(base: Checkpoint) -> Tie | None:
    """None if the base has no such table, or several, as a pipeline does."""
    config = base.config or {}
    tables = [name for name in base.experts_apart[0] if is_table(name) and name.endswith("weight")]
    inputs = [name for name in tables if is_embedding(name)] or _embedding_by_size(base, config)
    heads = [name for name in tables if is_head(name)]
    tables = inputs + heads
    is_shared = _is_encoder_decoder(inputs)
    if len(heads) > 1 or (len(inputs) > 1 and not _are_aliases(inputs)) or not tables:
        return None
    stored, said = base[(inputs or heads)[0]], config.get("tie_word_embeddings")
    wrapper = tables[0].removesuffix(unwrapped(tables[0]))
    if not inputs:
        usual = said is not False and f"{wrapper}model.norm.weight" in base
        return Tie((f"{wrapper}model.embed_tokens.weight",), heads[0], stored) if usual else None
    others = "the other input tables" if is_shared else None
    if heads:
        # transformers 5 may call an encoder-decoder tied although it has a head of its own.
        tied = said is not False and (base[heads[0]] == stored or (said is True and not is_shared))
        return Tie(tuple(inputs), heads[0] if tied else None, stored, others)
    if said is False or not _has_head(config, inputs[0].removeprefix(wrapper)):
        return Tie(tuple(inputs), None, stored, others)
    if (
        not is_embedding(inputs[0])
        or inputs[0].endswith(_WITH_ANOTHER_HEAD)
        or str(config.get("model_type")).startswith(_TYPES_WITH_ANOTHER_HEAD)
    ):
        return Tie(tuple(inputs), None, stored, "this model's head")
    return Tie(tuple(inputs), wrapper + _HEAD_NAME, stored, others)


def _embedding_by_size(base: Checkpoint, config: JsonObject) -> list[str]:
    """In a transformers model, the one matrix beside the head that has a row for each token."""
    if not config.get("architectures"):
        return []
    rows = (config.get("vocab_size"),)
    found = [name for name in base if base[name].shape[:-1] == rows and not is_head(name)]
    return found if len(found) == 1 else []


def _are_aliases(inputs: list[str]) -> bool:
    prefixes = {re.sub(r"(shared|(en|de)coder\.embed_tokens)\.weight$", "", n) for n in inputs}
    return len(prefixes) == 1


def _has_head(config: JsonObject, embedding: str) -> bool:
    architectures = config.get("architectures")
    if isinstance(architectures, list) and architectures:
        return str(architectures[0]).endswith(_WITH_HEAD)
    return embedding.startswith(("model.", "transformer."))


def size_problems(base: Checkpoint, tensors: Mapping[str, LazyTensor], resized: str) -> list[str]:
    """Tables that had as many rows as `resized`, and have not followed it."""
    before, after = base[resized].shape[0], tensors[resized].shape[0]
    return [
        f"{quote(resized)} now has {after} rows, but {quote(name)} has {tensors[name].shape[0]}; "
        "save the adapter with both, by modules_to_save or save_embedding_layers"
        for name in base
        if is_table(name)
        and base[name].shape[:1] == (before,)
        and tensors[name].shape[:1] != (after,)
    ]


def untied(base: Checkpoint, config: JsonObject) -> JsonObject:
    """`config`, for `base` with a head of its own."""
    if any(family.stored_head_unties for family in families_of(base)):
        return config
    return with_setting(config, "tie_word_embeddings", False)
