"""How byte-level tokenizers split a text into words. A GGUF header only names the way."""

from dataclasses import dataclass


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
