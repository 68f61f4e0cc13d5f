"""The vocabulary in a GGUF header, as the files of a tokenizer of transformers."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardload.loader.core.config import JsonObject, Settings
from shardload.loader.core.errors import CheckpointError, quote
from shardload.loader.formats.gguf.header import Numbers, Strings

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]
    """Each splits what the one before it has left."""
    whole_words_first: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """Unless the header says otherwise."""
    composes_characters: bool = False


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_BLANKS}"


def _by_letters(digits: str) -> str:
    return rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_BLANKS}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_BLANKS}"


_ROWS = {
    "llama3 llama-v3 llama-bpe falcon3": Splitting(
        (_by_letters(_THREE_DIGITS),), whole_words_first=True, adds_bos=True
    ),
    "dbrx smaug-bpe": Splitting((_by_letters(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Splitting((_by_letters(_DIGIT),), composes_characters=True),
    "tekken": Splitting((_by_case(_DIGIT),), whole_words_first=True, adds_bos=True),
    "gpt-4o": Splitting((_by_case(_THREE_DIGITS, f"(?i:{_ENDINGS})?"),)),
    "smollm starcoder refact": Splitting((_DIGIT, _GPT2)),
    "gpt-2": Splitting((_GPT2,)),
}
SPLITTINGS = {name: splitting for names, splitting in _ROWS.items() for name in names.split()}
"""By `tokenizer.ggml.pre`."""


_PREFIX = "tokenizer.ggml."
_SENTENCEPIECE, _BYTE_LEVEL = "llama", "gpt2"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_ENDS = ("eos", "eot", "eom")
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# A header names one end token where a model's generation_config.json had several.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")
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

    @property
    def unsupported(self) -> str | None:
        """What keeps its tokenizer from being built, if anything does."""
        kind, splitting = self.values.get("model"), self.values.get("pre")
        if kind not in (_SENTENCEPIECE, _BYTE_LEVEL):
            return f"{_PREFIX}model is {quote(kind)}"
        if kind == _BYTE_LEVEL and splitting not in tuple(SPLITTINGS):
            return f"{_PREFIX}pre is {quote(splitting)}"
        return None

    def token_settings(self) -> JsonObject:
        """For config.json and generation_config.json."""
        ends = [self.ids[role] for role in _ENDS if role in self.ids]
        usual = [index for index in map(self.tokens.find, _USUAL_ENDS) if index is not None]
        ends = list(dict.fromkeys(ends + [i for i in usual if self._types[i] == _CONTROL]))
        return {
            "bos_token_id": self.ids.get("bos"),
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
            "pad_token_id": self.ids.get("padding"),
        }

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

        is_pieces = self.values["model"] == _SENTENCEPIECE
        texts = self._texts
        ids = {text: index for index, text in enumerate(texts)}
        try:
            tokenizer = self._of_pieces(ids) if is_pieces else self._of_bytes(ids)
            tokenizer.add_tokens(
                [
                    AddedToken(text, special=kind != _USER_DEFINED, normalized=False)
                    for text, kind in zip(texts, self._types, strict=True)
                    if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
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
        return stated.decoded() if stated else [_NORMAL] * len(self.tokens)

    def _of_bytes(self, ids: dict[str, int]) -> Tokenizer:
        from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

        splitting = SPLITTINGS[self.values["pre"]]
        merges = [merge.partition(" ")[::2] for merge in self.values["merges"].decoded()]
        # The library panics on some of these, which no `except Exception` would catch.
        if unknown := [left + right for left, right in merges if left + right not in ids]:
            raise ValueError(f"a merge gives {unknown[0]}, which is no token")
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words_first))
        if splitting.composes_characters:
            tokenizer.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, spelling])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _of_pieces(self, ids: dict[str, int]) -> Tokenizer:
        from tokenizers import Tokenizer, decoders, models, normalizers

        # SentencePiece joins the two neighbours that give the piece with the best score.
        pieces = zip(self._texts, self._types, self.values["scores"].decoded(), strict=True)
        joins = [
            (score, cut, len(piece) - cut, piece)
            for piece, kind, score in pieces
            if kind == _NORMAL and len(piece) <= _LONGEST_PIECE
            for cut in range(1, len(piece))
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        joins.sort(key=lambda join: join[:3], reverse=True)
        merges = [(piece[:cut], piece[cut:]) for _, cut, _, piece in joins]
        unknown = self._texts[self.ids["unknown"]]
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer = Tokenizer(model)
        spaced = bool(self.values.get("add_space_prefix", True))
        # As in llama.cpp, each text between special tokens gets a space, even if it has one.
        prefix = [normalizers.Prepend(_SPACE)] if spaced else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(spaced))])
        return tokenizer

    @property
    def _framing(self) -> list[str]:
        """Which of the start and end tokens the model wants around a text."""
        is_pieces = self.values["model"] == _SENTENCEPIECE
        usual = {"bos": is_pieces or SPLITTINGS[self.values["pre"]].adds_bos, "eos": False}
        return [r for r in usual if self.values.get(f"add_{r}_token", usual[r]) and r in self.ids]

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
    if kind == _BYTE_LEVEL and not isinstance(values.get("merges"), Strings):
        settings.reject("merges", "it must be an array of strings")
    ids = {}
    for role in dict.fromkeys((*_ROLES, *_ENDS)):
        index = settings.get(key := f"{role}_token_id")
        if type(index) is int and 0 <= index < len(tokens):
            ids[role] = index
        elif index is not None and role != "padding":  # Configs have said -1 for "no padding".
            settings.reject(key, f"it must be the id of one of the {len(tokens):,} tokens")
    settings.check(origin)
    return GgufVocabulary(source, values, tokens, ids)
