"""The vocabulary in a GGUF header, as the files of a tokenizer of transformers."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gguf import TokenType

from shardload.loader.core.config import JsonObject, Settings
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.formats.gguf.header import Numbers, Strings
from shardload.loader.formats.gguf.splittings import SPLITTINGS

if TYPE_CHECKING:
    from tokenizers import Tokenizer


_PREFIX = "tokenizer.ggml."
_SENTENCEPIECE, _BYTE_LEVEL, _GEMMA4 = "llama", "gpt2", "gemma4"
_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
"""Such tokens are found in a text before it is split."""
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_ENDS = ("eos", "eot", "eom")
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# A header names one end token where a model's generation_config.json had several. So llama.cpp
# knows the others by their text, and makes them control tokens.
_USUAL_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "</s>", "<eos>", "[EOS]"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<EOT>", "_<EOT>"),
    *("[EOT]", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
# Filling in the middle of code ends at these. Each role has one, which the header may name.
_CODE_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# In gpt-oss's chats these divide one answer, so they end nothing and are shown.
_WITHIN_ANSWERS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
_KEEP_SPACES_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")
_STARTS_WITH_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")
# The signs + keep the template's own white space at both ends.
_BEFORE_TEMPLATE = "{% set whole_prompt +%}"
_AFTER_TEMPLATE = (
    "{%+ endset %}{% if not whole_prompt.startswith(bos_token) %}{{ bos_token }}{% endif %}"
    "{{ whole_prompt }}"
)
_LONGEST_PIECE = 512  # SentencePiece's own limit.
_SPACE = "\u2581"


@dataclass(frozen=True)
class GgufVocabulary:
    """Checked when it is read, as far as that needs no pass over the tokens."""

    source: str
    values: Mapping[str, Any]
    """The tokenizer's keys, without their prefix."""
    tokens: Strings
    ids: Mapping[str, int]
    """By role, such as "bos"."""
    is_phi3: bool
    """Its special tokens swallow the white space after them, which the header does not say."""

    @property
    def unsupported(self) -> str | None:
        """What keeps its tokenizer from being built, if anything does."""
        kind, splitting = self.values.get("model"), self.values.get("pre")
        if kind not in (_SENTENCEPIECE, _BYTE_LEVEL, _GEMMA4):
            return f"{_PREFIX}model is {quote(kind)}"
        if kind == _BYTE_LEVEL and splitting not in tuple(SPLITTINGS):
            return f"{_PREFIX}pre is {quote(splitting)}"
        if self.values.get(key := "metaspace.prepend_scheme") == "first" and kind != _SENTENCEPIECE:
            return f"{_PREFIX}{key} is 'first'"
        return None

    def token_settings(self) -> JsonObject:
        """For config.json and generation_config.json."""
        ends = self._ends_and_types[0]
        return {
            "bos_token_id": self.ids.get("bos"),
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
            "pad_token_id": self.ids.get("padding"),
        }

    def generation_config(self) -> JsonObject:
        never = self.values.get("suppress_tokens")
        listed = never.decoded() if isinstance(never, Numbers) else ()
        ids = [index for index in listed if type(index) is int and 0 <= index < len(self.tokens)]
        return self.token_settings() | ({"suppress_tokens": ids} if ids else {})

    @functools.cached_property
    def _ends_and_types(self) -> tuple[list[int], dict[int, int]]:
        """The tokens that end generation, and the types that llama.cpp gives to some tokens."""

        def present(texts: Sequence[str]) -> dict[str, int]:
            return {text: at for text in texts if (at := self.tokens.find(text)) is not None}

        usual, ends = present(_USUAL_ENDS), [self.ids[role] for role in _ENDS if role in self.ids]
        found = list(usual.values())
        for role, texts in _CODE_ENDS.items():
            if role in self.ids:
                ends.append(self.ids[role])
            else:
                found += list(present(texts).values())[:1]
        types: dict[int, int] = dict.fromkeys(found, TokenType.CONTROL)
        others = dict.fromkeys(present(_WITHIN_ANSWERS).values(), TokenType.USER_DEFINED)
        calls, returns = {"<|call|>", "<|calls|>"}, {"<|return|>", "<|flush|>"}
        if "<|end|>" in usual and calls & usual.keys() and returns & usual.keys():
            others[usual["<|end|>"]] = TokenType.USER_DEFINED
        if "</s>" in usual and "<|tool_response>" in usual:  # In Gemma 4 it is a tag of HTML.
            others[usual["</s>"]] = TokenType.NORMAL
        return [at for at in dict.fromkeys(ends + found) if at not in others], types | others

    def tokenizer_config(self) -> JsonObject:
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            **{
                f"{name}_token": self._texts[self.ids[role]] if role in self.ids else None
                for role, name in _ROLES.items()
            },
        }

    def chat_template(self, stated: str) -> str:
        """llama.cpp puts the start token before a chat that lacks it. transformers does not."""
        if "bos" not in self._framing or _STARTS_WITH_BOS.match(stated):
            return stated
        # Jinja drops the line break that ends a template.
        return _BEFORE_TEMPLATE + re.sub(r"\r?\n\Z", "", stated) + _AFTER_TEMPLATE

    def tokenizer_json(self) -> str:
        from tokenizers import AddedToken

        is_bytes = self.values["model"] == _BYTE_LEVEL
        texts = self._texts
        ids = {text: index for index, text in enumerate(texts)}
        try:
            tokenizer = self._of_bytes(ids) if is_bytes else self._of_pieces(ids)
            tokenizer.add_tokens(
                [
                    AddedToken(
                        text,
                        special=kind != TokenType.USER_DEFINED,
                        normalized=False,
                        rstrip=self.is_phi3 and text not in _KEEP_SPACES_IN_PHI3,
                    )
                    for text, kind in zip(texts, self._types, strict=True)
                    if kind in _WHOLE
                ]
            )
            self._frame(tokenizer)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise self._damaged(error) from error
        return str(tokenizer.to_str())

    def _damaged(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"the tokenizer in the header of {self.source} is damaged: {quote(str(error))}; "
            "download or convert the model again"
        )

    @functools.cached_property
    def _texts(self) -> list[str]:
        try:
            return self.tokens.decoded()
        except UnicodeDecodeError as error:
            raise self._damaged(error) from None

    @functools.cached_property
    def _types(self) -> Sequence[int]:
        stated: Numbers | None = self.values.get("token_type")
        types = list(stated.decoded()) if stated else [TokenType.NORMAL] * len(self.tokens)
        for index, kind in self._ends_and_types[1].items():
            types[index] = kind
        return types

    def _stated_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        merges = [merge.partition(" ")[::2] for merge in self.values["merges"].decoded()]
        # The library panics on some of these, which no `except Exception` would catch.
        if unknown := [left + right for left, right in merges if left + right not in ids]:
            raise ValueError(f"a merge gives {unknown[0]}, which is no token")
        return merges

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that give the piece with the best score."""
        pieces = zip(self._texts, self._types, self.values["scores"].decoded(), strict=True)
        joins = [
            (score, cut, len(piece) - cut, piece)
            for piece, kind, score in pieces
            if kind == TokenType.NORMAL and len(piece) <= _LONGEST_PIECE
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        joins.sort(key=lambda join: join[:3], reverse=True)
        return [(piece[:cut], piece[cut:]) for _, cut, _, piece in joins]

    def _of_bytes(self, ids: dict[str, int]) -> Tokenizer:
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

        splitting = SPLITTINGS[self.values["pre"]]
        merges = self._stated_merges(ids)
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words_first))
        if self.values.get("normalizer.nfc"):
            tokenizer.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, spelling])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _of_pieces(self, ids: dict[str, int]) -> Tokenizer:
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

        is_gemma4 = self.values["model"] == _GEMMA4
        merges = self._stated_merges(ids) if is_gemma4 else self._merges_by_score(ids)
        unknown = self._texts[self.ids["unknown"]] if "unknown" in self.ids else None
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer = Tokenizer(model)
        if is_gemma4:
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        spaced = not is_gemma4 and bool(self.values.get("add_space_prefix", True))
        # As in llama.cpp, each text between special tokens gets a space, even if it has one.
        prefix = [normalizers.Prepend(_SPACE)] if spaced else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(spaced))])
        return tokenizer

    @property
    def _framing(self) -> list[str]:
        """Which of the start and end tokens the model wants around a text."""
        kind = self.values["model"]
        usual = kind != _BYTE_LEVEL or SPLITTINGS[self.values["pre"]].adds_bos
        # The first files of Gemma 4 deny it wrongly.
        starts = self.values.get("add_bos_token", usual) or kind == _GEMMA4
        wanted = {"bos": starts, "eos": self.values.get("add_eos_token")}
        return [role for role in wanted if wanted[role] and role in self.ids]

    def _frame(self, tokenizer: Tokenizer) -> None:
        from tokenizers import processors

        marks = {
            role: {"id": role, "ids": [self.ids[role]], "tokens": [self._texts[self.ids[role]]]}
            for role in self._framing
        }
        before, after = ([role] if role in marks else [] for role in ("bos", "eos"))
        first, second = ([*before, text, *after] for text in ("$A", "$B"))
        tokenizer.post_processor = processors.TemplateProcessing(
            first, first + second, list(marks.values())
        )


def read_vocabulary(header: Mapping[str, Any], rows: int, source: str) -> GgufVocabulary | None:
    """None if the header has no tokens. The embedding has `rows`."""
    values = {k.removeprefix(_PREFIX): v for k, v in header.items() if k.startswith(_PREFIX)}
    if (tokens := values.get("tokens")) is None:
        return None
    kind = values.get("model")
    settings = Settings({**_SENTENCEPIECE_IDS, **values} if kind == _SENTENCEPIECE else values)
    origin = f"the {_PREFIX}* keys in the header of {source}"
    if not isinstance(tokens, Strings) or not 0 < len(tokens) <= rows:
        settings.reject("tokens", f"it must be an array of 1 to {rows:,} strings, as the embedding")
        settings.check(origin)
    for key, is_needed in (("token_type", False), ("scores", kind == _SENTENCEPIECE)):
        stated = values.get(key)
        fits = isinstance(stated, Numbers) and len(stated) == len(tokens)
        if not fits and (is_needed or stated is not None):
            settings.reject(key, f"it must have a number for each of the {len(tokens):,} tokens")
    if kind in (_BYTE_LEVEL, _GEMMA4) and not isinstance(values.get("merges"), Strings):
        settings.reject("merges", "it must be an array of strings")
    ids = {}
    for role in dict.fromkeys((*_ROLES, *_ENDS, *_CODE_ENDS)):
        index = settings.get(key := f"{role}_token_id")
        if type(index) is int and 0 <= index < len(tokens):
            ids[role] = index
        elif index is not None and role in ("bos", "eos"):  # Others have said -1 for "none".
            settings.reject(key, f"it must be the id of one of the {len(tokens):,} tokens")
    settings.check(origin)
    is_phi3 = bool(re.search("phi-?3", str(header.get("general.name")), re.IGNORECASE))
    return GgufVocabulary(source, values, tokens, ids, is_phi3)
