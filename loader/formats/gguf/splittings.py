"""The ways in which byte-level tokenizers split a text into words, as llama.cpp has them."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits what the one before it has left."""
    whole_words_first: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """Unless the header says otherwise."""


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_ENDING = f"(?i:{_ENDINGS})?"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_BLANKS}"
# llama.cpp tells the cases apart only in ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_BLANKS}"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|{digits}|{signs}|{_LINES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_LINES}"


_KIMI = (
    rf"\p{{Han}}+|{_LEAD}[\p{{L}}&&[^\p{{Han}}]]+{_ANY_ENDING}|{_THREE_DIGITS}"
    rf"|{_SIGNS}[\r\n]*|{_LINES}"
)
# The letters that have a case, less those that the first DeepSeek's list leaves out.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2f}"
    r"\x{a790}-\x{ab6f}\x{10570}-\x{105bf}\x{10d00}-\x{10dff}\x{16e40}-\x{1dfff}]]"
)
_ASIAN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
_WIDE_SIGNS = r"\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3001}\x{3002}"
_DEEPSEEK = (r"[\r\n]", rf"\s?{_CASED}+", rf"\s?[!-/:-~{_WIDE_SIGNS}]+", r"\s+$", _ASIAN, r"\p{N}+")
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _LINES,
)

_ROWS = {
    "llama3 llama-v3 llama-bpe falcon3": Splitting((_by_letters(_THREE_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_by_letters(_THREE_DIGITS),)),
    "glm4": Splitting((_by_letters(_THREE_DIGITS),), whole_words_first=True),
    "qwen2 deepseek-r1-qwen": Splitting((_by_letters(_DIGIT),)),
    "qwen35": Splitting((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), True, True),
    "gpt-4o": Splitting((_by_case(_THREE_DIGITS, _ANY_ENDING),)),
    "smollm starcoder refact": Splitting((_DIGIT, _GPT2)),
    "gpt-2 granite-docling": Splitting((_GPT2,)),
    "deepseek-llm": Splitting(_DEEPSEEK),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "deepseek-v3": Splitting(_DEEPSEEK_V3),
    "kimi-k2": Splitting((_KIMI,)),
}
SPLITTINGS = {name: splitting for names, splitting in _ROWS.items() for name in names.split()}
"""By `tokenizer.ggml.pre`."""
