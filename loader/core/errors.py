"""Refusing input: its limits, the errors, and how its text appears in them, without secrets."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import quote as percent_encoded

# The sizes past which input is refused. docs/guides/loading.md lists them for users.
# An expert model of 1T parameters has about 200,000 tensors, and 25 MB each of index and headers.

MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
MAX_INDEX_BYTES = 256_000_000
MAX_CONFIG_BYTES = 16_000_000
MAX_TENSORS = 2_000_000
MAX_DIMENSIONS = 32
MAX_GGUF_TENSORS = 100_000  # In one file, which stacks its experts.
MAX_GGUF_KEYS = 10_000
MAX_GGUF_STRINGS = 4_000_000  # The largest vocabularies have 800,000 tokens and merges.
MAX_RANKS = 1024
MAX_TRAINER_RANKS = 16_384
MAX_PIECES = 2_000_000  # Of a trainer's save, which has one for each tensor and rank.
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 3 * MAX_TENSORS + 100  # A header has an object and two arrays per tensor.


# No secret appears in a message, a repr, a report, a trace or a log.
#
# A secret is what `keep_secret` was told of, the user and password in a URL, a URL's query (which
# is where signatures go), and the value of an Authorization header. `redacted` removes them all.
# Errors, `quote`, `printable` and a checkpoint's `source` call it, so a source has three duties:
#
# - Give `keep_secret` each credential that it handles.
# - Return `redacted` text from the `str` and `repr` of its files and folders.
# - Call its library under `redacting_logs`, and raise `from None`: a traceback prints the cause.

HIDDEN = "***"

_MIN_SECRET_CHARACTERS = 8  # Anything shorter would also be found in ordinary words.
_SCHEME = r"(?<=[A-Za-z0-9]{2}):/{1,2}"  # `Path` folds the two slashes into one.
# Lengths are bounded, so that the time stays in proportion to the text.
_PATTERNS = (
    # People paste passwords that hold a slash or an @. Digits and a slash are a port.
    re.compile(rf"({_SCHEME})(?:[^\s/?:]{{0,256}}:(?!\d*/)[^\s?]{{0,512}}|[^\s/?]{{1,512}})(?=@)"),
    re.compile(rf"({_SCHEME}[^\s?]{{0,2048}}\?)(?!\*\*\*(?:\W|$))\S*[^\s'\"),.:;>\]]"),
    re.compile(r'("GET /[^\s?]{0,2048}\?)\S+'),  # As urllib3 logs a request, apart from its host.
    re.compile(r"(\bBearer )[\w.~+/=-]{8,}"),
)

_secrets: tuple[str, ...] = ()
_in_library = ContextVar("in_library", default=False)


def keep_secret(secret: str | None) -> None:
    """From now on, `redacted` removes it wherever it stands."""
    global _secrets
    words = (secret or "").split()  # A repr spells the white space between them otherwise.
    spellings = {*words, *(percent_encoded(word, "", errors="replace") for word in words)}
    if new := {text for text in spellings if len(text) >= _MIN_SECRET_CHARACTERS} - {*_secrets}:
        _secrets = tuple(sorted({*_secrets, *new}, key=len, reverse=True))


def redacted(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, HIDDEN)
    if ":/" in text or "Bearer " in text:
        for pattern in _PATTERNS:
            text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


@contextmanager
def redacting_logs(*packages: str) -> Iterator[None]:
    """Redact what these imported packages log on this thread, such as the URL of a retry."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] in packages and isinstance(logger, logging.Logger):
            logger.addFilter(_redact_record)  # Only once, however often it is added.
    before = _in_library.set(True)
    try:
        yield
    finally:
        _in_library.reset(before)


def _redact_record(record: logging.LogRecord) -> bool:
    if _in_library.get():
        record.msg, record.args = redacted(record.getMessage()), ()
        if record.exc_info:
            record.exc_text = redacted(logging.Formatter().formatException(record.exc_info))
            record.exc_info = None
    return True


MAX_QUOTED_CHARACTERS = 200
MAX_LISTED_KINDS = 12
MAX_LISTED_OF_A_KIND = 3

# A message may repeat another's list. Any other newline is part of a name, and is escaped.
_ITEM_BREAK = re.compile(r"\n(?=  - )")
_NUMBER = re.compile(r"\d+")


class CheckpointError(Exception):
    """The input cannot be loaded faithfully. The message names the cause and the cure.

    A long list of problems is shortened in the message; `problems` has every one.
    """

    def __init__(self, message: str, problems: Sequence[str] = ()) -> None:
        self.problems = tuple(map(redacted, problems))
        lines = _ITEM_BREAK.split(message) + [
            f"  - {problem}" for problem in _shorten(self.problems)
        ]
        super().__init__("\n".join(map(printable, lines)))

    def __reduce__(self) -> tuple[object, ...]:
        # Subclasses take other arguments than the message, so unpickling must skip `__init__`.
        return _restore, (type(self), self.args), vars(self)


def _restore(kind: type[CheckpointError], args: tuple[object, ...]) -> CheckpointError:
    return kind.__new__(kind, *args)


class UsageError(CheckpointError, ValueError):
    """An argument is wrong, whatever the checkpoint holds."""


def refuse_if(problems: Sequence[str], heading: str) -> None:
    """Raise one error for all `problems`, if there are any."""
    if problems:
        raise CheckpointError(f"{heading}:", problems)


def printable(text: str) -> str:
    """Escape what a terminal or a log would act on rather than show, and hide secrets."""
    text = redacted(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(value: object) -> str:
    """A name or value from a checkpoint, as one line of bounded length."""
    text = redacted(repr(value))  # Before it is cut, which could leave half a secret.
    if len(text) > MAX_QUOTED_CHARACTERS:
        half = MAX_QUOTED_CHARACTERS // 2
        return f"{text[:half]}...{text[-half:]}"
    return text


def quote_some(values: Collection[object], limit: int = 8) -> str:
    shown = ", ".join(quote(value) for value, _ in zip(values, range(limit), strict=False))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit} more"


def pattern_of(text: str) -> str:
    """What names, or messages about them, share across layers and experts."""
    return _NUMBER.sub("#", text)


class NameFinder:
    """Finds the known name nearest to an unknown one, at a cost that 100,000 names can bear."""

    _MAX_PATTERNS = 2000
    _MAX_SEARCHES = 4 * MAX_LISTED_KINDS

    def __init__(self, known: Iterable[str]) -> None:
        self._known = dict.fromkeys(known)
        self._examples = {pattern_of(name): name for name in self._known}
        self._nearest: dict[str, str | None] = {}

    def nearest(self, name: str) -> str | None:
        pattern = pattern_of(name[:MAX_QUOTED_CHARACTERS])
        if pattern not in self._nearest and len(self._nearest) < self._MAX_SEARCHES:
            candidates = list(self._examples)[: self._MAX_PATTERNS]
            close = difflib.get_close_matches(pattern, candidates, n=1, cutoff=0.3)
            self._nearest[pattern] = close[0] if close else None
        found = self._nearest.get(pattern)
        if found is None:
            return None
        numbers = iter(_NUMBER.findall(name))
        same_layer = re.sub("#", lambda _: next(numbers, "0"), found)
        return same_layer if same_layer in self._known else self._examples[found]


def _shorten(problems: Sequence[str]) -> list[str]:
    """Keep a few problems of each kind, so that one fault in every layer hides no other."""
    kinds: dict[str, list[str]] = {}
    for problem in problems:
        kinds.setdefault(pattern_of(problem), []).append(problem)
    lines = []
    for alike in list(kinds.values())[:MAX_LISTED_KINDS]:
        if len(alike) > MAX_LISTED_OF_A_KIND:
            lines.append(f"{alike[0]} (and {len(alike) - 1} more like it)")
        else:
            lines += alike
    if unlisted := sum(map(len, list(kinds.values())[MAX_LISTED_KINDS:])):
        lines.append(f"and {unlisted} more problems")
    return lines
